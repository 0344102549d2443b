# @package _global_
# A ResNet-18 by lightly's ImageNet recipe (LARS at 0.075 x the root of the batch). No result is measured.
# It is the default on a large set, and its settings are the constructors' own.
#   python -m project.train recipe=simclr/scratch data.root=FOLDER
defaults:
  - override /task: simclr
