# @package _global_
# The 16-plane settings of yxuhan/AdaMPI (2 GPUs of 4), whose release has no result. None is measured here.
#   python -m project.train recipe=view_synthesis/original_16 data.root=coco/train2017 data.val_root=coco/val2017 \
#     data.inpainter_checkpoint=inpainter.ckpt trainer.devices=2
defaults:
  - override /task: view_synthesis

model:
  backbone_args: {zero_init_last: false}
  planes: 16

data:
  batch_size: 8
  val_stride: 5
  antialias: false
  exif: false
  estimator: Intel/dpt-large

trainer:
  max_steps: 16000
  val_check_interval: 2000
  precision: 32-true
