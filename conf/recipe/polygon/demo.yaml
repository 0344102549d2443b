# @package _global_
# Four convolutions and two decoder layers on generated scenes, cut into tiles. docs/results.md has its result.
#   python -m project.train recipe=polygon/demo
defaults:
  - override /task: polygon

model:
  backbone: small
  weights: null
  slots: 28
  bins: 33
  width: 64
  layers: 2
  heads: 4
  feedforward: 128
  dropout: 0.0
  score_widths: [32, 16]
  sinkhorn_steps: 5
  min_area: 10.0

data:
  demo: 300
  image_size: 64
  overlap: 16
  batch_size: 32
  augment: []

optimizer:
  lr: 0.003

trainer:
  max_epochs: 7
  check_val_every_n_epoch: 4
  precision: 32-true
