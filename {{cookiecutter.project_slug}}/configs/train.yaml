# Every setting is declared here or in base.yaml, so that a typo is an error. A new one takes a line.
defaults:
  - base
  - _self_
  - data: digits
  - model: mlp
  - task: classify
  - optimizer: adamw
  - scheduler: cosine
  - groups: null # parameters with optimizer settings of their own, such as no_decay
  - order: null # in place of the shuffle, such as weighted
  - experiment: null # a file of settings that go together

name: default # runs go to outputs/<name>/
seed: 0
epochs: 20
max_steps: null # if set, this is the length of the run instead
batch_size: 64 # examples in one optimizer step, over all processes and micro-batches
drop_last: false # leave out an epoch's last, smaller training batch
clip_norm: null
precision: fp32 # or bf16, fp16
init_from: null # a run or a file whose weights to start from
freeze: [] # names of layers or parameters; * matches anything
overfit: false # train on the first batch alone

holdout: # shares of the data, where it has no splits of its own
  val: 0.1
  test: 0.1
  seed: 0 # apart from `seed`, so that every seed is scored on the same examples
  folds: null # cross-validate: this many folds take the place of val
  fold: null # the one that validates, from 0
  copies_together: true # copies stay in one split, and nothing that was trained on is scored
  clean: null # the data's settings for held-out examples, such as {augment: false}

eval_every: null # steps between validations; null is once an epoch
patience: null # stop after this many validations without a better score
best:
  metric: loss # each task's file sets this, and target_kind
target_kind: null # what the task predicts: class, value or token

# The rest may change when a run is continued.
workers: 0 # processes that prepare batches
accumulate: 1 # micro-batches in a step; more take less memory
parallel: ddp # or fsdp; used with several processes
compile: false # true, or the name of a torch.compile backend

