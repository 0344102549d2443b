"""Time a trained model on a folder: from Python, beside its baselines, and through the command line.

All methods read the same files and compute in float32. Each runs in a process of its own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import project
from benchmarks.overheads import seconds
from benchmarks.prediction import grounding, images, polygon, view_synthesis

_WORKLOADS = {
    "imagenet": images.workload("classes.csv"),
    "simclr": images.workload("embeddings.npz"),
    "grounding": grounding.WORKLOAD,
    "polygon": polygon.WORKLOAD,
    "view_synthesis": view_synthesis.WORKLOAD,
}
_WARM_UP = 48  # inputs; the first full batches are slower, while memory and kernels are set up


def time_method(name: str, checkpoint: str, folder: Path, scratch: Path, repeats: int) -> str:
    """Say how long one input and all of them take, after a warm-up. The answers are saved in `scratch`."""
    model = project.load(checkpoint, precision="32")
    workload = _WORKLOADS[model.name]
    predict, inputs = workload.methods[name](model, scratch), workload.inputs(folder)
    predict(inputs[:_WARM_UP])
    one = min(timeit.repeat(lambda: predict(inputs[:1]), number=1, repeat=3))
    times = timeit.repeat(lambda: np.save(scratch / f"{name}.npy", predict(inputs)), number=1, repeat=repeats)
    rates = " and ".join(f"{len(inputs) / time:.3g}" for time in times)
    return f"one input in {one:.3g} s; {len(inputs):,} at {rates} a second"


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    checkpoint, folder = arguments.checkpoint, arguments.folder
    workload = _WORKLOADS[project.load(checkpoint, "cpu").name]
    for name in workload.methods if "python" in arguments.only else ():
        command = [sys.executable, "-m", __package__, *sys.argv[1:], "--job", json.dumps([name, str(scratch)])]
        timings = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
        same = workload.agreement(*(np.load(scratch / f"{method}.npy") for method in ("Quintet", name)))
        print(f"{name}: {timings}; {same}", flush=True)
    inputs = workload.inputs(folder)
    for chosen, repeats in ((inputs[:1], 3), (inputs, 1)) if "predict" in arguments.only else ():
        options = [*workload.arguments(chosen, scratch), "--precision", "32", "--overwrite"]
        time = seconds("-m", "project.predict", checkpoint, *options, repeats=repeats)
        print(f"project.predict on {len(chosen):,}: {time:.1f} s", flush=True)
    if "evaluate" in arguments.only:
        os.environ["QUINTET_CACHE"] = str(scratch / "cache")
        options = [f"checkpoint={checkpoint}", f"data.root={folder}", "data.split=all", f"run.dir={scratch / 'run'}"]
        time = seconds("-m", "project.evaluate", *options, repeats=1)
        print(f"project.evaluate on {len(inputs):,}, with an empty cache: {time:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("folder", type=Path, help="laid out as for training")
    parts = ["python", "predict", "evaluate"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:2], help="evaluate needs labels")
    parser.add_argument("--repeats", type=int, default=2, help="of each timing from Python")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        name, scratch = json.loads(arguments.job)
        print(time_method(name, arguments.checkpoint, arguments.folder, Path(scratch), arguments.repeats))
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments, Path(scratch))


if __name__ == "__main__":
    main()
