"""What a run leaves beside its checkpoints: scores, a picture, per-sample results and the loggers' entries."""

import logging
import signal
import threading
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger, WandbLogger

from project.data.formats.tables import write_table
from project.data.pictures import save_image
from project.engine.callbacks.progress import ProgressReporter
from project.engine.configs import flattened
from project.engine.run_folder import RunFolder
from project.files import write_json

log = logging.getLogger(__name__)


def format_score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4f}"


class ResultsWriter(Callback):
    def __init__(self, folder: RunFolder, progress: ProgressReporter) -> None:
        self.folder, self.progress = folder, progress

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        if trainer.is_global_zero and stage in ("fit", "validate") and (data := task.data) is not None:
            for name, record in data.records.items():
                write_json(self.folder.path / name, record)
            if data.problems:
                write_table(self.folder.path / "damaged_files.csv", ["path", "problem"], data.problems.items())

    def on_validation_start(self, trainer: Trainer, task: Any) -> None:
        if trainer.state.fn != "fit" and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Lightning's handler would let an evaluation run on

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking or not task.rows or not trainer.is_global_zero:
            return
        write_json(self.folder.metrics, task.scores | self.progress.rates())
        if trainer.state.fn == "fit":
            scores = ", ".join(f"{name} {format_score(value)}" for name, value in list(task.scores.items())[:4])
            when = (
                f"Epoch {trainer.current_epoch + 1}, step {trainer.global_step:,}"
                if trainer.global_step
                else "At the start"
            )
            log.info("%s: %s", when, scores)
        if task.data is None:
            return
        with task.predicting():
            task.report(task.rows, self.folder.path)
            picture = task.panel(task.rows)
        if picture is not None:
            save_image(self.folder.path / "panel.png", picture)
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):
                    logger.experiment.add_image("panel", picture, trainer.global_step, dataformats="HWC")
                elif isinstance(logger, WandbLogger):
                    logger.log_image("panel", [picture], trainer.global_step)

    def on_test_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.is_global_zero:
            write_json(self.folder.metrics, self.folder.read(self.folder.metrics) | task.scores)
            if str(trainer.ckpt_path) == str(self.folder.best):
                best = self.folder.read(self.folder.selection) or {"step": task.position.step, "scores": {}}
                write_json(self.folder.selection, best | {"test": task.results()})
            if task.data is not None and task.rows:
                with task.predicting():
                    task.report(task.rows, self.folder.path / task.split_name)

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.is_global_zero:
            metrics = self.folder.read(self.folder.metrics) | self.progress.rates()
            write_json(self.folder.metrics, metrics)
            settings = {
                key: value for key, value in flattened(task.config or {}).items() if not key.endswith("_target_")
            }
            for logger in trainer.loggers:
                if isinstance(logger, TensorBoardLogger):  # whose tab of settings shows only scores given with them
                    logger.log_hyperparams(settings, metrics, trainer.global_step)
                else:
                    logger.log_hyperparams(settings)
