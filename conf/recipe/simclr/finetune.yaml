# @package _global_
# Going on gently from pretrained weights. It is the default on a small set.
# The backbone, image size and epochs follow the weights, data and device. docs/results.md has its results.
#   python -m project.train recipe=simclr/finetune data.root=FOLDER [model.backbone=NAME | model.weights=FILE]
defaults:
  - override /task: simclr

model:
  weights: pretrained
  backbone_lr: 2.0e-5
  layer_decay: 0.8
  freeze_norms: true
  neighbours: 20

data:
  batch_size: 32
  val_batch_size: 16
  min_area: 0.3
  jitter: 0.5

optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.05

trainer:
  max_epochs: null
