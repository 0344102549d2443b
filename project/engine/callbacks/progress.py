"""One bar for the whole run, with samples a second and the time left; without a terminal, a line now and then."""

import logging
import sys
import time
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from tqdm import tqdm

from project.data.loader import Loader
from project.engine.devices import synchronise

log = logging.getLogger(__name__)

_WARM_UP_STEPS = 10
_SECONDS_BETWEEN_LINES = 30
_LAYOUT = "{l_bar}{bar}| {n_fmt}/{total_fmt}"


class ProgressReporter(Callback):
    """Also times training: all after the first steps counts, except validation and the saves that follow it."""

    state_key = "Progress"  # as checkpoints record it

    def __init__(self, visible: bool) -> None:
        self.visible = visible
        self.samples, self.seconds, self.waited = 0, 0.0, 0.0
        self._bar: Any = None
        self._validation_bar: Any = None
        self._since: float | None = None
        self._warm_at = 0

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "seconds": self._elapsed(), "waited": self.waited}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.samples, self.seconds, self.waited = state_dict["samples"], state_dict["seconds"], state_dict["waited"]

    def rates(self) -> dict[str, float]:
        seconds = self._elapsed()
        if not self.samples or not seconds:
            return {}
        return {"train/samples_per_second": self.samples / seconds, "train/data_wait": self.waited / seconds}

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        step, total = trainer.global_step, task.total_steps
        self._warm_at = step + min(_WARM_UP_STEPS, (total - step) // 2)
        self._line_at = time.monotonic()
        self._bar = self._open(trainer, total=total, initial=step, bar_format=_LAYOUT + "{postfix}")
        if step < total:
            self.samples, self.seconds, self.waited, self._since = 0, 0.0, 0.0, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, task: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.samples += _batch_size(batch) * trainer.world_size
        if isinstance(loader := trainer.train_dataloader, Loader):
            self.waited, loader.waited = self.waited + loader.waited, 0.0
        if not task.position.is_current(trainer):
            return
        step, now = trainer.global_step, time.monotonic()
        status = "warming up"  # the first steps compile and tune, and say nothing about the rest
        if step > self._warm_at:
            seconds = self._elapsed()
            left = tqdm.format_interval(seconds / (step - self._warm_at) * (task.total_steps - step))
            status = f"{self.samples / seconds:,.0f} samples/s, {left} left"
        if "loss" in task.loss_log.means:
            status += f", loss {task.loss_log.means['loss']:.4f}"
        if step == self._warm_at:
            synchronise(task.device)
            self.samples, self.seconds, self.waited, self._since = 0, 0.0, 0.0, time.perf_counter()
        if step >= task.total_steps:
            self._pause(task)
        if self._bar is not None:
            self._bar.total = task.total_steps
            self._bar.set_description(f"Epoch {trainer.current_epoch + 1}", refresh=False)
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update()
        elif self.visible and now - self._line_at > _SECONDS_BETWEEN_LINES:
            log.info(f"Step {step:,} of {task.total_steps:,}: {status}")
            self._line_at = now

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        self._pause(task)
        self._validation_bar = self._open(
            trainer,
            desc="Scoring",
            total=sum(trainer.num_val_batches),
            delay=1,
            bar_format=_LAYOUT + ", {remaining} left",
        )

    def on_validation_batch_end(self, *_: Any) -> None:
        if self._validation_bar is not None:
            self._validation_bar.update()

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if self._validation_bar is not None:
            self._validation_bar.close()
        self._validation_bar = None

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._since is None:
            # The clock stood still for a validation, but the wait for this batch belongs to training.
            self._since = time.perf_counter() - getattr(trainer.train_dataloader, "waited", 0.0)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        self._pause(task)
        self.on_exception()

    def on_exception(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _pause(self, task: Any) -> None:
        synchronise(task.device)
        self.seconds, self._since = self._elapsed(), None

    def _elapsed(self) -> float:
        return self.seconds + (0 if self._since is None else time.perf_counter() - self._since)

    def _open(self, trainer: Trainer, **settings: Any) -> Any:
        if not (self.visible and trainer.is_global_zero and (sys.stderr.isatty() or "ipykernel" in sys.modules)):
            return None
        return tqdm(leave=False, dynamic_ncols=True, **settings)


def _batch_size(batch: Any) -> int:
    return len(batch["index"]) if isinstance(batch, dict) and "padding" in batch else extract_batch_size(batch)
