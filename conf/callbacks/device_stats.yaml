device_stats:
  _target_: lightning.pytorch.callbacks.DeviceStatsMonitor
