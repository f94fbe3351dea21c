defaults: [base, _self_]
name: trial
max_steps: 150
log_every: 7
checkpoint:
  every_steps: 20
