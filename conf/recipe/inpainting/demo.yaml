# @package _global_
# Narrow inpainters on generated scenes of layered shapes. docs/results.md has their measured result.
#   python -m project.train recipe=inpainting/demo
defaults:
  - override /task: inpainting

model:
  width: 16
  blocks: 1
  refine: true
  edge_pixel_weight: 300.0
  adversarial_weight: 0.01
  perceptual_weight: 0.0
  style_weight: 0.0

data:
  demo: 400
  image_size: 64
  batch_size: 4
  val_batch_size: 16

optimizer:
  lr: 0.001
  betas: [0.8, 0.99]

schedule:
  name: cosine

trainer:
  max_steps: -1
  max_epochs: 8
  val_check_interval: null
  check_val_every_n_epoch: 2
  log_every_n_steps: 10
