# Every setting is declared here or in utils/configs/base.yaml, so that a typo is an error.
defaults: [base, _self_]

epochs: 10
batch_size: 32 # in each process
workers: 0 # processes that prepare batches
model:
  width: 64
  dropout: 0.1
optimizer:
  lr: 0.01
best:
  metric: acc1 # the validation score that picks best.pt and ranks a sweep
