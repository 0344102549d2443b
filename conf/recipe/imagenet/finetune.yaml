# @package _global_
# A short, gentle run from pretrained weights, for a set of one's own. The settings are our own; no result is measured.
#   python -m project.train recipe=imagenet/finetune data.root=FOLDER [model.backbone=NAME | model.weights=CHECKPOINT]
defaults:
  - override /task: imagenet

model:
  weights: pretrained

data:
  batch_size: 32
  val_batch_size: 128
  min_area: 0.35

optimizer:
  name: adamw
  lr: 5.0e-4
  weight_decay: 0.05

schedule:
  warmup_fraction: 0.1

trainer:
  max_epochs: 15
