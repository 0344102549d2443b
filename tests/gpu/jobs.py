"""The runs that the GPU tests look at. QUINTET_TEST_DEVICE=cpu swaps in each task's tiny settings, and gloo."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from tests.support import Result, free_port, write_photos
from tests.tasks.grounding.tiny import write_siglip
from tests.workloads import PREDICT, TINY

DEVICE = os.environ.get("QUINTET_TEST_DEVICE", "cuda")
STEPS, STOP_AT = 12, 5  # each phase of view synthesis gets the three steps that it takes to replay a CUDA graph

if DEVICE == "cpu":
    PRECISIONS = ["32-true", "bf16-mixed"]  # Lightning has no float16 on a CPU
elif torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
    PRECISIONS = ["16-mixed"]
else:
    PRECISIONS = ["bf16-mixed", "16-mixed"]


class Workload(NamedTuple):
    settings: list[str]  # what the default needs to run on generated data without a download
    gigabytes: int  # an estimate of its peak on the GPU
    output: str


# The slowest to compile come first. View synthesis has half its batch, so that its runs fit beside the others.
WORKLOADS = {
    "view_synthesis": Workload(["data.demo=20", "data.batch_size=2", "model.vgg_weights=null"], 16, "out.mp4"),
    "polygon": Workload(["data.demo=4", "model.weights=null"], 11, "out.geojson"),
    "grounding": Workload(["data.demo=80", "model.weights=null"], 9, "out.jsonl"),
    "inpainting": Workload(["data.demo=40", "model.vgg_weights=null"], 10, "out.png"),
    "simclr": Workload(["data.demo=700"], 11, "out.npz"),
    "imagenet": Workload(["data.demo=700"], 7, "out.csv"),
}


# The recipes that a small folder of the user's gets, with random weights.
SMALL_SET = {
    "view_synthesis": ["recipe=view_synthesis/refine", "data.demo=15"],
    "polygon": ["recipe=polygon/small", "data.demo=3", "model.weights=null"],
    "grounding": ["recipe=grounding/small", "data.demo=40", "model.backbone=./siglip"],
    "simclr": ["recipe=simclr/finetune", "data.demo=100", "model.weights=null", "model.backbone=convnext_atto"],
    "imagenet": ["recipe=imagenet/finetune", "data.demo=100", "model.weights=null", "model.backbone=convnext_atto"],
}


class Outcome(NamedTuple):
    folder: Path
    results: list[Result]

    def column(self, name, rank=0):
        """One value for each training step."""
        lines = (self.folder / f"steps{rank}.jsonl").read_text().splitlines()
        return np.array([json.loads(line)[name] for line in lines])


def full_size(task, folder):
    """The task's own settings on generated data. Without a recipe or `data.root`, the small demo would run."""
    recipe = folder / f"conf/recipe/{task}/full_size.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text(f"# @package _global_\ndefaults:\n  - override /task: {task}\n")
    return [f"--config-dir={folder / 'conf'}", f"recipe={task}/full_size", *WORKLOADS[task].settings]


def train_arguments(job, folder, stop_at="null"):
    return [
        *("-m", "project.train"),
        *job.settings(folder),
        "run.dir=run",
        f"run.compile={str(job.compiled).lower()}",
        f"trainer.accelerator={DEVICE}",
        f"trainer.precision={job.precision}",
        "trainer.max_epochs=null",
        f"trainer.max_steps={STEPS}",
        "trainer.check_val_every_n_epoch=null",
        f"trainer.val_check_interval={STEPS // 2}",  # so that training also follows a validation
        f"trainer.callbacks={{_target_:tests.gpu.callback.StepLog,stop_at:{stop_at}}}",
    ]


@dataclass(frozen=True)
class Job:
    task: str
    precision: str = PRECISIONS[0]
    compiled: bool = False

    @property
    def name(self):
        return f"{type(self).__name__}-{self.task}-{self.precision}-{'compiled' if self.compiled else 'eager'}"

    @property
    def gigabytes(self):
        return WORKLOADS[self.task].gigabytes

    def settings(self, folder):
        # At this learning rate, rounding errors do not grow, and runs can be compared step by step.
        return [*(TINY[self.task] if DEVICE == "cpu" else full_size(self.task, folder)), "optimizer.lr=1e-5"]

    def predict_arguments(self, folder):
        (photo,) = write_photos(folder, 1, 300, 400)
        options = [*PREDICT[self.task], "--device", DEVICE, "--output", WORKLOADS[self.task].output]
        return ["-m", "project.predict", "run", photo.name, *options]


class Train(Job):
    def run(self, scheduler, folder):
        return Outcome(folder, scheduler.python(folder, (train_arguments(self, folder), {})))


class StopResumePredict(Job):
    def run(self, scheduler, folder):
        train = train_arguments(self, folder, STOP_AT)
        commands = [train, train, self.predict_arguments(folder)]
        return Outcome(folder, [scheduler.python(folder, (command, {}))[0] for command in commands])


class SmallSet(Job):
    """Trained, evaluated on a CPU in the folder `on_cpu`, and applied."""

    gigabytes = 3

    def settings(self, folder):
        if self.task == "grounding":
            write_siglip(folder / "siglip")
        return SMALL_SET[self.task]

    def run(self, scheduler, folder):
        results = scheduler.python(folder, (train_arguments(self, folder), {}))
        last = "checkpoint=run/checkpoints/last.ckpt"
        evaluate = ["-m", "project.evaluate", last, "trainer.accelerator=cpu", "run.dir=on_cpu"]
        return Outcome(folder, results + scheduler.python(folder, (evaluate, {}), (self.predict_arguments(folder), {})))


class TwoRanks(Job):
    """Stopped and then resumed. NCCL lets two ranks share a GPU if it takes them for two hosts."""

    @property
    def gigabytes(self):
        return super().gigabytes + 2  # the ranks split the batch, but each has its own CUDA context and weights

    def run(self, scheduler, folder):
        train = [*train_arguments(self, folder, STOP_AT), "trainer.num_nodes=2"]

        def node(rank, port):
            torchrun = f"-m torch.distributed.run --nnodes=2 --nproc-per-node=1 --node-rank={rank}"
            network = {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
            return [*torchrun.split(), "--master-addr=127.0.0.1", f"--master-port={port}", *train], network

        results = []
        for _ in range(2):
            port = free_port()
            results += scheduler.python(folder, node(0, port), node(1, port))
        return Outcome(folder, results)
