# @package _global_
# Massachusetts Roads, with its shapefile of centre lines in the root. No result is measured here.
#   python -m project.train recipe=polygon/massachusetts data.root=MASSACHUSETTS
defaults:
  - override /task: polygon

model:
  slots: 192
  scoring: published

data:
  area: null
  geometry: lines
  resolution: native
  mosaic: false
  overlap: 44
