# @package _global_
# One Slurm job array. A job that reaches its time limit saves, requeues and continues.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null
    timeout_min: 240
    nodes: 1
    tasks_per_node: 1 # processes; one for each GPU
    gpus_per_node: null
    cpus_per_task: 2
    mem_gb: null
    signal_delay_s: 120 # the time left for saving
    max_num_timeout: 100 # requeues
