# This needs: pip install wandb
_target_: lightning.pytorch.loggers.WandbLogger
save_dir: null # the run folder
project: quintet
