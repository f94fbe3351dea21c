# @package _global_
task:
  _target_: tasks.regress.Regress
  loss: # applied to standardised targets
    _target_: torch.nn.MSELoss
target_kind: value
best:
  metric: rmse
