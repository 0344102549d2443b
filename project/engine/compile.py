"""Compiling the pieces of a training step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning import Trainer

from project.compiling import Compiled, forget_failures, report_failure
from project.data.streams import DEVICE_WORK
from project.engine.distributed import exchange

log = logging.getLogger(__name__)

MIN_BATCHES_TO_COMPILE = 1000
_SETTLING_STEPS = 3  # a new graph is warmed up, captured and first replayed in as many steps
_WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


class Compiler:
    """`setting` is true, false, `auto` (on CUDA, for a run long enough to repay it) or a mode of `torch.compile`."""

    def __init__(self, setting: bool | str = "auto") -> None:
        self.setting = setting
        self.mode: str | None = None
        self._functions: dict[Callable[..., Any], Compiled] = {}
        self._graphs, self._settling = 0, _SETTLING_STEPS

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.setting,)

    def start(self, trainer: Trainer, total_steps: int) -> None:
        cuda, setting = trainer.strategy.root_device.type == "cuda", self.setting
        if setting == "auto":
            setting = cuda and total_steps * trainer.accumulate_grad_batches >= MIN_BATCHES_TO_COMPILE
        self.mode = None
        self._functions.clear()
        if not setting:
            return
        mode = "reduce-overhead" if setting is True else setting
        # A replay overwrites the gradients that accumulation would add to, and collectives do not capture safely.
        replays = cuda and trainer.world_size == 1 and trainer.accumulate_grad_batches == 1
        self.mode = mode if replays else _WITHOUT_CUDA_GRAPHS.get(mode, mode)
        forget_failures()
        log.info("Compiling the training step, which can take a few minutes. To skip that, add run.compile=false.")

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self.mode is None:
            return function
        if function not in self._functions:
            self._functions[function] = Compiled(function, self.mode)
        return partial(self._call, self._functions[function])

    def _call(self, compiled: Compiled, *args: Any, **kwargs: Any) -> Any:
        result = compiled(*args, **kwargs)
        failures = exchange(compiled.failure or "")
        if not any(failures):
            return result
        self.mode = None
        report_failure(next(filter(None, failures)))
        # Compiled and eager backward passes order their collectives differently, so the ranks must not mix them.
        return result if all(failures) else compiled.function(*args, **kwargs)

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
