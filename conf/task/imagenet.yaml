# @package _global_
# Classification. Unless a recipe is named, the data decides between imagenet/finetune and imagenet/scratch.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=imagenet data.root=. --help
model:
  _target_: project.tasks.imagenet.ImageNet

data:
  _target_: project.tasks.imagenet.ImageNetData

trainer:
  max_epochs: 90
