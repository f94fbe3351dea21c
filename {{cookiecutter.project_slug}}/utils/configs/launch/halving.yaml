# @package _global_
# Trains every job of a grid a little, and goes on with the best. Add a launcher like this:
# "launch=[halving,local]"
defaults:
  - override /hydra/sweeper: halving

hydra:
  sweeper:
    rounds: [0.1, 0.3, 0.6] # shares of the run; the jobs are compared at the next validation
    keep_one_in: 3
