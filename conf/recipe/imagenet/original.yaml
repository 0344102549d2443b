# @package _global_
# The settings of zzzxxxttt/pytorch_simple_classification_baselines, whose rate drops one epoch later than here.
# Published: 69.67% top-1 and 89.29% top-5. Not measured here.
#   python -m project.train recipe=imagenet/original data.root=IMAGENET
defaults:
  - override /task: imagenet

model:
  backbone: resnet18
  backbone_args: {zero_init_last: false}
  smoothing: 0.0

data:
  val_batch_size: 200
  exif: false

optimizer:
  weight_decay: 5.0e-4
  decay_norms: true
  decay_biases: true

schedule:
  name: step
  warmup_fraction: 0.0
  milestones: [30, 60, 90]

trainer:
  max_epochs: 100
  sync_batchnorm: false
  log_every_n_steps: 10
