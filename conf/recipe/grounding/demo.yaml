# @package _global_
# A narrow LBYL-Net on generated scenes of three to five shapes. docs/results.md has its result, measured here.
#   python -m project.train recipe=grounding/demo
defaults:
  - override /task: grounding

model:
  backbone: resnet18
  backbone_args: {layers: [1, 1, 1, 1], channels: [16, 32, 48, 64], stem_type: deep, stem_width: 8}
  text_width: 32
  width: 32
  score_shuffled: true
  weights: null

data:
  demo: 4000
  image_size: 64
  batch_size: 32
  val_batch_size: 128
  warp: false
  jitter: 0.0
  lighting: 0.0

optimizer:
  lr: 0.004

trainer:
  max_epochs: 3
  precision: 32-true
