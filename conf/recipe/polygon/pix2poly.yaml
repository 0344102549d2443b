# @package _global_
# Pix2Poly at full size on random crops, with the dense maps as an auxiliary loss. No result is measured at this size.
#   python -m project.train recipe=polygon/pix2poly data.root=FOLDER
defaults:
  - override /task: polygon

model:
  slots: auto
  dense_weight: 1.0

data:
  crops: 12000
