# @package _global_
# A small head on SigLIP 2's frozen image and text towers (Apache-2.0). docs/results.md has its results, measured here.
#   python -m project.train recipe=grounding/small data.root=DIR
defaults:
  - override /task: grounding

model:
  architecture: frozen
  backbone: google/siglip2-base-patch16-224
  text_encoder: ${model.backbone}
  freeze_text: true
  width: 128

data:
  image_size: 224
  batch_size: 8
  val_batch_size: 32
  stretch: true
  cache_features: true
  min_epoch: 400
  warp: false
  jitter: 0.0
  lighting: 0.0

optimizer:
  lr: 0.002
  weight_decay: 0.05

run:
  compile: false  # the head trains in less time than compiling takes

trainer:
  max_epochs: 16
  check_val_every_n_epoch: 8  # each validation saves the encoders too
  gradient_clip_val: 1.0
