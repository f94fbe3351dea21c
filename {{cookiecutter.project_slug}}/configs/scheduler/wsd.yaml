# Warm up, hold, decay. Until the decay, the rate does not depend on the run's length, so one long
# run can be cooled down at several lengths with `runs.py fork`.
_target_: utils.training.schedules.warmup_and_decay
shape: linear # or cosine
warmup_steps: 100
decay: 0.2 # share of the run
final: 0.0 # share of optimizer.lr at the end
