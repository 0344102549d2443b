"""Every use of Lightning's private parts, each with the reason why no public way will do.

This is why Lightning is pinned to one minor version. `tests/engine/test_lightning_internals.py` tests each function.
"""

import subprocess
from collections.abc import Callable
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher


def attached_trainer(module: LightningModule) -> Trainer | None:
    """`module.trainer` raises if there is none."""
    return module._trainer


def _data_source(trainer: Trainer) -> Any:
    loops = {"fit": trainer.fit_loop, "validate": trainer.validate_loop, "test": trainer.test_loop}
    return loops.get(trainer.state.fn or "", trainer.predict_loop)._data_source  # type: ignore[attr-defined]


def data_provider(trainer: Trainer) -> Any:
    """The data module or loader of the running call. `trainer.datamodule` can be left over from an earlier one."""
    return _data_source(trainer).instance


def request_loader(trainer: Trainer) -> Any:
    """The running call's loader, which the network is built from. Lightning asks for it only after `setup`."""
    return _data_source(trainer).dataloader()


def replace_torch_layer_sync(trainer: Trainer, layer_sync: LayerSync, required: bool) -> None:
    """A stock `Trainer` has chosen PyTorch's plugin, or none, before it meets a module that may have `required` one."""
    chosen = getattr(trainer.strategy, "_layer_sync", None)
    missing = required and chosen is None and isinstance(trainer.strategy, DDPStrategy)
    if missing or type(chosen) is TorchSyncBatchNorm:
        trainer.strategy._layer_sync = layer_sync  # type: ignore[attr-defined]


def launched_ranks(trainer: Trainer) -> list[subprocess.Popen[Any]]:
    """The processes that this one started. Lightning neither waits for them nor ends them after an error."""
    launcher = trainer.strategy.launcher
    return launcher.procs if isinstance(launcher, _SubprocessScriptLauncher) else []


def skip_signal_broadcast(trainer: Trainer) -> None:
    """Stop Lightning from broadcasting its SIGTERM flag, which makes the host wait for the device at every step."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def batches_consumed(trainer: Trainer) -> tuple[int, int]:
    """In this epoch and in all. A loader is not told where a resumed epoch goes on."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return progress.current.ready, progress.total.ready


def validate_now(trainer: Trainer) -> None:
    """Run the validation loop from within training, which `trainer.validate` cannot do."""
    if trainer.enable_validation:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.run()
        trainer.training = True


def seek(trainer: Trainer, epoch: int, batch: int, total_batches: int, step: int, validated: bool) -> None:
    """Set the loops' counters so that training goes on after `batch` batches of `epoch`.

    Lightning's own restart repeats or skips batches and validations, depending on the hook that saved. Unless
    `validated`, a validation that was due at this point is run first.
    """
    loop = trainer.fit_loop.epoch_loop
    _set_counters(trainer.fit_loop.epoch_progress.total, epoch)
    _set_counters(trainer.fit_loop.epoch_progress.current, epoch)
    _set_counters(loop.batch_progress.total, total_batches)
    _set_counters(loop.automatic_optimization.optim_progress.optimizer.step.total, step)
    loop._batches_that_stepped = step
    if not batch:
        return
    max_steps = loop.max_steps
    if step == max_steps and not validated:
        loop.max_steps += 1  # or Lightning would return at once, without that validation

    def reset_once() -> None:
        del loop.reset
        loop.reset()
        loop.max_steps = max_steps
        _set_counters(loop.batch_progress.current, batch)
        loop.batch_progress.is_last_batch = batch == trainer.num_training_batches
        if not validated and loop._should_check_val_fx(trainer.fit_loop._data_fetcher):  # type: ignore[arg-type]
            validate_now(trainer)

    reset: Callable[[], None] = reset_once
    loop.reset = reset  # type: ignore[method-assign]


def _set_counters(tracker: object, count: int) -> None:
    for field in vars(tracker):
        setattr(tracker, field, count)
