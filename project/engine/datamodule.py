"""The base of every task's LightningDataModule: it shards, seeds and feeds the samples that the task reads."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from pydantic import BeforeValidator, Field, InstanceOf, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch.utils.data import Dataset, IterableDataset

from project import resources
from project.data import seeding
from project.data.datasets import DatasetSamples
from project.data.loader import Loader
from project.data.samples import Batch, Request, Samples, training_batches, validation_batches
from project.data.scan import Listing, existing_folder
from project.data.seeding import hold_out
from project.data.split_record import SplitRecord
from project.data.splits import Part, Splitter, content_key
from project.data.store.pack import Pack
from project.data.store.packing import Source
from project.data.transforms.pipelines import describe
from project.engine.arguments import Fraction, builtin_items, class_path, constructor_parameters, validate_arguments
from project.engine.lightning_internals import batches_consumed
from project.errors import MissingSplit, UserError
from project.files import PathLike, absolute

log = logging.getLogger(__name__)

_MEMORY_SHARE = 0.25
_RESERVED_CORES = 2  # with a GPU: for the training thread, and for the host's part of GPU decoding


def _as_steps(augment: Any) -> Any:
    return [augment] if callable(augment) else augment


@dataclass(eq=False)
class DataModule(LightningDataModule):
    """Subclasses are dataclasses too (`@dataclass(eq=False, kw_only=True)`), and their fields are the `data.*` keys.

    root: the data folder; or, from Python, a torch `Dataset` or a dict of them by split. Without one, `demo` scenes
        are generated.
    split: the split that is scored.
    val_fraction: the share held out where the data has no such split.
    folds, fold: for cross-validation, hold out this one of so many parts of the training data, counted from 0.
    validate_on_test: where there is no validation split, let the test split pick the best checkpoint.
    batch_size: over all devices, before accumulation.
    val_batch_size: on each device; by default `batch_size`, up to 256.
    augment: `None` for the task's own pipeline, or a list of albumentations steps or of torchvision transforms.
    workers: threads or processes per device; by default the device's share of the cores, less two with a GPU.
    cache_gb: memory per process for decoded images; by default a quarter of the job's, shared out.
    exif: whether photos are turned upright.
    """

    of_root: ClassVar[tuple[str, ...]] = ()  # keys that describe one root; scoring another resets any that are set
    root_may_be_file: ClassVar[bool] = False
    sample_keys: ClassVar[tuple[str, ...]] = ("image",)  # the names of a tuple's parts, in the user's own Dataset

    root: PathLike | InstanceOf[Dataset] | dict[str, InstanceOf[Dataset]] | None = None
    _: KW_ONLY
    split: str = "val"
    val_fraction: Fraction = 0.1
    folds: Annotated[int, Field(ge=2)] | None = None
    fold: NonNegativeInt = 0
    validate_on_test: bool = False
    batch_size: PositiveInt = 256
    val_batch_size: PositiveInt | None = None
    image_size: PositiveInt = 224
    augment: Annotated[list[Any] | None, BeforeValidator(_as_steps)] = None
    workers: NonNegativeInt | None = None
    cache_gb: NonNegativeFloat | None = None
    exif: bool = True
    demo: PositiveInt | None = None
    seed: NonNegativeInt = 0

    def __post_init__(self) -> None:
        super().__init__()
        # The class that declares the fields, since a subclass may have a constructor of another form.
        declaring = next(kind for kind in type(self).__mro__ if "__dataclass_fields__" in vars(kind))
        given = {field.name: getattr(self, field.name) for field in fields(self) if field.init}
        vars(self).update(validate_arguments(constructor_parameters(declaring), given, "data."))
        if self.fold >= (self.folds or 1):
            raise UserError(f"data.fold={self.fold} needs data.folds above it. Folds are counted from 0.")
        self._known = SplitRecord()  # that of the weights at hand
        self.model_facts: dict[str, Any] = {}  # of the model at hand, for data that should not be read twice to `adopt`
        self.save_hyperparameters(self.arguments, logger=False)
        self.split_record: SplitRecord | None  # that of weights trained on this data
        self.validation_key: int | None  # changes when the scored samples do
        self._testing: Self | None
        self._forget_data()

    def __str__(self) -> str:
        return repr(self)  # Lightning's own builds every loader, and takes only DataLoaders

    # What a task provides.

    def read(self, root: Path, training: bool) -> None:
        """Set `self.validation` and, if `training`, `self.training`, each to `Samples`. Validation may be `None`.

        `choose` says which samples those are.
        """
        raise NotImplementedError

    def demo_root(self, count: int) -> Path:
        """Return a folder of `count` generated samples, in a layout that `read` takes."""
        raise UserError("This task has no demo data. Set data.root.")

    def adopt(self, facts: dict[str, Any]) -> None:
        """Follow what the model knows, such as its class list. This is called before each loader is made."""

    # What it can use.

    def choose[P: Part](
        self, root: Path, find: Callable[[str], P | None], training: bool, with_training: bool = False, **settings: Any
    ) -> tuple[P | None, P | None]:
        """The samples to train on and those to score, without damaged ones. See `Splitter` for the arguments."""
        usual: dict[str, Any] = {
            "seed": self.seed,
            "fraction": self.val_fraction,
            "folds": self.folds,
            "fold": self.fold,
        }
        usual["validate_on_test"] = self.validate_on_test
        splitter = Splitter(find, root, self._known, self.problems, **usual | settings)
        choice = splitter.for_training(self.split) if training else splitter.for_scoring(self.split, with_training)
        self.scored_name, self.split_record, self.has_test = choice.name, choice.record, choice.has_test
        self.validation_key = None if choice.scored is None else content_key(choice.scored.identities())
        self.records |= choice.lists
        return choice.training, choice.scored

    def pack(self, source: Source | Listing, short_side: int | None = None) -> Pack:
        """Open a pack with this module's settings. Its decoded images are kept if they fit what memory is left."""
        pack = Pack.of(source, short_side, self.exif, self.memory)
        self.memory -= pack.starts[-1] * pack.kept
        return pack

    def ordered(self, samples: Samples, padded: bool = True) -> Loader:
        """A loader over this device's share of `samples`, each once and without randomness."""
        return self._in_order(samples, *self._rank_and_world, padded)

    def unsharded(self, samples: Samples) -> Loader:
        """A loader over all of `samples`, on the host."""
        size = self._val_batch_size
        requests = [Request(indices, self.seed) for indices, _ in validation_batches(len(samples), size, 0, 1)]
        return Loader(samples, lambda: requests, len(requests), workers=0)

    def fetch(self, samples: Samples, indices: Sequence[int] | np.ndarray) -> Batch:
        """One batch of chosen samples on the device, as validation sees them."""
        request = replace(self._request(np.asarray(indices, np.int64)), compiled=False)
        return next(iter(Loader(samples, lambda: [request], 1, workers=0)))

    @property
    def arguments(self) -> dict[str, Any]:
        """The settings as plain values. Objects that have no such form, such as a Dataset, are left out."""
        arguments = {field.name: getattr(self, field.name) for field in fields(self)}
        root = self.root if self.root is None or self.holds_dataset else absolute(self.root)  # type: ignore[arg-type]
        return builtin_items(arguments | {"root": root, "augment": self.augment and list(map(describe, self.augment))})

    @property
    def holds_dataset(self) -> bool:
        return isinstance(self.root, Dataset | Mapping)

    def description(self) -> dict[str, Any]:
        """What a checkpoint records of the data that it was trained on."""
        size = self.training and len(self.training)
        return {"class": class_path(type(self)), "arguments": self.arguments, "size": size}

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

    def honour(self, record: SplitRecord) -> None:
        """Score nothing that `record` has as trained on. Data that was split without it is read again."""
        if record.as_bytes in (self._known.as_bytes, (self.split_record or self._known).as_bytes):
            return
        self._known = record
        if self.split_record is not None:
            stage = "fit" if self._read_for_training else "validate"
            self.teardown(stage)
            self._forget_data()
            self._read(stage)

    def follow(self, facts: dict[str, Any]) -> None:
        if not self.holds_dataset:
            self.adopt(facts)

    def attached_to(self, trainer: Trainer) -> Self:
        """For a trainer that was given this module's loaders, and not the module."""
        if trainer.world_size > 1:
            raise UserError("On several devices, give the trainer the data module itself, and not its loaders.")
        self.trainer = trainer
        return self

    def for_testing(self) -> Self:
        """This data with its test split as the scored one. Where there is none, the validation split stays."""
        if self._testing is None:
            self._testing = self
            names_test = self.split.lower().startswith("test")
            if self.split == "val" or (names_test and self._read_for_training):
                other = copy.copy(self)
                other.split, other._known = self.split if names_test else "test", self.split_record or self._known
                other._forget_data()
                try:
                    other._read("validate")
                    self._testing = other
                except MissingSplit:
                    log.info("The data has no test split, so its validation split is used.")
        self._testing.trainer = self.trainer
        self._testing._read("validate")
        return self._testing

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        model: Any = self.trainer and self.trainer.lightning_module
        if hasattr(model, "known_split"):
            self.model_facts = model.facts
            self.honour(model.known_split())
        if stage in ("test", "predict"):
            self.for_testing()
        else:
            self._read(stage)

    def train_dataloader(self) -> Loader:
        self._follow_model()
        rank, world = self._rank_and_world
        size = self.global_batch(world)
        length = len(self.training) // size
        max_epochs = self.trainer.max_epochs if self.trainer else None

        def requests(template: Request, epoch: int, start: int, stop: int) -> list[Request]:
            batches = training_batches(len(self.training), size, template.seed, epoch, rank, world)
            return [replace(template, indices=batches[i], epoch=epoch, batch=i) for i in range(start, stop)]

        def plan() -> list[Request]:
            if (trainer := self.trainer) is None:
                return requests(self._request(np.arange(0)), 0, 0, length)
            # To overfit, every epoch repeats the first one's batches.
            epoch = 0 if trainer.overfit_batches else trainer.current_epoch  # type: ignore[attr-defined]
            stop = int(min(trainer.num_training_batches, length))
            return requests(self._request(np.arange(0)), epoch, batches_consumed(trainer)[0], stop)

        def next_plan(last: Request) -> list[Request]:
            if max_epochs is None or last.epoch + 1 == max_epochs:
                return []
            return requests(last, last.epoch + 1, 0, last.batch + 1)

        return self._owned(Loader(self.training, plan, length, self._workers, next_plan))

    def val_dataloader(self) -> Loader | list[Loader]:
        self._follow_model()
        return self.ordered(self.validation) if self.validation else []

    def test_dataloader(self) -> Loader | list[Loader]:
        return self.for_testing().val_dataloader()

    def predict_dataloader(self) -> Loader:
        data = self.for_testing()
        data._follow_model()
        return data.ordered(data.validation, padded=False)

    def teardown(self, stage: str) -> None:
        for data in {self, self._testing or self}:
            while data._loaders:
                data._loaders.pop().close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    @property
    def device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    def _forget_data(self) -> None:
        self.training: Any = None
        self.validation: Any = None
        self.problems: dict[str, str] = {}  # damaged files, listed in the run folder
        self.records: dict[str, Any] = {}  # more JSON files for the run folder, by name
        self.memory = 0.0  # bytes that are still free for decoded images
        self._loaders: list[Loader] = []
        self._testing = None
        self._read_for_training = False
        self.scored_name = self.split  # the prefix of the scores
        self.split_record = None
        self.validation_key = None
        self.has_test = False

    def _read(self, stage: str) -> None:
        training = stage == "fit"
        if self._read_for_training or (self.validation and not training):
            return
        if self.root is None and self.demo is None:
            raise UserError("This recipe has no data of its own. Add data.root=FOLDER.")
        if self.holds_dataset:
            root: Any = "The Dataset"
            self._read_datasets(training)
        else:
            root = self.demo_root(self.demo or 0) if self.root is None else Path(self.root).expanduser().absolute()  # type: ignore[arg-type]
            if not (self.root_may_be_file and root.is_file()):
                existing_folder(root)
            shared_out = _MEMORY_SHARE * resources.memory() / (self.trainer.num_devices if self.trainer else 1)
            self.memory = shared_out if self.cache_gb is None else self.cache_gb * 1e9
            self.read(root, training)
        if training and not self.training:
            raise UserError(f"{root} has no samples left to train on. Add data, or lower data.val_fraction.")
        if not training and not self.validation:
            raise MissingSplit(f"{root} has no samples in the split {self.split}. Check data.root and data.split.")
        self._read_for_training = training

    def _read_datasets(self, training: bool) -> None:
        datasets: dict[str, Any] = self.root if isinstance(self.root, dict) else {"train": self.root}
        if any(isinstance(dataset, IterableDataset) for dataset in datasets.values()):
            raise UserError("An IterableDataset cannot be indexed. Give the trainer a DataLoader of it instead.")
        if self.augment is not None:
            raise UserError("augment applies to files. With your own Dataset, put the transforms into that.")
        parts = {name: DatasetSamples(d, np.arange(len(d)), self.sample_keys) for name, d in datasets.items()}
        if "val" not in parts and "train" in parts:
            whole = parts["train"]
            held = hold_out(len(whole), 0.1 if self.val_fraction is None else self.val_fraction, self.seed)
            if self.folds:
                held = seeding.generator(self.seed, "folds").permutation(len(whole)) % self.folds == self.fold
            parts |= {"train": replace(whole, rows=whole.rows[~held]), "val": replace(whole, rows=whole.rows[held])}
        self.has_test = "test" in parts
        self.training, self.validation = parts.get("train") if training else None, parts.get(self.split)

    def _follow_model(self) -> None:
        model: Any = self.trainer and self.trainer.lightning_module
        if hasattr(model, "known_split"):
            self.honour(model.known_split())  # Lightning loads a checkpoint only after `setup`
            self.follow(model.facts)

    def _in_order(self, samples: Samples, rank: int, world: int, padded: bool) -> Loader:
        batches = validation_batches(len(samples), self._val_batch_size, rank, world)
        batches = [(indices, padding) for indices, padding in batches if padded or not padding]

        def plan() -> list[Request]:
            template = self._request(np.arange(0))
            return [replace(template, indices=indices, padding=padding) for indices, padding in batches]

        return self._owned(Loader(samples, plan, len(batches), self._workers))

    @property
    def _val_batch_size(self) -> int:
        return self.val_batch_size or min(self.batch_size, 256)

    @property
    def _rank_and_world(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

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

    def _owned(self, loader: Loader) -> Loader:
        """Have `loader` closed at teardown."""
        loader.owner = self
        self._loaders.append(loader)
        return loader
