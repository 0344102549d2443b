"""The run folder: its files, its lock, and whether a command continues the run that is in it."""

import json
import logging
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from project.engine.configs import Config, flattened
from project.errors import UserError
from project.files import RUN_MARKER, write_text

# Settings that change how a run is carried out or how long it lasts, but not what it trains.
_FREE = (
    *("run.", "trainer.", "logger", "callbacks", "metrics", "recipe"),
    *("data.workers", "data.cache_gb", "data.val_batch_size", "data.gpu_share"),
)
_BOUND = ("trainer.accumulate_grad_batches", "trainer.limit_train_batches", "trainer.gradient_clip")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = self.path / "checkpoints"
        self.last, self.best = self.checkpoints / "last.ckpt", self.checkpoints / "best.ckpt"
        self.metrics, self.selection = self.path / "metrics.json", self.path / "best.json"

    def read(self, file: Path) -> dict[str, Any]:
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else {}

    def shown(self, path: Path) -> str:
        """A path as one would type it from here."""
        return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))

    def check_continues(self, stored: Config | None, config: Config) -> None:
        before, now = flattened(stored or {"task": None}), flattened(config)
        differing = [
            f"{key} (was {before[key]}, now {now[key]})"
            for key in now
            if before.get(key, now[key]) != now[key] and (key.startswith(_BOUND) or not key.startswith(_FREE))
        ]
        if differing:
            raise UserError(
                f"{self.path} holds another run. These settings differ: {'; '.join(differing)}. Choose a new run.dir; "
                f"to start from this run's weights, add model.weights={self.shown(self.last)}."
            )

    @contextmanager
    def claimed(self, config: Config, earlier: list[logging.LogRecord]) -> Iterator[None]:
        """Lock the folder, record `config`, and copy messages (the `earlier` ones first) to `train.log`."""
        foreign = [name for name in ("config.yaml", "metrics.json", "train.log") if (self.path / name).exists()]
        if foreign and not (self.path / RUN_MARKER).exists() and not self.last.exists():
            raise UserError(f"{self.path} has a {foreign[0]} that no run wrote. Choose another run.dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / RUN_MARKER).touch()
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise UserError(f"Another run is writing to {self.path}. Stop it, or choose another run.dir.") from None
        with lock:
            write_text(self.path / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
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
