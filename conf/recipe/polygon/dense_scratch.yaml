# @package _global_
# The dense head on a backbone without pretrained weights. No result is measured here.
#   python -m project.train recipe=polygon/dense_scratch data.root=FOLDER
defaults:
  - polygon/dense
  - _self_

model:
  weights: null
  backbone_lr_scale: 1.0
  freeze_depthwise: false
