# @package _global_
# ResNet-18 by torchvision's first recipe, with a warm-up, a cosine rate and label smoothing. No result is measured.
# It is the default on a large set, and its settings are the constructors' own.
#   python -m project.train recipe=imagenet/scratch data.root=IMAGENET
defaults:
  - override /task: imagenet
