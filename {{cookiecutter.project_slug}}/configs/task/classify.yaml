# @package _global_
task:
  _target_: tasks.classify.Classify
  loss:
    _target_: torch.nn.CrossEntropyLoss
    label_smoothing: 0.0
target_kind: class
best:
  metric: acc1
