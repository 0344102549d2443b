# @package _global_
# The constructors' defaults: AdaMPI with 32 planes, trained from scratch for 42,000 steps. No result is measured.
#   python -m project.train recipe=view_synthesis/adampi data.root=DIR
defaults:
  - override /task: view_synthesis
