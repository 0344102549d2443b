swa:
  _target_: lightning.pytorch.callbacks.StochasticWeightAveraging
  swa_lrs: ${optimizer.lr}
  swa_epoch_start: 0.8
