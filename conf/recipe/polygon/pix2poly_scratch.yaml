# @package _global_
# polygon/pix2poly on a backbone without pretrained weights. No result is measured here.
#   python -m project.train recipe=polygon/pix2poly_scratch data.root=FOLDER
defaults:
  - polygon/pix2poly
  - _self_

model:
  weights: null
