# @package _global_
# torchvision's second ResNet-50 recipe, without its repeated augmentation. Published: 80.858% top-1. Not measured here.
#   python -m project.train recipe=imagenet/v2 data.root=IMAGENET trainer.devices=8
defaults:
  - override /task: imagenet

model:
  backbone: resnet50
  backbone_args: {zero_init_last: false}
  ema: 0.9989 # the nominal 0.99998, as torchvision rescales it by batch, interval and epochs
  ema_every: 32

data:
  batch_size: 1024
  image_size: 176
  val_size: 224
  val_resize: 232
  policy: trivial
  erasing: 0.1
  mixup: 0.2
  cutmix: 1.0

optimizer:
  lr: 0.5
  weight_decay: 2.0e-5
  decay_biases: true

schedule:
  warmup_fraction: 0.0
  warmup_epochs: 5
  warmup_start: 0.01
  final: 0.0

trainer:
  max_epochs: 600
  sync_batchnorm: false
