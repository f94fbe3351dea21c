_target_: utils.training.schedules.warmup_and_decay
shape: constant
warmup: 0.0
