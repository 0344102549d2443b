# @package _global_
# The first stage of view synthesis, with EdgeConnect's losses and rates. No result is measured.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=inpainting data.root=. --help
model:
  _target_: project.tasks.view_synthesis.Inpainting

data:
  _target_: project.tasks.view_synthesis.InpaintingData

trainer:
  max_steps: 100000
  val_check_interval: 5000
  check_val_every_n_epoch: null
