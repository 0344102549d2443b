# @package _global_
# Pix2Poly at the original's size and rate on a fixed grid of tiles: the constructors' defaults. No result is measured.
#   python -m project.train recipe=polygon/full data.root=FOLDER
defaults:
  - override /task: polygon
