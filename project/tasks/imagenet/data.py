"""A user's labelled images, split and mapped to one list of classes."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from project.data.folders import relabel
from project.data.scenes import pattern_classes
from project.data.transforms.crops import Crops
from project.data.transforms.pipelines import Pipeline
from project.engine.arguments import Fraction
from project.engine.datamodule import DataModule
from project.errors import UserError, format_list
from project.tasks.imagenet.samples import Augmentation, TrainingViews, Views
from project.tasks.imagenet.sources import Labelled, Root

log = logging.getLogger(__name__)

_CROP_SHARE = 0.875
MAX_CLASSES = 100_000


@dataclass(eq=False, kw_only=True)
class ImageNetData(DataModule):
    """Class folders, a table of paths and labels, parquet files or tar shards. `image_size` is the training crop.

    table_file: a CSV or TSV of path and label; by default `labels`, or `train` and `val`, in the root.
    class_file: names for numbered labels, one a line, or the word `imagenet`.
    val_size, val_resize: the validation crop and the short side before it; by default `image_size` and 8/7 of that.
    min_area: the smallest random crop's share of the image.
    shift: in place of random crops, move the whole image by up to this many pixels.
    flip, erasing: their chances.
    policy: TrivialAugmentWide, or RandAugment with `policy_steps` operations at `policy_level` of 30.
    mixup, cutmix: their alphas; 0 is off. With both, each batch gets one.
    start_size, grow_epochs: progressive resizing, from this crop to `image_size` between these epochs.
    pack_size: shrink images to this short side, once, in the pack.
    gpu_share: the share of JPEGs that a GPU decodes.
    """

    of_root = ("table_file",)
    sample_keys = ("image", "label")

    table_file: str | None = None
    class_file: str | None = None
    val_size: PositiveInt | None = None
    val_resize: PositiveInt | None = None
    min_area: Fraction = 0.08
    shift: NonNegativeInt | None = None
    flip: Fraction = 0.5
    policy: Literal["trivial", "rand"] | None = None
    policy_steps: PositiveInt = 2
    policy_level: Annotated[int, Field(ge=0, le=30)] = 9
    erasing: Fraction = 0.0
    mixup: NonNegativeFloat = 0.0
    cutmix: NonNegativeFloat = 0.0
    start_size: PositiveInt | None = None
    grow_epochs: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    pack_size: PositiveInt | None = None
    gpu_share: Fraction = 0.7

    @property
    def validation_sizes(self) -> tuple[int, int]:
        size = self.val_size or self.image_size
        return size, max(size, self.val_resize or round(size / _CROP_SHARE))

    def demo_root(self, count: int) -> Path:
        return pattern_classes(count, self.image_size)

    def read(self, root: Path, training: bool) -> None:
        if (self.start_size or 0) > self.image_size or (self.shift or 0) >= self.image_size:
            raise UserError(f"data.start_size and data.shift must be below data.image_size={self.image_size}.")
        source = Root(root, self.table_file, self.class_file, lambda files: self.pack(files, self.pack_size))
        train, scored = self.choose(root, source.find, training)
        assert scored is not None
        self._parts = train, scored
        names = (train or scored).names
        self.classes = sorted(set(names), key=int if all(name.isdecimal() for name in names) else None)
        if train:
            self._check_classes(train)
            settings: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Augmentation)}
            settings["pipeline"] = None if self.augment is None else Pipeline(self.augment)
            self.training = TrainingViews(*self._samples(train), self.image_size, 0, Augmentation(**settings))
        self.validation = Views(*self._samples(scored), *self.validation_sizes)

    def adopt(self, facts: dict[str, Any]) -> None:
        if facts["classes"] == self.classes:
            return
        self.classes, (train, scored) = facts["classes"], self._parts
        if train:
            _, self.training.rows, self.training.labels = self._samples(train)
        self.validation = Views(*self._samples(scored), *self.validation_sizes)

    def _check_classes(self, train: Labelled) -> None:
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise UserError(
                f"{train.pack.root} has {len(self.classes):,} classes ({format_list(self.classes)}), and training "
                f"takes 2 to {MAX_CLASSES:,}. Check that data.root is the folder that holds the class folders."
            )
        log.info("%s classes: %s", f"{len(self.classes):,}", format_list(self.classes, 10))
        if empty := set(self.classes) - {train.names[label] for label in np.unique(train.labels)}:
            log.warning("These classes have no training images: %s", format_list(sorted(empty)))

    def _samples(self, part: Labelled) -> tuple[Crops, np.ndarray, np.ndarray]:
        labels = relabel(part.labels, part.names, self.classes)
        if (labels < 0).any():
            unknown = sorted({part.names[label] for label in part.labels[labels < 0]})
            raise UserError(
                f"{part.pack.root} has classes that the model does not: {format_list(unknown)}, as in "
                f"{part.pack.name(part.rows[labels.argmin()])}. It knows {format_list(self.classes)}. "
                "Rename or remove them."
            )
        return Crops(part.pack, self.gpu_share), part.rows, labels
