# @package _global_
# ResNet-18 by torchvision's first recipe, with a warm-up, a cosine rate and label smoothing. No result is measured.
model:
  _target_: project.tasks.imagenet.ImageNet
  backbone: null # that of model.weights, or resnet18
  backbone_args: null
  small_stem: false
  freeze_backbone: false
  loss: ce
  smoothing: 0.1
  ema: null
  ema_every: 1
  mirror: false
  mean: null
  std: null

data:
  _target_: project.tasks.imagenet.ImageNetData
  table_file: null
  class_file: null
  val_size: null
  val_resize: null
  min_area: 0.08
  shift: null
  flip: 0.5
  policy: null
  policy_steps: 2
  policy_level: 9
  erasing: 0.0
  mixup: 0.0
  cutmix: 0.0
  start_size: null
  grow_epochs: [0, 0]
  pack_size: null
  gpu_share: 0.7

optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 1.0e-4

schedule:
  warmup_fraction: 0.05

trainer:
  max_epochs: 90
