_target_: utils.trackers.WandB # the other keys go to wandb.init
project: ${name}
mode: null # offline needs no account
