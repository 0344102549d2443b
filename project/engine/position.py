"""Where a run is, and putting Lightning's loops back there.

Lightning's own restart logic repeats or skips batches and validations, depending on the hook that saved. So its
loop state is dropped on loading, and its counters are set from the position, which changes only at optimiser steps.
This file is the only one that reaches into Lightning's loops.
"""

from dataclasses import dataclass

from lightning import Trainer


@dataclass
class Position:
    epoch: int = 0
    batch: int = 0  # batches consumed in that epoch
    total_batches: int = 0
    step: int = 0
    ends_epoch: bool = False
    validated: bool = False

    @classmethod
    def after_step(cls, trainer: Trainer, step: int) -> "Position":
        progress = trainer.fit_loop.epoch_loop.batch_progress
        ends_epoch = progress.current.ready == trainer.num_training_batches
        return cls(trainer.current_epoch, progress.current.ready, progress.total.ready, step, ends_epoch)

    def is_current(self, trainer: Trainer) -> bool:
        """Whether no batch has been accumulated since, so that a checkpoint taken now resumes exactly."""
        return self.total_batches == trainer.fit_loop.epoch_loop.batch_progress.total.ready

    def restore(self, trainer: Trainer) -> None:
        epoch, batch = (self.epoch + 1, 0) if self.ends_epoch and self.validated else (self.epoch, self.batch)
        loop = trainer.fit_loop.epoch_loop
        for tracker, count in (
            (trainer.fit_loop.epoch_progress.total, epoch),
            (trainer.fit_loop.epoch_progress.current, epoch),
            (loop.batch_progress.total, self.total_batches),
            (loop.automatic_optimization.optim_progress.optimizer.step.total, self.step),
        ):
            _set(tracker, count)
        loop._batches_that_stepped = self.step
        if not batch:
            return
        max_steps = loop.max_steps
        if self.step == max_steps and not self.validated:
            loop.max_steps += 1  # or Lightning would return at once, without the validation that is still owed

        def reset_once() -> None:
            del loop.reset
            loop.reset()
            loop.max_steps = max_steps
            trainer.lightning_module.total_steps = int(trainer.estimated_stepping_batches)  # type: ignore[assignment]
            _set(loop.batch_progress.current, batch)
            loop.batch_progress.is_last_batch = self.ends_epoch
            if not self.validated and loop._should_check_val_fx(trainer.fit_loop._data_fetcher):  # type: ignore[arg-type]
                validate_now(trainer)

        loop.reset = reset_once  # type: ignore[method-assign]


def _set(tracker: object, count: int) -> None:
    for field in vars(tracker):
        setattr(tracker, field, count)


def batches_consumed(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.batch_progress.current.ready


def validate_now(trainer: Trainer) -> None:
    """Run the validation loop from within training."""
    if trainer.enable_validation:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True


def skip_signal_broadcast(trainer: Trainer) -> None:
    """Stop Lightning from broadcasting its SIGTERM flag, which makes the host wait for the device at every step."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
