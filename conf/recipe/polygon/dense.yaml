# @package _global_
# The dense head on random crops, for any pretrained timm backbone. No result is measured here.
#   python -m project.train recipe=polygon/dense data.root=FOLDER model.backbone=resnet34.a1_in1k
defaults:
  - override /task: polygon

model:
  head: dense
  backbone: convnext_pico.d1_in1k
  backbone_lr_scale: 0.2
  freeze_depthwise: true

data:
  crops: 5000
  crop_size: 128
  batch_size: 8
  image_size: 384
  overlap: null
  val_batch_size: 4

optimizer:
  lr: 0.003
  weight_decay: 0.05
  betas: [0.9, 0.999]

trainer:
  max_epochs: 4
  check_val_every_n_epoch: 3
