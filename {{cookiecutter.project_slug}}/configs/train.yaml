# Every setting is declared here, so that a typo is an error. A new one takes one line.
defaults:
  - _self_
  - data: digits
  - model: mlp
  - task: classify
  - optimizer: adamw
  - scheduler: cosine
  - tracker: null # tensorboard or wandb
  - launch: null # with -m: joblib, optuna or slurm
  - experiment: null # a file of settings that go together
  - override hydra/job_logging: none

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

holdout: # shares of the data, where it has no splits of its own
  val: 0.1
  test: 0.1
  seed: 0 # apart from `seed`, so that every seed is scored on the same examples

eval_every: null # steps between validations; null is once an epoch
patience: null # stop after this many validations without a better score
best:
  metric: loss # each task's file sets this, and target_kind
  mode: ${direction:${best.metric}} # min or max; known for the usual metrics
target_kind: null # what the task predicts: class, value or token

# The rest may change when a run is continued.
device: auto # or cpu, mps, cuda, cuda:N
workers: 0 # processes that prepare batches
accumulate: 1 # micro-batches in a step; more take less memory
parallel: ddp # or fsdp; used with several processes
compile: false # true, or the name of a torch.compile backend
deterministic: true # false is faster on a GPU, and gives up exact resume there
log_every: 50
profile: false # write a torch.profiler trace of a few steps
stop_at_step: null # save and stop there, as SIGTERM would
checkpoint: # one is also saved at each new best, on a signal and at the end
  every_steps: null
  every_minutes: 5
  keep: 3 # the newest so many, and the best; null keeps all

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
