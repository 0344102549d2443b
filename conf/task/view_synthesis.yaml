# @package _global_
# AdaMPI with 32 planes, on as many pairs as the original sees, without accumulation. No result is measured.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=view_synthesis data.root=. --help
model:
  _target_: project.tasks.view_synthesis.ViewSynthesis

data:
  _target_: project.tasks.view_synthesis.ViewSynthesisData

trainer:
  max_steps: 42000
  val_check_interval: 3000
  check_val_every_n_epoch: null
