"""When checkpoints are saved: by the clock or by steps, at an epoch's end, at a new best score, and on a signal."""

import copy
import logging
import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint

from project.engine.checkpoint.files import read_checkpoint
from project.engine.distributed import from_all_ranks
from project.engine.lightning_internals import skip_signal_broadcast, validate_now
from project.engine.run_folder import RunFolder
from project.engine.stopping import StopFlag
from project.engine.training_log import Diverged
from project.errors import Stopped
from project.files import write_json

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 300
_MAX_SHARE_SAVING = 0.05


class CheckpointCallback(Checkpoint):
    state_key = "Keeper"  # as checkpoints record it

    def __init__(self, folder: RunFolder, enabled: bool, every_steps: int | None, keep_every: int | None) -> None:
        self.folder, self.enabled, self.every_steps, self.keep_every = folder, enabled, every_steps, keep_every
        self.best: float | None = None
        self.validation: list[Any] | None = None  # what `best` was measured on
        self._saved_at = self._save_seconds = 0.0
        self._flag: StopFlag | None = None
        self._training = False

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "validation": self.validation}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best, self.validation = state_dict["best"], state_dict.get("validation")

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        # Lightning leaves USR1 alone if it has a handler by now. Its own would call a barrier in mid-step.
        self._flag = StopFlag()
        self._flag.listen()
        if task.data is not None:
            validation = [task.data.validation_key, len(task.data.validation or ()), trainer.limit_val_batches]
            changed = self.best is not None and self.validation not in (None, validation)
            self.validation = validation
            if changed:
                self._measure_best_again(trainer, task)

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        assert self._flag is not None
        self._flag.listen()  # Lightning has taken SIGTERM meanwhile
        skip_signal_broadcast(trainer)
        self._training, self._saved_at = True, time.monotonic()
        if task.scores_start and not trainer.global_step and not task.position.validated:
            validate_now(trainer)

    def teardown(self, trainer: Trainer, task: Any, stage: str) -> None:
        self._flag, self._training = None, False

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        overdue = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
        due = trainer.global_step % self.every_steps == 0 if self.every_steps else overdue
        self.stop_if_asked(trainer, task, due)

    def on_validation_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        self.stop_if_asked(trainer, task)

    def stop_if_asked(self, trainer: Trainer, task: Any, save: bool = False) -> None:
        if self._flag is None or not self._training or not task.position.is_current(trainer):
            return
        signal, save = self._flag.agree(save)
        if (signal or save) and task.position.step:
            self._save(trainer, task, self.folder.last)
        if signal:
            again = f"Run the same command with run.dir={self.folder.shown(self.folder.path)} to go on."
            log.warning("Stopped at step %s. %s", f"{task.position.step:,}", again if self.enabled else "")
            raise Stopped(128 + signal)

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or not task.scores:
            return
        name, mode = task.monitor
        name = f"{task.split_name}/{name}"
        # Every rank must take the same branch, whatever rounding did to its score.
        score = from_all_ranks(task.scores[name])[0]
        # A tie goes to the later checkpoint, which has trained longer.
        if math.isfinite(score) and (
            self.best is None or (score >= self.best if mode == "max" else score <= self.best)
        ):
            self.best = score
            if not from_all_ranks(self.folder.last.exists())[0]:
                self._save(trainer, task, self.folder.last)  # a folder with a best.ckpt alone cannot be resumed
            self._save(trainer, task, self.folder.best)
            self._note_best(trainer, task, trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, task: Any) -> None:
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        ending = trainer.global_step >= task.total_steps or last_epoch or trainer.should_stop
        if ending and not task.position.validated:
            validate_now(trainer)
        epoch = trainer.current_epoch + 1
        if self.keep_every and epoch % self.keep_every == 0 and task.position.ends_epoch:
            self._save(trainer, task, self.folder.checkpoints / f"epoch_{epoch:04}.ckpt")
        if ending and self.best is None:
            if trainer.is_global_zero and self.enabled:
                self.folder.selection.unlink(missing_ok=True)
            self._save(trainer, task, self.folder.best)  # with nothing to validate on, the last is the best
        # On a GPU, an epoch of a small set can be shorter than a save.
        affordable = (time.monotonic() - self._saved_at) * _MAX_SHARE_SAVING >= self._save_seconds
        if ending or task.position.validated or (not self.every_steps and from_all_ranks(affordable)[0]):
            self._save(trainer, task, self.folder.last)

    def _measure_best_again(self, trainer: Trainer, task: Any) -> None:
        """A score on other samples could keep every later checkpoint from winning."""
        self.best = None
        if not (task.data.validation and trainer.limit_val_batches and from_all_ranks(self.folder.best.exists())[0]):
            if trainer.is_global_zero:
                self.folder.selection.unlink(missing_ok=True)
            return
        best, current = read_checkpoint(self.folder.best), copy.deepcopy(task.state_dict())
        task.load_state_dict(best["state_dict"])
        task.score_again(trainer.limit_val_batches)
        task.load_state_dict(current)
        self._note_best(trainer, task, best["global_step"])
        log.info("The validation set has changed, so best.ckpt was scored again: %.4f.", self.best)

    def _note_best(self, trainer: Trainer, task: Any, step: int) -> None:
        results = task.results()
        self.best = from_all_ranks(results["score"])[0]
        # Without saving, best.json must go on describing the best.ckpt that is there.
        if trainer.is_global_zero and (self.enabled or not self.folder.best.exists()):
            write_json(self.folder.selection, results | {"step": step})

    def _save(self, trainer: Trainer, task: Any, path: Path) -> None:
        if not self.enabled:
            return
        started = time.monotonic()
        task.check_losses()
        tensors = [tensor for tensor in task.state_dict().values() if tensor.is_floating_point() and tensor.numel()]
        if not all(from_all_ranks(bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all()))):
            raise Diverged("The weights stopped being finite", trainer.global_step)
        trainer.save_checkpoint(path, weights_only=False)
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - started
