defaults:
  - train
  - _self_

checkpoint: null

hydra:
  help:
    template: |
      python -m project.evaluate checkpoint=FILE [data.root=FOLDER] [data.split=NAME] [run.dir=FOLDER] [trainer.devices=N]
      python -m project.evaluate task=TASK model.backbone=NAME model.weights=pretrained data.root=FOLDER

      A checkpoint brings its own model.* and data.* settings, and those on the command line replace them.
      To list a task's settings: python -m project.train task=TASK --help
