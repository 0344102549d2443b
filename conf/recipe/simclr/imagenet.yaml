# @package _global_
# lightly's ResNet-50 recipe. Published by lightly: 63.2% linear and 44.8% kNN top-1. Not measured here.
#   python -m project.train recipe=simclr/imagenet data.root=IMAGENET trainer.devices=2
defaults:
  - override /task: simclr

model:
  backbone: resnet50
  backbone_args: {zero_init_last: false}

schedule:
  warmup_epochs: 10
  warmup_fraction: 0.0

trainer:
  check_val_every_n_epoch: 10
