# @package _global_
# One batch, again and again. A sound model and loss take the training loss close to zero.
defaults:
  - override /scheduler: constant

name: overfit
overfit: true
max_steps: 200
eval_every: ${max_steps}
log_every: 20
