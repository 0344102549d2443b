# @package _global_
# WHU aerial buildings. Published on its test split: IoU 0.8915 and C-IoU 0.8163. No result is measured here.
#   python -m project.train recipe=polygon/whu data.root=WHU run.dir=runs/whu
#   python -m project.evaluate checkpoint=runs/whu data.split=test
defaults:
  - override /task: polygon

model:
  slots: 144
  scoring: published

data:
  area: null
  resolution: native
  mosaic: false
