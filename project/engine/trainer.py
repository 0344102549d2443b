"""Lightning's Trainer, set up for a run folder."""

import copy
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
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.strategies import DDPStrategy
from pydantic import PositiveInt

from project.engine.arguments import constructor_defaults, constructor_parameters, validate_arguments
from project.engine.callbacks.checkpoint import CheckpointCallback
from project.engine.callbacks.progress import ProgressReporter
from project.engine.callbacks.results import ResultsWriter
from project.engine.checkpoint.files import AtomicIO
from project.engine.configs import Config
from project.engine.devices import SyncNorms, default_precision, device_type
from project.engine.distributed import from_all_ranks
from project.engine.lightning_internals import launched_ranks
from project.engine.run_folder import RunFolder
from project.errors import SharedError, Stopped, UserError
from project.signals import handlers_restored, requeue

log = logging.getLogger(__name__)

_OBJECTS = ("accelerator", "strategy", "precision", "logger", "callbacks", "plugins", "profiler")
# Arguments that would do nothing in a run, and what to do instead.
_WITHOUT_EFFECT = {
    "default_root_dir": "Use run.dir",
    "use_distributed_sampler": "The data modules always give each device its share",
    "reload_dataloaders_every_n_epochs": "Order and augmentation change each epoch anyway, and files are read once",
    "model_registry": "Checkpoints are written to run.dir",
    "barebones": "Set logger=none, trainer.enable_checkpointing=false and trainer.enable_progress_bar=false",
}
_TIME_TO_MEET = timedelta(hours=24)  # each node first packs the data, and some may have it packed already
_TIME_TO_ANSWER = timedelta(minutes=30)
_SECONDS_TO_END = 60


@dataclass
class RunSettings:
    dir: str | None = None
    compile: bool | Literal["auto", "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "auto"
    checkpoint_every: PositiveInt | None = None
    keep_every: PositiveInt | None = None


class RunTrainer(Trainer):
    """`fit`, `validate` and `test` hold the run folder while they work.

    `fit` resumes from its last checkpoint, and ends by scoring the best one on the test split.
    """

    def __init__(self, config: Config, run: RunSettings) -> None:
        self.config, self.run_settings, self.folder = config, run, RunFolder(run.dir or ".")
        self.earlier_messages: list[logging.LogRecord] = []
        self._io = AtomicIO()
        try:
            super().__init__(**self._arguments(instantiate(config["trainer"], "trainer")))
        except (MisconfigurationException, ValueError, TypeError) as error:
            raise UserError(f"A trainer.* setting does not fit: {error}") from error

    def fit(self, *args: Any, **kwargs: Any) -> None:
        try:
            with handlers_restored(), self._holding_folder():
                kwargs.setdefault("ckpt_path", self.folder.last if self.folder.last.exists() else None)
                super().fit(*args, **kwargs)
        except Stopped as stop:
            if self.is_global_zero:
                requeue(stop.signal)
            raise
        self._test_best(self.lightning_module, self.datamodule)  # type: ignore[attr-defined]

    def validate(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_folder():
            return super().validate(*args, **kwargs)

    def test(self, *args: Any, **kwargs: Any) -> Any:
        with self._holding_folder():
            return super().test(*args, **kwargs)

    def _test_best(self, model: Any, data: Any) -> None:
        """Score the best checkpoint on the data's test split, if it has one and that has not been done."""
        folder = self.folder
        due = getattr(data, "has_test", False) and folder.best.exists() and "test" not in folder.read(folder.selection)
        if not from_all_ranks(due and self.limit_test_batches != 0 and not self.config["trainer"]["fast_dev_run"])[0]:
            return
        try:
            data.for_testing().follow(model.facts)
        except UserError as error:
            log.warning("The test split is not scored. %s", error)
            return
        trained, scores = copy.deepcopy(model.state_dict()), model.scores
        self.test(model, data, ckpt_path=folder.best, verbose=False)
        model.load_state_dict(trained)
        model.scores = scores | model.scores

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """As Lightning's, but where the file cannot be written, all ranks raise."""
        super().save_checkpoint(*args, **kwargs)
        if failure := from_all_ranks(self._io.failure)[0]:
            raise SharedError(failure)

    def _arguments(self, given: Config) -> Config:
        defaults = constructor_defaults(Trainer)
        for key, cure in _WITHOUT_EFFECT.items():
            if given[key] != defaults[key]:
                raise UserError(f"trainer.{key} has no effect here. {cure}.")
        simple = {key: value for key, value in given.items() if value != "auto" and key not in _OBJECTS}
        validate_arguments(constructor_parameters(Trainer), simple, "trainer.")
        device, arguments = device_type(given["accelerator"]), dict(given)
        if given["precision"] == "auto":
            arguments["precision"] = default_precision(device)
        if given["benchmark"] == "auto":
            arguments["benchmark"] = device == "cuda" and not given["deterministic"]
        if given["logger"] in ("auto", True, None):
            arguments["logger"] = self._logger()
        plugins = [self._io, *_listed(given["plugins"])]
        if not any(isinstance(plugin, LayerSync) for plugin in plugins):
            plugins.append(SyncNorms(given["sync_batchnorm"]))
        callbacks = [*_listed(given["callbacks"]), *instantiate(self.config["callbacks"], "callbacks").values()]
        if given["strategy"] in ("auto", "ddp") and given["num_nodes"] > 1:
            arguments["strategy"] = DDPStrategy(timeout=_TIME_TO_MEET)
            callbacks.append(_ShortenTimeout())
        run, progress = self.run_settings, ProgressReporter(given["enable_progress_bar"] is not False)
        saves = given["enable_checkpointing"] is not False and not given["fast_dev_run"]
        checkpoints = CheckpointCallback(self.folder, saves, run.checkpoint_every, run.keep_every)
        return arguments | {
            "callbacks": [progress, ResultsWriter(self.folder, progress), *callbacks, checkpoints],
            "plugins": plugins,
            "sync_batchnorm": False,  # the plugin does it
            "default_root_dir": self.folder.path,
            "enable_progress_bar": False,
            "enable_checkpointing": True,
        }

    def _logger(self) -> Any:
        if not (settings := self.config["logger"]):
            return False
        if isinstance(settings, dict) and settings.get("save_dir", "") is None:
            try:
                return instantiate(settings | {"_partial_": True}, "logger")(save_dir=str(self.folder.path))
            except ModuleNotFoundError as error:
                raise UserError(f"This logger is not installed: {error}") from error
        return instantiate(settings, "logger")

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
        for process in launched_ranks(self):
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


class _ShortenTimeout(Callback):
    """Once the nodes have met, one that hangs should not hold the others for a day."""

    def on_fit_start(self, trainer: Trainer, task: Any) -> None:
        if dist.group.WORLD is not None:
            dist.group.WORLD.set_timeout(_TIME_TO_ANSWER)
            dist.group.WORLD.get_group_store().set_timeout(_TIME_TO_ANSWER)


def instantiate(settings: Config, section: str) -> Any:
    """Build the objects that `settings` describe with `_target_`."""
    try:
        return hydra.utils.instantiate(settings, _convert_="all")
    except hydra.errors.InstantiationException as error:
        raise UserError(f"A {section}.* setting does not fit: {error}") from error


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
