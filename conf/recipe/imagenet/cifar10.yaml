# @package _global_
# ResNet-18 with a small stem for 30 epochs, with flips, shifts and a one-cycle rate. The settings are our own.
# The full run is not measured here; docs/results.md has a short one on a CPU.
#   python -m project.train recipe=imagenet/cifar10 data.root=CIFAR10
defaults:
  - override /task: imagenet

model:
  backbone: resnet18
  small_stem: true

data:
  image_size: 32
  val_resize: 32
  batch_size: 512
  val_batch_size: 1024
  shift: 4

optimizer:
  lr: 0.4
  weight_decay: 5.0e-4
  nesterov: true

schedule:
  name: linear
  warmup_fraction: 0.2

trainer:
  max_epochs: 30
  check_val_every_n_epoch: 10
