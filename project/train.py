"""Train a workload: `python -m project.train task=simclr data.root=FOLDER trainer.devices=4`."""

from project.cli.launch import launch

if __name__ == "__main__":
    launch("train")
