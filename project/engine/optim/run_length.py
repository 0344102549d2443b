"""How many optimiser steps a run has, also where only the clock limits it."""

import math

from lightning import Trainer
from lightning.pytorch.callbacks import Timer

from project.engine.distributed import exchange

_UNLIMITED = 10**12
_LEAST_PROGRESS = 1e-3  # what the first step counts as, where only the clock limits the run


class RunLength:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        self._timer = next((c for c in callbacks if isinstance(c, Timer) and c.time_remaining() is not None), None)
        self._estimate = _UNLIMITED

    @property
    def is_counted(self) -> bool:
        """Whether the run has a number of steps or of epochs of known length."""
        return 0 <= self.trainer.estimated_stepping_batches < math.inf

    @property
    def is_limited(self) -> bool:
        return self.is_counted or self._timer is not None

    @property
    def total_steps(self) -> int:
        return int(self.trainer.estimated_stepping_batches) if self.is_counted else self._estimate

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(min(self.trainer.num_training_batches / self.trainer.accumulate_grad_batches, _UNLIMITED))

    def update(self) -> None:
        """Estimate the total such that the share of steps taken is the share of `max_time` spent on rank 0's clock."""
        if self._timer is not None and not self.is_counted:
            spent, step = self._timer.time_elapsed(), self.trainer.global_step
            progress = max(spent / (spent + (self._timer.time_remaining() or 0)), _LEAST_PROGRESS / (step + 1))
            self._estimate = int(exchange(str(max(math.ceil((step + 1) / progress), step + 2)))[0])
