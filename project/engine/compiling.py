"""Compiling the pieces of a training step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning import Trainer

from project.data.loader import DEVICE_WORK

_REPAID_AFTER = 1000  # batches
_SETTLING_STEPS = 3  # a new graph is warmed up, captured and first replayed in as many steps


class Compiler:
    """`setting` is true, false, `auto` (on CUDA, for a run long enough to repay it) or a mode of `torch.compile`."""

    def __init__(self, setting: bool | str = "auto") -> None:
        self.setting = setting
        self.mode: str | None = None
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._graphs, self._settling = 0, _SETTLING_STEPS

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.setting,)

    def start(self, trainer: Trainer, total_steps: int) -> None:
        cuda = trainer.strategy.root_device.type == "cuda"
        setting = self.setting
        if setting == "auto":
            setting = cuda and total_steps * trainer.accumulate_grad_batches >= _REPAID_AFTER
        # A replay overwrites the gradients that accumulation would add to, and collectives do not capture safely.
        replays = cuda and trainer.world_size == 1 and trainer.accumulate_grad_batches == 1
        self.mode = (
            setting if isinstance(setting, str) else ("reduce-overhead" if replays else "default") if setting else None
        )
        self._functions.clear()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.mode is None:
            return function
        if function not in self._functions:
            self._functions[function] = torch.compile(function, mode=self.mode, dynamic=False)
        return self._functions[function]

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surround one step. The feeder is held off the device while a graph may be captured."""
        if self.mode is None:
            yield
            return
        torch.compiler.cudagraph_mark_step_begin()
        with DEVICE_WORK if self._settling > 0 else nullcontext():
            yield
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        self._settling = _SETTLING_STEPS if graphs != self._graphs else self._settling - 1
        self._graphs = graphs
