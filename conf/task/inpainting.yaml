# @package _global_
# The first stage of view synthesis, with EdgeConnect's losses and rates. No result is measured.
model:
  _target_: project.tasks.view_synthesis.Inpainting
  width: 64
  blocks: 8
  refine: false
  critic_rate: 0.1
  matching_weight: 10.0
  edge_pixel_weight: 0.0
  adversarial_weight: 0.1
  perceptual_weight: 0.1
  style_weight: 250.0
  vgg_weights: pretrained

data:
  _target_: project.tasks.view_synthesis.InpaintingData
  batch_size: 8
  image_size: [256, 384]
  val_root: null
  val_stride: 1
  depth: false
  estimator: Intel/dpt-large
  estimator_depth: null
  translation: [0.2, 0.0, 0.0]
  rotation: [0.0, 0.0, 0.0]
  translation_signs: [0, 0, 0]
  rotation_signs: [0, 0, 0]
  antialias: true
  pack_size: null

optimizer:
  name: adam
  lr: 1.0e-4
  betas: [0.0, 0.9]

schedule:
  name: constant

trainer:
  max_steps: 100000
  val_check_interval: 5000
  check_val_every_n_epoch: null
