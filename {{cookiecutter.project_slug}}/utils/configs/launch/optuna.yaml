# @package _global_
# Searches for the best validation score.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  sweeper:
    params:
      optimizer.lr: tag(log, interval(1e-4, 3e-2))
    n_trials: 20
    n_jobs: 1
    direction: ${best.mode}imize
    max_failure_rate: 1.0 # a failed trial does not end the search
    sampler:
      seed: 0 # a resumed search replays its finished trials, so it needs a fixed seed
