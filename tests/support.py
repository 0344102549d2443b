"""Running the programs: `run` in this process, `Forked` as ranks forked from it, `launch` as a fresh interpreter."""

import contextlib
import gc
import io
import json
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from project.data.transforms import kernels

HOST_SYNCS = {"item", "tolist", "nonzero", "masked_select", "unique", torch.nonzero, torch.masked_select, torch.unique}


class Result(NamedTuple):
    code: int
    text: str

    def succeeded(self):
        assert self.code == 0, self.text
        return self

    def refused(self, *words):
        """Check for a user's mistake: exit code 2 and one message with all of `words`."""
        assert self.code == 2, self.text
        assert "Traceback" not in self.text and self.text.lower().count("error: ") >= 1, self.text
        for word in words:
            assert str(word) in self.text, self.text
        return self


class Habits(NamedTuple):
    """What a task brings to the tests of Lightning's habits."""

    dataset: object  # makes a user's own Dataset of 23 samples
    backbone: object  # makes a user's own backbone; `None` where the task has none
    changed_arguments: dict  # of the model, which a checkpoint can be loaded with
    changed_data: dict  # settings that a loaded model must take on
    collate: object = None  # for a DataLoader of that Dataset


class DataSet(NamedTuple):
    """What a task brings to the tests of its split."""

    write: object  # (root, {name: (Pillow image of 64 x 64, label of 0 or 1)}): one file NAME.png each, with no splits
    files: object  # gives the paths of the images behind a data module's `training` or `validation`
    settings: tuple = ()


def run(program, *arguments):
    """Run `python -m project.<program> *arguments` in this process."""
    output, argv, code = io.StringIO(), sys.argv, 0
    sys.argv = [program, *map(str, arguments)]
    try:
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            runpy.run_module(f"project.{program}", run_name="__main__")
    except SystemExit as exit:
        code = exit.code or 0
    finally:
        sys.argv = argv
    return Result(code, output.getvalue())


def launch(program, *arguments, timeout=600, **options):
    """Run the real command line. This takes some ten seconds, so the quick tests use it sparingly."""
    command = [sys.executable, "-m", f"project.{program}", *map(str, arguments)]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout, **options
    )
    return Result(done.returncode, done.stdout)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Forked:
    """Call `function()` in `ranks` forked processes, with the environment that Lightning gives its ranks."""

    def __init__(self, function, ranks=1):
        self.folder = Path(tempfile.mkdtemp(dir="."))
        port = free_port()
        gc.collect()  # a child hangs if it collects an object that owns threads

        def rank(number):
            if ranks > 1:
                names = {"LOCAL_RANK": number, "NODE_RANK": 0, "WORLD_SIZE": ranks, "MASTER_PORT": port}
                os.environ.update({name: str(value) for name, value in names.items()}, MASTER_ADDR="127.0.0.1")
            torch.save(function(), self.folder / str(number))

        self.processes = [multiprocessing.get_context("fork").Process(target=rank, args=(n,)) for n in range(ranks)]
        for process in self.processes:
            process.start()

    def wait(self, timeout=240):
        """Each rank's return value, or `None` where it died."""
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in self.processes if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung, "a rank did not end"
        files = [self.folder / str(number) for number in range(len(self.processes))]
        return [torch.load(file, weights_only=False) if file.exists() else None for file in files]


def run_on(ranks, program, *arguments):
    """As `run`, with `trainer.devices=ranks`. Returns the first rank's result."""
    results = Forked(lambda: run(program, *arguments, f"trainer.devices={ranks}"), ranks).wait()
    assert None not in results, "a rank crashed"
    return results[0]


def metrics(folder):
    """A run's scores, without its timings."""
    scores = json.loads((Path(folder) / "metrics.json").read_text())
    return {
        name: value for name, value in scores.items() if name not in ("train/samples_per_second", "train/data_wait")
    }


def weights(folder, name="last"):
    return torch.load(Path(folder) / f"checkpoints/{name}.ckpt", weights_only=True)["state_dict"]


def reference(name):
    """Numeric cases from running the original programs."""
    return json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())


def photo(height=48, width=64, seed=0):
    """A smooth, colourful uint8 image that survives JPEG."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def write_photos(folder, count, height=48, width=64, seed=0, name="{:03}.jpg"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [Path(folder) / name.format(number) for number in range(count)]
    for number, path in enumerate(paths):
        Image.fromarray(photo(height, width, 1000 * seed + number)).save(path, quality=95)
    return paths


def forget_compiled():
    kernels.compiled.cache_clear()
    torch.compiler.reset()
