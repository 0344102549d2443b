# @package _global_
# Submit the run, or each job of a sweep, to SLURM. This needs: pip install hydra-submitit-launcher
#   python -m project.train cluster=slurm task=imagenet data.root=FOLDER trainer.devices=4 hydra.launcher.partition=gpu
defaults:
  - override /hydra/launcher: slurm

hydra:
  launcher:
    nodes: ${oc.select:trainer.num_nodes,1}
    tasks_per_node: ${trainer.devices}
    gpus_per_node: ${trainer.devices}
    cpus_per_task: 12
    timeout_min: 1440
