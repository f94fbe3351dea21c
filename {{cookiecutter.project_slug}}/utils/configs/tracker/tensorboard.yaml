_target_: utils.trackers.TensorBoard
