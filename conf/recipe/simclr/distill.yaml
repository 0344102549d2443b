# @package _global_
# A network of your choice learns a frozen teacher's features. The settings are our own. docs/results.md has a result.
#   python -m project.train recipe=simclr/distill data.root=FOLDER [model.backbone=NAME] [model.teacher=NAME]
defaults:
  - override /task: simclr

model:
  method: distill
  temperature: 0.07

data:
  batch_size: 128
  min_area: 0.5
  jitter: 0.25
  grey: 0.0
  blur: 0.0

optimizer:
  name: adamw
  lr: 0.003
  weight_decay: 0.05
