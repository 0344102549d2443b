# @package _global_
# FFCV's 88-epoch ResNet-50 recipe, from a resized pack and with timm's form of blurred striding.
# Published by FFCV, on 8 A100s: 78.4% top-1. Not measured here.
#   python -m project.train recipe=imagenet/fast data.root=IMAGENET trainer.devices=8
defaults:
  - override /task: imagenet

model:
  backbone: resnetblur50
  mirror: true

data:
  batch_size: 4096
  pack_size: 320
  image_size: 192
  start_size: 160
  grow_epochs: [65, 76]
  val_size: 256

optimizer:
  lr: 1.7
  decay_biases: true

schedule:
  name: linear
  warmup_fraction: 0.0
  warmup_epochs: 2
  warmup_start: 0.0001
  final: 0.0

trainer:
  max_epochs: 88
  sync_batchnorm: false
