"""Lightning's Trainer, set up for a run folder."""

import logging
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import hydra
import torch.distributed as dist
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from project.engine.arguments import Count, checked
from project.engine.checkpoint import AtomicIO
from project.engine.config import Config
from project.engine.devices import default_precision, device_type
from project.engine.folder import RunFolder
from project.engine.jobs import in_sweep
from project.engine.keeper import Keeper
from project.engine.progress import Progress
from project.engine.recorder import Recorder
from project.errors import SharedError, Stopped, UserError
from project.signals import handlers_restored, requeue

_OBJECTS = ("accelerator", "strategy", "precision", "logger", "callbacks", "plugins", "profiler")

_TIME_TO_MEET = timedelta(hours=24)  # each node first packs the data, and some may have it packed already
_TIME_TO_ANSWER = timedelta(minutes=30)
_SECONDS_TO_END = 60


class _ShortenTimeout(Callback):
    """Once the nodes have met, one that hangs should not hold the others for a day."""

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        if dist.group.WORLD is not None:
            dist.group.WORLD.set_timeout(_TIME_TO_ANSWER)
            dist.group.WORLD.get_group_store().set_timeout(_TIME_TO_ANSWER)


@dataclass
class RunSettings:
    dir: str
    compile: bool | Literal["auto", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "auto"
    checkpoint_every: Count | None = None
    keep_every: Count | None = None


class RunTrainer(Trainer):
    """`fit` and `validate` hold the run folder while they work, and `fit` resumes from its last checkpoint."""

    def __init__(self, config: Config, run: RunSettings) -> None:
        self.config, self.run_settings, self.folder = config, run, RunFolder(run.dir)
        self.earlier_messages: list[logging.LogRecord] = []
        try:
            super().__init__(**self._arguments(hydra.utils.instantiate(config["trainer"], _convert_="all"), run))
        except (MisconfigurationException, ValueError, TypeError, hydra.errors.InstantiationException) as error:
            raise UserError(f"A trainer.* setting does not fit: {error}") from error

    def fit(self, *args: Any, **kwargs: Any) -> None:
        try:
            with handlers_restored(), self._holding_folder():
                kwargs.setdefault("ckpt_path", self.folder.last if self.folder.last.exists() else None)
                super().fit(*args, **kwargs)
        except Stopped as stop:
            if self.is_global_zero and not in_sweep():
                requeue(stop.signal)
            raise

    def validate(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_folder():
            return super().validate(*args, **kwargs)

    def _arguments(self, given: dict[str, Any], run: RunSettings) -> dict[str, Any]:
        plain = {key: value for key, value in given.items() if value != "auto" and key not in _OBJECTS}
        checked(Trainer.__init__, plain, "trainer")
        device = device_type(given["accelerator"])
        automatic = {
            "precision": default_precision(device),
            "sync_batchnorm": False,  # until the device count is known
            "benchmark": device == "cuda" and not given["deterministic"],
            "logger": TensorBoardLogger(self.folder.path, "tensorboard", "", default_hp_metric=False),
        }
        arguments = given | {key: value for key, value in automatic.items() if given[key] == "auto"}
        if given["strategy"] in ("auto", "ddp") and given["num_nodes"] > 1:
            arguments["strategy"] = DDPStrategy(timeout=_TIME_TO_MEET)
            given["callbacks"] = [_ShortenTimeout(), *_listed(given["callbacks"])]
        progress = Progress(given["enable_progress_bar"])
        saves = given["enable_checkpointing"] and not given["fast_dev_run"]
        keeper = Keeper(self.folder, saves, run.checkpoint_every, run.keep_every)
        return arguments | {
            "callbacks": [progress, Recorder(self.folder, progress), *_listed(given["callbacks"]), keeper],
            "plugins": [AtomicIO(), *_listed(given["plugins"])],
            "default_root_dir": given["default_root_dir"] or self.folder.path,
            "enable_progress_bar": False,
            "enable_checkpointing": True,
        }

    @contextmanager
    def _holding_folder(self) -> Iterator[None]:
        with self.folder.claimed(self.config, self.earlier_messages) if self.is_global_zero else nullcontext():
            try:
                yield
            except BaseException as error:
                self._end_ranks(all_know=isinstance(error, SharedError | Stopped))
                raise

    def _end_ranks(self, all_know: bool) -> None:
        """Ranks that know of the error are ending by themselves. Any other would wait for this one, and is killed."""
        deadline = time.monotonic() + _SECONDS_TO_END * all_know
        if all_know and dist.is_initialized():
            # Leaving an NCCL group is a collective. Lightning does it at exit, when this rank waits for the others.
            leaving = threading.Thread(target=dist.destroy_process_group, daemon=True)
            leaving.start()
            leaving.join(_SECONDS_TO_END)
        launcher = self.strategy.launcher
        for process in launcher.procs if isinstance(launcher, _SubprocessScriptLauncher) else ():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
