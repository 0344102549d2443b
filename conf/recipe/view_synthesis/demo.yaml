# @package _global_
# A narrow predictor of 6 planes on generated scenes of layered shapes. docs/results.md has its measured result.
#   python -m project.train recipe=view_synthesis/demo
defaults:
  - override /task: view_synthesis

model:
  backbone_args: {layers: [1, 1, 1, 1], channels: [16, 16, 32, 32], stem_width: 8, stem_type: deep}
  planes: 6
  width: 0.25
  phases: [0.2, 0.85]
  perceptual_weight: 0.0
  lpips: false

data:
  demo: 400
  image_size: 64
  val_batch_size: 16

optimizer:
  lr: 0.006

schedule:
  name: cosine
  warmup_fraction: 0.02

trainer:
  max_steps: -1
  max_epochs: 6
  val_check_interval: null
  check_val_every_n_epoch: 2
  log_every_n_steps: 10
