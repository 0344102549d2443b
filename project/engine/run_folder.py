"""The run folder: its files, its lock, and whether a command continues the run that is in it."""

import json
import logging
import os
import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from project.engine.configs import Config, flattened
from project.errors import UserError, format_list
from project.files import RUN_MARKER, absolute, write_text

RESOURCE_KEYS = ("data.workers", "data.cache_gb", "data.val_batch_size", "data.gpu_share")
# Settings that change how a run is carried out or how long it lasts, but not what it trains.
_FREE = ("run.", "trainer.", "logger", "callbacks", "metrics", "recipe", "given", *RESOURCE_KEYS)
_BOUND = ("trainer.accumulate_grad_batches", "trainer.limit_train_batches", "trainer.gradient_clip")
_NOTES = (".txt", ".md", ".sh", ".log", ".out", ".err")
_JOB_FILES = ("multirun.yaml", "job.json")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints, self.config = self.path / "checkpoints", self.path / "config.yaml"
        self.last, self.best = self.checkpoints / "last.ckpt", self.checkpoints / "best.ckpt"
        self.metrics, self.selection = self.path / "metrics.json", self.path / "best.json"

    def read(self, file: Path) -> dict[str, Any]:
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}

    def shown(self, path: Path) -> str:
        """A path as one would type it from here."""
        return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))

    def check_continues(self, stored: Config | None, config: Config, free: Collection[str] = ()) -> None:
        """Refuse a `config` that trains something other than the `stored` one did. `free` keys may differ."""
        before, now = flattened(stored or {"task": None}), flattened(config)
        differing = [
            f"{key} (was {before[key]}, now {now[key]})"
            for key in now.keys() - free
            if before.get(key, now[key]) != now[key] and (key.startswith(_BOUND) or not key.startswith(_FREE))
        ]
        if differing:
            start = f"; to start from this run's weights, add model.weights={self.shown(self.last)}"
            raise UserError(
                f"{self.path} holds another run. These settings differ: {'; '.join(sorted(differing))}. "
                f"Choose a new run.dir{start if self.last.exists() else ''}."
            )

    def check_writable(self, config: Config) -> None:
        """Refuse a folder in which this training run or evaluation would replace anything but its own results."""
        root = config["data"].get("root")
        if isinstance(root, str) and Path(absolute(root)).resolve().is_relative_to(self.path.resolve()):
            raise UserError(f"run.dir={self.path} holds the data. Choose a folder of its own for the run.")
        if not self.path.is_dir():
            return
        if not (self.path / RUN_MARKER).exists() and not self.last.exists():
            if foreign := sorted(name for name in os.listdir(self.path) if not _is_harmless(name)):
                raise UserError(
                    f"{self.path} has files that no run wrote: {format_list(foreign)}. Choose another run.dir."
                )
            return
        stored = yaml.safe_load(self.config.read_bytes()) if self.config.exists() and self.metrics.exists() else None
        saved = sorted(path.name for path in self.checkpoints.glob("[!.]*.ckpt"))
        if "checkpoint" in config:
            if saved or (stored and "checkpoint" not in stored):
                raise UserError(f"{self.path} holds a training run, whose scores would be lost. Use another run.dir.")
        elif saved and not self.last.exists():
            raise UserError(
                f"{self.path} has {format_list(saved)} but no last.ckpt to resume from, and a new run would replace "
                f"it. Choose a new run.dir; to start from its weights, add model.weights={self.shown(self.path)}."
            )
        elif stored and "checkpoint" in stored:
            raise UserError(f"{self.path} holds an evaluation, whose scores would be lost. Use another run.dir.")
        elif stored and not saved:
            self.check_continues(stored, config)

    @contextmanager
    def claimed(self, config: Config, earlier: list[logging.LogRecord]) -> Iterator[None]:
        """Lock the folder, record `config`, and copy messages (the `earlier` ones first) to `train.log`."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / RUN_MARKER).touch()
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Stop it, or choose another run.dir.") from None
        with lock:
            write_text(self.config, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
            file = logging.FileHandler(self.path / "train.log", encoding="utf-8", errors="backslashreplace")
            file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            while earlier:
                file.handle(earlier.pop(0))
            logging.getLogger("project").addHandler(file)
            try:
                yield
            except Exception as error:
                file.handle(logging.makeLogRecord({"msg": f"{type(error).__name__}: {error}", "levelname": "ERROR"}))
                raise
            finally:
                logging.getLogger("project").removeHandler(file)
                file.close()


def _is_harmless(name: str) -> bool:
    """Whether a run can share its folder with this: notes, scripts, a scheduler's logs, a submitted job's files."""
    return name[0] == "." or name in _JOB_FILES or (name.endswith(_NOTES) and name != "train.log")
