# @package _global_
# A narrow ResNet-10 on generated scenes, whose class is the pattern on their shapes. docs/results.md has its result.
#   python -m project.train recipe=imagenet/demo
defaults:
  - override /task: imagenet

model:
  backbone: resnet18
  backbone_args: {layers: [1, 1, 1, 1], channels: [64, 64, 64, 128], output_stride: 8}

data:
  demo: 3000
  image_size: 32
  val_resize: 32
  batch_size: 64
  min_area: 0.5

optimizer:
  name: adamw
  lr: 0.003

trainer:
  max_epochs: 5
  log_every_n_steps: 10
