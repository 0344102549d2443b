# @package _global_
# Pix2Poly with a DINO ViT-S/8, at the original's size and rate, with its faults corrected. No result is measured.
model:
  _target_: project.tasks.polygon.Polygon
  backbone: vit_small_patch8_224.dino
  backbone_args: null
  slots: 192
  bins: null
  width: 256
  layers: 6
  heads: 8
  feedforward: 2048
  dropout: 0.1
  score_widths: [256, 128, 64]
  sinkhorn_steps: 100
  link_weight: 10.0
  mean: null
  std: null
  min_area: 50.0
  scoring: corrected
  weights: pretrained

data:
  _target_: project.tasks.polygon.PolygonData
  batch_size: 24
  val_batch_size: 128
  labels_path: null
  layer: null
  area: null
  geometry: auto
  resolution: auto
  bands: null
  values: null
  overlap: 34
  mosaic: true
  hold_out: auto
  val_pattern: null
  simplify: null
  order: sorted
  whole_pixels: false

optimizer:
  lr: 4.0e-4
  weight_decay: 1.0e-4
  betas: [0.9, 0.95]

schedule:
  name: linear
  warmup_fraction: 0.05
  warmup_start: 0.0
  final: 0.0

trainer:
  max_epochs: 500
  check_val_every_n_epoch: 10
