# @package _global_
# Narrow inpainters on generated scenes of layered shapes. docs/view_synthesis.md has their measured result.
#   python -m project.train recipe=inpainting/demo
defaults:
  - override /task: inpainting

model:
  width: 8
  blocks: 2
  perceptual_weight: 0.0
  style_weight: 0.0

data:
  demo: 400
  image_size: 64
  batch_size: 4
  val_batch_size: 16

optimizer:
  lr: 0.004
  betas: [0.5, 0.9]

schedule:
  name: cosine

trainer:
  max_steps: -1
  max_epochs: 6
  val_check_interval: null
  check_val_every_n_epoch: 2
  log_every_n_steps: 10
