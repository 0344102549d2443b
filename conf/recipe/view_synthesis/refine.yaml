# @package _global_
# A small network that corrects the planes that need no training. docs/results.md has its measured result.
#   python -m project.train recipe=view_synthesis/refine data.root=DIR
defaults:
  - override /task: view_synthesis

model:
  refine: true
  lpips: false

data:
  image_size: [192, 256]
  srgb: true
  translation: [0.24, 0.06, 0.0]
  augment:
    - RandomResizedCrop: {size: [192, 256], scale: [0.35, 1.0], ratio: [1.0, 1.6]}
    - HorizontalFlip: {p: 0.5}
    - ChannelShuffle: {p: 0.5}

optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.05
  decay_biases: false

schedule:
  name: cosine
  warmup_fraction: 0.05

trainer:
  max_steps: 300
  val_check_interval: 50
  gradient_clip_val: 1.0
  log_every_n_steps: 25
