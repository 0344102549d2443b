# @package _global_
# A narrow ResNet-10 of stride 8 on generated scenes, whose class is the pattern on their shapes. docs/results.md has its result.
#   python -m project.train recipe=simclr/demo
defaults:
  - override /task: simclr

model:
  backbone_args: {layers: [1, 1, 1, 1], channels: [64, 64, 64, 128], output_stride: 8}
  head_width: 128
  projection_width: 64
  temperature: 0.2
  neighbours: 20
  score_untrained: true

data:
  demo: 3000
  image_size: 32
  batch_size: 64
  min_area: 0.25
  jitter: 0.5
  blur: 0.0

optimizer:
  name: adamw
  lr: 0.003

trainer:
  max_epochs: 10
  log_every_n_steps: 10
