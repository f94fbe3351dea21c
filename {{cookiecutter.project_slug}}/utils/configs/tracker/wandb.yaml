_target_: utils.training.trackers.WandB # the other keys go to wandb.init
project: ${name}
mode: null # offline needs no account
