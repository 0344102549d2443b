# @package _global_
# The linear evaluation of lightly's SimCLR benchmark: one layer on a frozen backbone.
# Published by lightly for its ResNet-50: 63.2% top-1. Not measured here.
#   python -m project.train recipe=imagenet/linear_probe data.root=FOLDER model.weights=SIMCLR_CHECKPOINT
defaults:
  - override /task: imagenet

model:
  freeze_backbone: true
  smoothing: 0.0

optimizer:
  weight_decay: 0.0

schedule:
  warmup_fraction: 0.0
