_target_: utils.schedules.warmup_and_decay
shape: constant
warmup: 0.0
