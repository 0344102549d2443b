# @package _global_
# SpaceNet 2, each chip stretched alone and the first 15% held out as in the paper. No result is measured here.
#   python -m project.train recipe=polygon/spacenet data.root=AOI_2_Vegas_Train
defaults:
  - override /task: polygon

model:
  slots: 192
  scoring: published

data:
  area: null
  resolution: native
  values: scene
  mosaic: false
  hold_out: first
  val_fraction: 0.15
