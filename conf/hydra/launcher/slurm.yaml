# submitit's launcher, set to requeue a job at its time limit. `cluster=slurm` chooses it.
defaults:
  - submitit_slurm

signal_delay_s: 300 # the warning before the limit, on which the run saves and stops
max_num_timeout: 100
