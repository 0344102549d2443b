# @package _global_
# LBYL-Net on a pretrained ResNet-50, with a BiLSTM, for large sets: the constructors' defaults. No result is measured.
#   python -m project.train recipe=grounding/lbyl data.root=DIR
defaults:
  - override /task: grounding
