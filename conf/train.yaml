# docs/configuration.md explains the keys. Their defaults stand in the constructors that take them.
defaults:
  - open_sections
  - _self_
  - trainer: default
  - logger: tensorboard
  - callbacks: null
  - task: null
  - recipe: null
  - optimizer: null
  - cluster: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0

data:
  seed: ${seed}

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
      To list all settings of a task: python -m project.train task=TASK data.root=FOLDER --help
      Hydra's own flags: --hydra-help
