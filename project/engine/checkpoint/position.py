"""Where a run is. The position changes only at optimiser steps, so that a run resumes exactly from any of them."""

from dataclasses import dataclass

from lightning import Trainer

from project.engine.lightning_internals import batches_consumed, seek


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0  # batches consumed in that epoch
    total_batches: int = 0
    step: int = 0
    ends_epoch: bool = False
    validated: bool = False

    @classmethod
    def of(cls, trainer: Trainer) -> "Position":
        batch, total = batches_consumed(trainer)
        return cls(trainer.current_epoch, batch, total, trainer.global_step, batch == trainer.num_training_batches)

    def is_current(self, trainer: Trainer) -> bool:
        """Whether no batch has been accumulated since, so that a checkpoint taken now resumes exactly."""
        return self.total_batches == batches_consumed(trainer)[1]

    def restore(self, trainer: Trainer) -> None:
        epoch, batch = (self.epoch + 1, 0) if self.ends_epoch and self.validated else (self.epoch, self.batch)
        seek(trainer, epoch, batch, self.total_batches, self.step, self.validated)
