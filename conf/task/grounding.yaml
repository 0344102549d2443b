# @package _global_
# LBYL-Net on a pretrained ResNet-50, with a BiLSTM and anchors fitted to the data. No result is measured.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=grounding data.root=. --help
model:
  _target_: project.tasks.grounding.Grounding

data:
  _target_: project.tasks.grounding.GroundingData

trainer:
  max_epochs: 100
