defaults: [base, _self_]

name: ppo
max_steps: 488 # updates, each from envs x rollout environment steps: 499,712 in all
envs: 16 # in each process
rollout: 64
passes: 4 # over each rollout
minibatch: 256
lr: 1.0e-3 # falls to 0
discount: 0.99
smoothing: 0.95 # lambda of the generalised advantage estimate
clip: 0.2
log_every: 10
best:
  metric: return
