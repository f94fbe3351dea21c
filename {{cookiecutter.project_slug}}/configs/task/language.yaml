# @package _global_
task:
  _target_: tasks.language.Language
  loss:
    _target_: torch.nn.CrossEntropyLoss
  length: 300 # characters that predict.py adds to a prompt
  temperature: 0.8 # 0 always takes the likeliest one
target_kind: token
best:
  metric: loss
