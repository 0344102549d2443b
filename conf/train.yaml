# The keys that every task has. docs/configuration.md explains them; a task adds its own under `model` and `data`.
defaults:
  - _self_
  - trainer: default
  - task: null
  - recipe: null
  - optimizer: null
  - cluster: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0

model:
  weights: null

data:
  root: null
  split: val
  val_fraction: 0.1
  batch_size: 256
  val_batch_size: null
  image_size: 224
  augment: null
  workers: null
  cache_gb: null
  exif: true
  demo: null
  seed: ${seed}

optimizer:
  name: adamw
  lr: 0.001
  weight_decay: 0.0
  decay_norms: false
  decay_biases: false
  momentum: 0.9
  nesterov: false
  betas: [0.9, 0.999]
  eps: 1.0e-8
  trust: 0.001
  clip: false

schedule:
  name: cosine
  warmup_epochs: 0.0
  warmup_fraction: 0.0
  warmup_start: null
  final: 0.001
  milestones: []
  gamma: 0.1

run:
  dir: null
  compile: auto
  checkpoint_every: null
  keep_every: null

# The engine makes the run folder, so Hydra writes nothing for a single run.
hydra:
  output_subdir: null
  run:
    dir: .
  help:
    template: |
      python -m project.train task=TASK data.root=FOLDER [key=value ...]
      python -m project.train recipe=TASK/RECIPE [key=value ...]
      python -m project.train -m task=TASK optimizer.lr=0.05,0.1

      Without data.root or a recipe, the task's demo runs. The same command with the same run.dir resumes.

      $APP_CONFIG_GROUPS
      Settings (add task=TASK to see a task's own):

      $CONFIG
      Hydra's own flags: --hydra-help
