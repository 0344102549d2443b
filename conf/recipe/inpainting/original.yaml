# @package _global_
# EdgeConnect's losses and rates, which are the constructors' defaults, with AdaMPI's depth model. No result is measured.
#   python -m project.train recipe=inpainting/original data.root=coco/train2017 data.val_root=coco/val2017
defaults:
  - override /task: inpainting

data:
  estimator: Intel/dpt-large
