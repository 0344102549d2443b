# @package _global_
# The dense head on a pretrained ConvNeXt-Pico (Apache-2.0), for a few hundred buildings. docs/results.md has results.
#   python -m project.train recipe=polygon/small data.root=FOLDER
defaults:
  - polygon/dense
  - _self_

model:
  backbone_args:
    drop_path_rate: 0.2
