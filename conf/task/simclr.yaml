# @package _global_
# SimCLR with a ResNet-18, by lightly's ImageNet recipe (LARS at 0.075 x the root of the batch). No result is measured.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=simclr data.root=. --help
model:
  _target_: project.tasks.simclr.SimCLR

data:
  _target_: project.tasks.simclr.SimCLRData

trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
