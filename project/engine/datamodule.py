"""The base of every task's LightningDataModule: it shards, seeds and feeds the samples that the task reads."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import LightningDataModule

from project import resources
from project.data.loader import Loader
from project.data.pack import Pack
from project.data.packing import Source
from project.data.pipelines import describe
from project.data.samples import Batch, Request, Samples, training_batches, validation_batches
from project.data.scan import Listing, existing_folder
from project.engine.arguments import Amount, Count, Share, Whole, plain
from project.engine.position import batches_consumed
from project.errors import UserError
from project.files import PathLike, absolute

_MEMORY_SHARE = 0.25
_RESERVED_CORES = 2  # with a GPU: for the training thread, and for the host's part of GPU decoding


@dataclass(eq=False)
class DataModule(LightningDataModule):
    """Subclasses are dataclasses too (`@dataclass(eq=False, kw_only=True)`), and their fields are the `data.*` keys.

    root: the data folder. Without one, `demo` scenes are generated.
    split: the split that is scored.
    val_fraction: the share held out where the data has no such split.
    batch_size: over all devices, before accumulation.
    val_batch_size: on each device; by default `batch_size`, up to 256.
    augment: `None` for the task's own pipeline, or a list of albumentations steps.
    workers: threads or processes per device; by default the device's share of the cores, less two with a GPU.
    cache_gb: memory per process for decoded images; by default a quarter of the job's, shared out.
    exif: whether photos are turned upright.
    """

    of_root: ClassVar[tuple[str, ...]] = ()  # keys that describe one root, so that scoring another resets them to None

    root: PathLike | None = None
    _: KW_ONLY
    split: str = "val"
    val_fraction: Share = 0.1
    batch_size: Count = 256
    val_batch_size: Count | None = None
    image_size: Count = 224
    augment: list[Any] | None = None
    workers: Whole | None = None
    cache_gb: Amount | None = None
    exif: bool = True
    demo: Count | None = None
    seed: Whole = 0

    def __post_init__(self) -> None:
        super().__init__()
        self.training: Any = None
        self.validation: Any = None
        self.problems: dict[str, str] = {}  # damaged files, listed in the run folder
        self.records: dict[str, Any] = {}  # more JSON files for the run folder, by name
        self.memory = 0.0  # bytes that are still free for decoded images
        self._loaders: list[Loader] = []
        self._has_read: set[bool] = set()

    # What a task provides.

    def read(self, root: Path, training: bool) -> None:
        """Set `self.validation` and, if `training`, `self.training`, each to `Samples`. Validation may be `None`."""
        raise NotImplementedError

    def demo_root(self, count: int) -> Path:
        """Return a folder of `count` generated samples, in a layout that `read` takes."""
        raise UserError("This task has no demo data. Set data.root.")

    def adopt(self, facts: dict[str, Any]) -> None:
        """Take on what the model knows, such as its class list, which after a load is the checkpoint's."""

    # What it can use.

    def pack(self, source: Source | Listing, short_side: int | None = None) -> Pack:
        """Open a pack with this module's settings. Its decoded images are kept if they fit what memory is left."""
        pack = Pack.of(source, short_side, self.exif, self.memory)
        self.memory -= pack.starts[-1] * pack.kept
        return pack

    def ordered(self, samples: Samples) -> Loader:
        """A loader over this device's share of `samples`, each once and without randomness."""
        size = self.val_batch_size or min(self.batch_size, 256)
        batches = validation_batches(len(samples), size, *self._rank_and_world)

        def plan() -> list[Request]:
            template = self._request(np.arange(0))
            return [replace(template, indices=indices, padding=padding) for indices, padding in batches]

        return self._closed_at_teardown(Loader(samples, plan, len(batches), self._workers))

    def fetch(self, samples: Samples, indices: Sequence[int] | np.ndarray) -> Batch:
        """One batch of chosen samples on the device, as validation sees them."""
        request = replace(self._request(np.asarray(indices, np.int64)), compiled=False)
        return next(iter(Loader(samples, lambda: [request], 1, workers=0)))

    @property
    def arguments(self) -> dict[str, Any]:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        root = self.root and absolute(self.root)
        return plain(arguments | {"root": root, "augment": self.augment and list(map(describe, self.augment))})

    def global_batch(self, world: int) -> int:
        """The training batch over `world` devices: `batch_size`, or less if there are fewer samples than that."""
        if self.batch_size % world:
            below = self.batch_size - self.batch_size % world
            raise UserError(
                f"data.batch_size={self.batch_size} is the batch over all devices, and {world} devices do not divide "
                f"it. Use {f'{below} or ' if below else ''}{below + world}."
            )
        if len(self.training) < world:
            raise UserError(f"{len(self.training)} training samples are too few for {world} devices. Use fewer.")
        return min(self.batch_size, len(self.training) - len(self.training) % world)

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        training = stage == "fit"
        if training in self._has_read or True in self._has_read:
            return
        if self.root is None and self.demo is None:
            raise UserError("This recipe has no data of its own. Add data.root=FOLDER.")
        root = self.demo_root(self.demo or 0) if self.root is None else existing_folder(self.root)
        devices = self.trainer.num_devices if self.trainer else 1
        shared_out = _MEMORY_SHARE * resources.memory() / devices
        self.memory = shared_out if self.cache_gb is None else self.cache_gb * 1e9
        self.read(root, training)
        if training and not self.training:
            raise UserError(f"{root} has no samples left to train on. Add data, or lower data.val_fraction.")
        if not training and not self.validation:
            raise UserError(f"{root} has no samples in the split {self.split}. Check data.root and data.split.")
        self._has_read.add(training)

    def train_dataloader(self) -> Loader:
        rank, world = self._rank_and_world
        size = self.global_batch(world)
        length = len(self.training) // size
        max_epochs = self.trainer.max_epochs if self.trainer else None

        def requests(template: Request, epoch: int, start: int, stop: int) -> list[Request]:
            batches = training_batches(len(self.training), size, template.seed, epoch, rank, world)
            return [replace(template, indices=batches[i], epoch=epoch, batch=i) for i in range(start, stop)]

        def plan() -> list[Request]:
            trainer = self.trainer
            epoch, start = (trainer.current_epoch, batches_consumed(trainer)) if trainer else (0, 0)
            stop = int(min(trainer.num_training_batches, length)) if trainer else length
            return requests(self._request(np.arange(0)), epoch, start, stop)

        def next_plan(last: Request) -> list[Request]:
            if max_epochs is None or last.epoch + 1 == max_epochs:
                return []
            return requests(last, last.epoch + 1, 0, last.batch + 1)

        return self._closed_at_teardown(Loader(self.training, plan, length, self._workers, next_plan))

    def val_dataloader(self) -> Loader | list[Loader]:
        return self.ordered(self.validation) if self.validation else []

    def teardown(self, stage: str) -> None:
        while self._loaders:
            self._loaders.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    @property
    def _rank_and_world(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _cores(self) -> int:
        cores = resources.cores_per_device(self.trainer.num_devices if self.trainer else 1)
        return max(cores - _RESERVED_CORES, min(cores, 2)) if self.device.type == "cuda" else cores

    @property
    def _workers(self) -> int:
        if self.workers is not None:
            return self.workers
        # When the CPU trains, loading beside the step only makes both wait for cores.
        return 0 if self.device.type == "cpu" else self._cores

    def _request(self, indices: np.ndarray) -> Request:
        compiled = getattr(self.trainer and self.trainer.lightning_module, "compiles", False)
        threads = self._cores if self.workers is None else self.workers
        return Request(indices, self.seed, threads=threads, device=self.device, compiled=compiled)

    def _closed_at_teardown(self, loader: Loader) -> Loader:
        self._loaders.append(loader)
        return loader
