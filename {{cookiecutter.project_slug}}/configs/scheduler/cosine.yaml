_target_: utils.training.schedules.warmup_and_decay
shape: cosine # or linear
warmup: 0.05 # share of the run
final: 0.0 # share of optimizer.lr at the end
