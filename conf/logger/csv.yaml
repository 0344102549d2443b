# Writes csv/version_N/metrics.csv, with a new N each time that the run is resumed.
_target_: lightning.pytorch.loggers.CSVLogger
save_dir: null # the run folder
name: csv
