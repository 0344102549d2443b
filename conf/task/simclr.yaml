# @package _global_
# SimCLR with a ResNet-18, by lightly's ImageNet recipe (LARS at 0.075 x the root of the batch). No result is measured.
model:
  _target_: project.tasks.simclr.SimCLR
  backbone: resnet18
  backbone_args: null
  small_stem: false
  head_width: 2048
  projection_width: 128
  head_norm: true
  temperature: 0.1
  gather_negatives: true
  mean: null
  std: null
  neighbours: 200
  score_untrained: false

data:
  _target_: project.tasks.simclr.SimCLRData
  layout: auto
  val_fraction: null
  frame_interval: 0.5
  sec_interval: null
  fps: 20.0
  min_area: 0.08
  jitter: 1.0
  blur: 0.5
  frame: null
  pack_size: null
  gpu_share: 0.7

optimizer:
  name: lars
  lr: 1.2
  weight_decay: 1.0e-6

schedule:
  warmup_fraction: 0.1

trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
