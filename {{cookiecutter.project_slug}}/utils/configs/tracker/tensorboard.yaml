_target_: utils.training.trackers.TensorBoard
