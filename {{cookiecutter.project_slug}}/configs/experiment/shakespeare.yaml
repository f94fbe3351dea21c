# @package _global_
# python train.py experiment=shakespeare data.path=FILE
defaults:
  - override /data: text
  - override /model: gpt
  - override /task: language

name: shakespeare
max_steps: 2000
batch_size: 12
eval_every: 500
clip_norm: 1.0
holdout: # the usual split: the last tenth validates
  val: 0.1
  test: 0.0
optimizer:
  lr: 3.0e-3
  betas: [0.9, 0.99]
  weight_decay: 0.1
scheduler:
  shape: linear
