"""For training itself: models, optimizers, schedules, seeds, trackers and several processes."""
