# @package _global_
# The 32-plane settings of yxuhan/AdaMPI (2 GPUs of 2, three batches a step), whose release has no result. None is
# measured here. Its 42,000 batches are 14,000 steps; the rate falls, and the perceptual term trains, as it intended.
#   python -m project.train recipe=view_synthesis/original data.root=coco/train2017 data.val_root=coco/val2017 \
#     data.inpainter_checkpoint=inpainter.ckpt trainer.devices=2
defaults:
  - override /task: view_synthesis

model:
  backbone_args: {zero_init_last: false}
  phases: [0.285714, 0.857143]

data:
  val_stride: 5
  antialias: false
  exif: false
  estimator: Intel/dpt-large

schedule:
  milestones: [0.571429, 0.857143]

trainer:
  max_steps: 14000
  accumulate_grad_batches: 3
  val_check_interval: 6000
  precision: 32-true
