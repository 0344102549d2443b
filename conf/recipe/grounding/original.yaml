# @package _global_
# The LSTM settings of svip-lab/LBYLNet (2 GPUs of 32). Published Pr@0.5 on RefCOCO val: 0.7876. None is measured here.
#   python -m project.train recipe=grounding/original data.root=DIR data.dataset=refcoco model.weights=yolov3.weights
# RefCOCOg takes data.dataset=refcocog data.split_by=google trainer.max_epochs=30.
defaults:
  - override /task: grounding

model:
  backbone: yolov3
  text_lr: ${optimizer.lr}
  anchors: coco
  scale_anchors: false
  mean: [0.47026115, 0.44719302, 0.40789654]
  std: [0.27809835, 0.27408164, 0.28863828]
  bgr: true
  lagged_schedule: true

data:
  flip: 0.5
  fill: [120, 114, 104]
  train_fill: [104, 116, 124]
  whole_pixels: true
  exif: false

optimizer:
  name: adam
  lr: 1.0e-4
  weight_decay: 0.0

schedule:
  warmup_epochs: 5
  warmup_fraction: 0.0
  warmup_start: 0.01

trainer:
  sync_batchnorm: true
  precision: 32-true
  # Only the last epoch is scored, so it is also best.ckpt.
  check_val_every_n_epoch: ${trainer.max_epochs}
