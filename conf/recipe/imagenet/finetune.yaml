# @package _global_
# From pretrained weights: the head is fitted first, and then the layers are tuned gently. It is the default on a small set.
# The backbone, image size and epochs follow the weights, data and device. docs/results.md has its results.
#   python -m project.train recipe=imagenet/finetune data.root=FOLDER [model.backbone=NAME | model.weights=FILE]
defaults:
  - override /task: imagenet

model:
  weights: pretrained
  fit_head: true
  full_lr_error: 0.15
  layer_decay: 0.8
  freeze_norms: true
  smoothing: 0.0

data:
  batch_size: 16
  val_batch_size: 16
  min_area: 0.5
  crop_chance: 0.5 # on crops alone, a network can forget the whole images that it is scored on
  flip: 0.0

optimizer:
  name: adamw
  lr: 5.0e-5
  weight_decay: 0.05

schedule:
  warmup_fraction: 0.1

trainer:
  max_epochs: null
