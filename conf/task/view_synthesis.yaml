# @package _global_
# AdaMPI with 32 planes, on as many pairs as the original sees, without accumulation. No result is measured.
model:
  _target_: project.tasks.view_synthesis.ViewSynthesis
  backbone: resnet18
  backbone_args: null
  planes: 32
  width: 1.0
  phases: [0.25, 0.75]
  l1_weight: 1.0
  ssim_weight: 1.0
  disparity_weight: 1.0
  occlusion_weight: 5.0
  frequency_weight: 10.0
  smoothness_weight: 0.01
  perceptual_weight: 0.1
  rank_weight: 100.0
  assignment_weight: 10.0
  imitation_weight: 10.0
  lpips: true
  vgg_weights: pretrained

data:
  _target_: project.tasks.view_synthesis.ViewSynthesisData
  batch_size: 4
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
  inpainter_checkpoint: null
  poisson: true

optimizer:
  name: adam
  lr: 1.0e-4
  weight_decay: 4.0e-5
  decay_norms: true
  decay_biases: true

schedule:
  name: step
  milestones: [0.5, 0.75]

trainer:
  max_steps: 42000
  val_check_interval: 3000
  check_val_every_n_epoch: null
