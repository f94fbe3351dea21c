# What every entry script needs. Its own config starts with `defaults: [base, _self_]`.
defaults:
  - _self_
  - tracker: null # tensorboard or wandb
  - launch: null # with -m: local, optuna, slurm or halving
  - override hydra/job_logging: none

name: default # runs go to outputs/<name>/
seed: 0
max_steps: null # the length of the run
best:
  metric: null # the score of "val" that picks best.pt and ranks a sweep
  mode: ${direction:${best.metric}} # min or max; known for the usual metrics

# The rest may change when a run is continued.
device: auto # or cpu, mps, cuda, cuda:N
# Under `runs.py start`, the next two are null unless given, and the script's own choice stands.
deterministic: true # false is faster on a GPU, and gives up exact resume there
tf32: false # true makes fp32 products and convolutions quicker on NVIDIA cards, and less precise
log_every: 50
profile: false # write a torch.profiler trace of a few steps
stop_at_step: null # save and stop there, as SIGTERM would
skip_finished: false # in a sweep, reuse an equal run of the same name that has finished
checkpoint: # one is also saved at each new best, on a signal and at the end
  every_steps: null
  every_minutes: 5
  keep: 3 # the newest so many, and the best; null keeps all
  trainable_only: false # leave frozen parameters out; they are built again, and checked

hydra:
  run:
    dir: outputs/${name}/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${name}/${now:%Y-%m-%d_%H-%M-%S}
    subdir: ${hydra.job.num}
  # .hydra/ and train.log are written later than Hydra would, once the folder is known to be ours.
  output_subdir: null
  callbacks:
    freeze_sweep:
      _target_: utils.callbacks.FreezeSweep
    record_run:
      _target_: utils.callbacks.RecordRun
