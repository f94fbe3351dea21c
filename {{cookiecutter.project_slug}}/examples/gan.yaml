defaults: [base, _self_]

name: gan
max_steps: 4000
batch_size: 64
latent: 32 # the size of the noise
width: 32 # channels
lr: 1.0e-3
average: 0.99 # samples come from a running average of the generator's weights
sample_every: 500
log_every: 100
