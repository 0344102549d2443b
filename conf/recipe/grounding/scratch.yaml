# @package _global_
# grounding/lbyl from random weights. No result is measured.
#   python -m project.train recipe=grounding/scratch data.root=DIR
defaults:
  - grounding/lbyl
  - _self_

model:
  weights: null
