# @package _global_
# A few steps, to see that everything runs.
name: debug
max_steps: 5
log_every: 1
