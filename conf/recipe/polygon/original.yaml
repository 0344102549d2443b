# @package _global_
# The settings of yeshwanth95/Pix2Poly on one GPU (its batch is 24 on each). No result is measured here.
#   python -m project.train recipe=polygon/original data.root=FOLDER
defaults:
  - override /task: polygon

model:
  slots: 192
  bins: 224
  mean: [0.0, 0.0, 0.0]
  std: [1.0, 1.0, 1.0]
  scoring: published

data:
  area: null
  resolution: native
  values: scene
  mosaic: false
  order: stored
  whole_pixels: true
  exif: false

optimizer:
  decay_norms: true
  decay_biases: true

seed: 42

trainer:
  sync_batchnorm: true
  precision: 32-true
