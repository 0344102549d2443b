# @package _global_
# INRIA Aerial Image Labeling, with scenes 1 to 5 of each city held out as in the paper. No result is measured here.
#   python -m project.train recipe=polygon/inria data.root=AerialImageDataset
defaults:
  - override /task: polygon

model:
  slots: 192
  scoring: published

data:
  area: null
  resolution: native
  mosaic: false
  val_pattern: '\D+[1-5]'
