# @package _global_
# ResNet-18 with a small stem for 100 epochs, with Google's CIFAR views (half-strength jitter, no blur).
# The full run is not measured here; docs/results.md has a short one on a CPU.
#   python -m project.train recipe=simclr/cifar10 data.root=CIFAR10
defaults:
  - override /task: simclr

model:
  small_stem: true
  temperature: 0.5
  score_untrained: true

data:
  image_size: 32
  batch_size: 512
  val_batch_size: 1024
  jitter: 0.5
  blur: 0.0

optimizer:
  name: sgd
  lr: 0.5
  weight_decay: 1.0e-4

trainer:
  check_val_every_n_epoch: 20
