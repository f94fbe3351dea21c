# @package _global_
# Jobs side by side on this machine. Each waits until it can have GPUs to itself.
hydra:
  launcher:
    n_jobs: 2 # at a time
    gpus_per_job: null # null is 1 on a machine that has any; with 0, jobs share the cards
    processes_per_job: null # null is one for each GPU; more than 1 run under torchrun
