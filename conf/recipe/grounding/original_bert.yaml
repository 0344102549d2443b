# @package _global_
# The BERT settings of svip-lab/LBYLNet (2 GPUs of 32). Published Pr@0.5 on RefCOCO val: 0.7976. None is measured here.
#   python -m project.train recipe=grounding/original_bert data.root=DIR data.dataset=refcoco model.weights=yolov3.weights
defaults:
  - grounding/original
  - _self_

model:
  text_encoder: google-bert/bert-base-uncased
