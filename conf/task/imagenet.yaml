# @package _global_
# ResNet-18 by torchvision's first recipe, with a warm-up, a cosine rate and label smoothing. No result is measured.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=imagenet data.root=. --help
model:
  _target_: project.tasks.imagenet.ImageNet

data:
  _target_: project.tasks.imagenet.ImageNetData

trainer:
  max_epochs: 90
