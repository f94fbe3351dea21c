# @package _global_
# Jobs side by side on this machine. Each takes a GPU of its own while there are any, and its
# share of the CPU threads.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: 2
    batch_size: 1
