# @package _global_
# Pix2Poly with a DINO ViT-S/8, at the original's size and rate, with its faults corrected. No result is measured.
# The constructors hold the defaults of model.* and data.*. To list them: python -m project.train task=polygon data.root=. --help
model:
  _target_: project.tasks.polygon.Polygon

data:
  _target_: project.tasks.polygon.PolygonData

trainer:
  max_epochs: 500
  check_val_every_n_epoch: 10
