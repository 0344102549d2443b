ema:
  _target_: lightning.pytorch.callbacks.EMAWeightAveraging
  decay: 0.999
