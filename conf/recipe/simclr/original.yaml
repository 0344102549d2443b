# @package _global_
# The settings of irmakguzey/CPN (4 GPUs of 32), which publishes no result. None is measured here.
#   python -m project.train recipe=simclr/original data.root=RECORDINGS trainer.devices=4
defaults:
  - override /task: simclr

model:
  backbone_args: {zero_init_last: false}
  head_norm: false
  temperature: 0.5
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]

data:
  image_size: 480
  frame: [480, 640]
  batch_size: 128
  frame_interval: 0.0
  blur: 1.0
  exif: false

optimizer:
  name: adam
  lr: 5.0e-4
  weight_decay: 1.0e-5
  decay_norms: true
  decay_biases: true

schedule:
  name: constant
  warmup_fraction: 0.0

run:
  keep_every: 5

trainer:
  max_epochs: 51
  check_val_every_n_epoch: 2
  gradient_clip_val: 20
