early_stopping:
  _target_: project.engine.callbacks.early_stopping.TaskEarlyStopping
  patience: 5 # validations without a gain in the score that picks best.ckpt
  min_delta: 0.0
