"""The part of a task's work that must come before any other callback's, which no hook of a module does."""

from typing import TYPE_CHECKING, Any, cast

from lightning import Callback, LightningModule, Trainer

if TYPE_CHECKING:
    from project.engine.task import Task


class TaskDriver(Callback):
    """A task puts this first among its trainer's callbacks."""

    @classmethod
    def install(cls, trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        callbacks[:] = [cls(), *(callback for callback in callbacks if not isinstance(callback, cls))]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        # Callbacks that freeze or average weights need the network in their own `setup`.
        cast("Task", module).connect_data(stage)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        cast("Task", module).begin_training()

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        # Before any checkpoint of this step is saved.
        cast("Task", module).record_step()

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # Before weight averaging swaps its weights out again, since scoring may still need the network.
        cast("Task", module).finish_scoring()

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        cast("Task", module).finish_scoring()
