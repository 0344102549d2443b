"""Running one case at one size, through the command line and through Python."""

import functools
import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks import clock
from benchmarks.case import Case
from project.cli.config import compose
from project.engine.checkpoint.loading import task_class

WORKLOADS = ("simclr", "imagenet", "grounding", "polygon", "view_synthesis")
CUDA = torch.cuda.is_available()


@functools.cache
def all_cases() -> dict[str, Case]:
    return {case.name: case for name in WORKLOADS for case in importlib.import_module(f"benchmarks.{name}").cases(CUDA)}


@dataclass
class Job:
    case: str
    scale: int
    steps: int
    folder: Path

    @property
    def root(self) -> Path:
        return self.folder / "data"

    def overrides(self, run: str) -> list[str]:
        # A real run is long enough to compile; this one has to be told.
        length = [f"trainer.max_steps={self.steps}", "trainer.max_epochs=-1", "trainer.check_val_every_n_epoch=1000000"]
        length += ["trainer.val_check_interval=null", f"run.compile={CUDA}", "run.checkpoint_every=1000000"]
        paths = [f"data.root={self.root}", f"run.dir={self.folder / run}"]
        return [*all_cases()[self.case].overrides, *length, *paths, clock.OVERRIDE]

    def inputs(self) -> list[str]:
        case = all_cases()[self.case]
        return [str(path) for path in case.inputs(self.root)[: case.many * self.scale]] if case.inputs else []

    def options(self) -> dict[str, Any]:
        options = all_cases()[self.case].options
        return {name: self.root / value if isinstance(value, Path) else value for name, value in options.items()}

    def output(self, name: str) -> Path:
        case = all_cases()[self.case]
        usual = task_class(compose("train", self.overrides(""))["task"]).outputs[0]
        ending = usual if case.ending is None else case.ending
        return self.folder / f"{name}{ending}"

    def run_figures(self, run: str, started: float) -> dict[str, float]:
        figures, metrics = (json.loads((self.folder / run / name).read_text()) for name in (clock.FILE, "metrics.json"))
        return {
            "start_s": figures.pop("first_step_at") - started,
            "training": metrics["train/samples_per_second"],
            "data_wait": metrics["train/data_wait"],
            **figures,
        }

    def run(self, interfaces: list[str]) -> list[dict[str, object]]:
        case = all_cases()[self.case]
        case.write(self.root, case.count * self.scale)
        rows = {}
        if "python" in interfaces or not case.whole:
            rows["python"] = self._in_python("python")
        if "command" in interfaces and case.whole:
            rows["command"] = self._command_line()
        about = {
            "case": case.name,
            "samples": case.count * self.scale,
            "inputs": len(self.inputs()),
            "target": case.target,
            "baseline": self._in_python("baseline")["baseline"],
        }
        return [about | {"interface": interface} | figures for interface, figures in rows.items()]

    def _in_python(self, part: str) -> dict[str, float]:
        *_, peak = launch(self.folder, "benchmarks.in_python", json.dumps(asdict(self), default=str), part)
        return json.loads((self.folder / f"{part}.json").read_text()) | {"peak_gb": peak}

    def _command_line(self) -> dict[str, float]:
        """Its start includes the imports and the first scan and pack."""
        started, _, peak = launch(self.folder, "project.train", *self.overrides("command"))
        figures = self.run_figures("command", started) | {"peak_gb": peak}
        checkpoint, inputs = self.folder / "command/checkpoints/last.ckpt", self.inputs()
        flags = [
            f"--{name.replace('_', '-')}={entry}"
            for name, value in self.options().items()
            for entry in (value if isinstance(value, list) else [value])
        ]
        for name, chosen in [("many", inputs), *([("one", inputs[:1])] if self.scale == 1 else [])]:
            output = self.output(f"command-{name}")
            _, figures[f"predict_{name}_s"], _ = launch(
                self.folder, "project.predict", checkpoint, *chosen, *flags, "-o", output
            )
        if self.scale == 1:
            _, figures["export_s"], _ = launch(
                self.folder, "project.export", checkpoint, "-o", self.folder / "command.onnx"
            )
        return figures


def launch(folder: Path, module: str, *arguments: object) -> tuple[float, float, float]:
    """Run a program with its cache in `folder`. Return when it started, its seconds, and its peak memory in GB."""
    log, started = folder / "output.txt", time.time()
    environment = os.environ | {"QUINTET_CACHE": str(folder / "cache")}
    with log.open("w") as output:
        command = [sys.executable, "-m", module, *map(str, arguments)]
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{module} failed:\n{log.read_text()[-3000:]}")
    return started, time.time() - started, usage.ru_maxrss / 1e6
