# @package _global_
# LBYL-Net on a pretrained ResNet-50, with a BiLSTM and anchors fitted to the data. No result is measured.
model:
  _target_: project.tasks.grounding.Grounding
  backbone: resnet50.a1_in1k
  backbone_args: null
  text_encoder: lstm
  text_width: 512
  text_lr: null
  freeze_text: false
  width: 256
  context: p4
  anchors: fit
  scale_anchors: true
  box_weight: 5.0
  mean: null
  std: null
  bgr: false
  lagged_schedule: false
  score_shuffled: false
  weights: pretrained

data:
  _target_: project.tasks.grounding.GroundingData
  batch_size: 64
  image_size: 256
  dataset: null
  split_by: null
  file: null
  image_folder: null
  image_column: image
  phrase_column: phrase
  split_column: split
  box_columns: null
  box_format: null
  flip: null
  warp: true
  jitter: 0.4
  lighting: 0.1
  fill: [124, 116, 104]
  train_fill: null
  whole_pixels: false

optimizer:
  lr: 3.0e-4
  weight_decay: 0.01

schedule:
  warmup_fraction: 0.05

trainer:
  max_epochs: 100
