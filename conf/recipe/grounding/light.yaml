# @package _global_
# grounding/small on DINOv2-S and MiniLM (both Apache-2.0), an eighth of its size. docs/results.md has its result.
#   python -m project.train recipe=grounding/light data.root=DIR
defaults:
  - grounding/small
  - _self_

model:
  backbone: vit_small_patch14_reg4_dinov2.lvd142m
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
