# @package _global_
# Self-supervised embeddings. Unless a recipe is named, the data decides between simclr/finetune and simclr/scratch.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=simclr data.root=. --help
model:
  _target_: project.tasks.simclr.SimCLR

data:
  _target_: project.tasks.simclr.SimCLRData

trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
