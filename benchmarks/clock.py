"""Timing a run from the inside, through `trainer.callbacks`."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning import Callback, Trainer

from project.engine.devices import synchronise
from project.files import write_json

FILE = "clock.json"
OVERRIDE = f"trainer.callbacks={{_target_:{__name__}.Clock}}"


class Clock(Callback):
    def __init__(self) -> None:
        self.figures: dict[str, float] = {}

    def on_train_batch_start(self, *_: Any) -> None:
        self.figures.setdefault("first_step_at", time.time())

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        synchronise(task.device)
        self.started = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        self.figures["validation"] = len(task.rows["index"]) / (time.perf_counter() - self.started)

    def on_train_end(self, trainer: Any, task: Any) -> None:
        if task.device.type == "cuda":
            self.figures["gpu_gb"] = torch.cuda.max_memory_allocated() / 1e9
        write_json(trainer.folder.path / FILE, self.figures)


def rate(step: Callable[[Any], int], batches: Iterable[Any], steps: int, device: torch.device) -> float:
    """Samples a second after the warm-up that the product's own figure leaves out. `step` returns its batch's size."""
    done, samples, warm_up, start = 0, 0, min(10, steps // 2), time.perf_counter()
    while True:
        for batch in batches:
            samples += step(batch)
            done += 1
            if done in (warm_up, steps):
                synchronise(device)
            if done == warm_up:
                samples, start = 0, time.perf_counter()
            if done == steps:
                return samples / (time.perf_counter() - start)
