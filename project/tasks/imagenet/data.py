"""A user's labelled images, split and mapped to one list of classes."""

import logging
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from project.data.framing import Framing, Resize
from project.data.scenes import pattern_classes
from project.data.transforms.crops import Crops
from project.data.transforms.pipelines import Pipeline
from project.data.windows import Interpolation, sides
from project.engine.arguments import Fraction
from project.engine.datamodule import DataModule
from project.errors import UserError, format_list
from project.tasks.imagenet.labels import TableForm
from project.tasks.imagenet.samples import Augmentation, TrainingViews, Views
from project.tasks.imagenet.sources import Labelled, Root
from project.tasks.imagenet.tags import find_separator, split_tags

log = logging.getLogger(__name__)

_CROP_SHARE = 0.875
_LONG_ASPECT = 1.6
_SIDES = re.compile(r"(?<![a-z])(left|right|east|west|(counter|anti)?clockwise|links|rechts|gauche|droite)(?![a-z])")
MAX_CLASSES = 100_000


@dataclass(eq=False, kw_only=True)
class ImageNetData(DataModule):
    """Class folders, a table of paths and labels, parquet files or tar shards.

    image_size: the training view: one side, or (height, width).
    resize: how an image gets that shape. By default `crop`, but `squash` where many images are tall or wide.
    table_file: a CSV or TSV of path and label; by default `labels`, or `train` and `val`, in the root.
    path_column, label_column: the table's columns, where they have unusual names.
    multi_label: whether a table's label lists several classes; by default that is told from the labels.
    class_file: names for numbered labels, one a line, or the word `imagenet`.
    balanced: draw each class equally often.
    val_size, val_resize: the validation view and the short side before its crop; by default `image_size` and 8/7 of it.
    min_area, crop_chance: the smallest random crop's share of the image, and the chance of one.
    shift: in place of random crops, move the whole image by up to this many pixels.
    flip, erasing: their chances. By default half the images are flipped, unless a class is named after a side.
    policy: TrivialAugmentWide, or RandAugment with `policy_steps` operations at `policy_level` of 30.
    mixup, cutmix: their alphas; 0 is off. With both, each batch gets one.
    start_size, grow_epochs: progressive resizing, from this crop to `image_size` between these epochs.
    pack_size: shrink images to this short side, once, in the pack.
    gpu_share: the share of JPEGs that a GPU decodes.
    """

    of_root = ("table_file", "path_column", "label_column")
    sample_keys = ("image", "label")

    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 224  # type: ignore[assignment]
    resize: Resize | None = None
    interpolation: Interpolation = "bilinear"
    table_file: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    multi_label: bool | None = None
    class_file: str | None = None
    balanced: bool = False
    val_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    val_resize: PositiveInt | None = None
    min_area: Fraction = 0.08
    crop_chance: Fraction = 1.0
    shift: NonNegativeInt | None = None
    flip: Fraction | None = None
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

    def demo_root(self, count: int) -> Path:
        return pattern_classes(count, max(sides(self.image_size)))

    def read(self, root: Path, training: bool) -> None:
        height, width = sides(self.image_size)
        if (self.start_size or 0) > height or (self.shift or 0) >= min(height, width):
            raise UserError(f"data.start_size and data.shift must be below data.image_size={self.image_size}.")
        if self.start_size and height != width:
            raise UserError("data.start_size needs a square data.image_size.")
        form = TableForm(self.path_column, self.label_column, self.multi_label)
        source = Root(root, self.table_file, form, self.class_file, lambda files: self.pack(files, self.pack_size))
        train, scored = self.choose(root, source.find, training)
        assert scored is not None
        self._parts, leading = (train, scored), train or scored
        self.has_tags = bool(leading.separator or self.multi_label)
        names = set().union(*(split_tags(n, leading.separator) if leading.separator else {n} for n in leading.names))
        self.classes = sorted(names, key=int if all(name.isdecimal() for name in names) else None)
        size = self.val_size or self.image_size
        short_side = max(min(sides(size)), self.val_resize or round(min(sides(size)) / _CROP_SHARE))
        self.framing = Framing(size, short_side, self.resize or self._choose_resize(leading), self.interpolation)
        if train:
            self._check_classes(train)
        self._make_samples()

    def adopt(self, facts: dict[str, Any]) -> None:
        framing = replace(self.framing, resize=self.resize or Framing.of(facts).resize)
        known = facts["classes"], facts.get("multi_label", False), framing
        if known != (self.classes, self.has_tags, self.framing):
            self.classes, self.has_tags, self.framing = known
            self._make_samples()

    def plain_training(self) -> Views:
        """The training images, as validation would see them."""
        return Views(self.training.crops, self.training.rows, self.training.labels, self.framing)

    def _make_samples(self) -> None:
        train, scored = self._parts
        if train:
            settings: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(Augmentation)}
            settings["pipeline"] = None if self.augment is None else Pipeline(self.augment)
            if self.flip is None:
                settings["flip"] = 0.0 if self._sided_classes() else 0.5
            framing = replace(self.framing, size=self.image_size, short_side=None)
            self.training = TrainingViews(*self._samples(train), framing, Augmentation(**settings))
        self.validation = Views(*self._samples(scored), self.framing)

    def _choose_resize(self, part: Labelled) -> Resize:
        (heights, widths), (height, width) = part.pack.sizes(part.rows), sides(self.image_size)
        aspects = np.maximum(heights, 1) * width / (np.maximum(widths, 1) * height)
        long = np.count_nonzero(np.maximum(aspects, 1 / aspects) > _LONG_ASPECT)
        if self.val_resize or 4 * long <= len(aspects):
            return "crop"
        log.info("A crop would lose much of these tall or wide images, so they are squashed. See data.resize.")
        return "squash"

    def _sided_classes(self) -> list[str]:
        """Those that a mirror may turn into another: named after a side, or after a single letter."""
        spaced = {name: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in self.classes}
        named = [name for name, words in spaced.items() if _SIDES.search(words) or re.fullmatch("[a-z]", words)]
        return named if len(named) > 1 else []

    def _check_classes(self, train: Labelled) -> None:
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise UserError(
                f"{train.pack.root} has {len(self.classes):,} classes ({format_list(self.classes)}), and training "
                f"takes 2 to {MAX_CLASSES:,}. Check that data.root is the folder that holds the class folders."
            )
        log.info("%s classes: %s", f"{len(self.classes):,}", format_list(self.classes, 10))
        if self.has_tags and self.multi_label is None:
            log.info("An image may have several of them. If each label is one class, set data.multi_label=false.")
        if self.flip is None and (sided := self._sided_classes()):
            log.info("Images are not flipped, because of the classes %s. See data.flip.", format_list(sided))
        present = [train.names[label] for label in np.unique(train.labels)]
        if empty := set(self.classes).difference(
            *(split_tags(n, s) if (s := train.separator) else {n} for n in present)
        ):
            log.warning("These classes have no training images: %s", format_list(sorted(empty)))

    def _samples(self, part: Labelled) -> tuple[Crops, np.ndarray, np.ndarray]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        present = np.unique(part.labels).tolist()
        separator = find_separator(set(part.names) - set(numbers), True) if self.has_tags else None
        tags = {
            n: split_tags(part.names[n], separator) if separator and part.names[n] not in numbers else {part.names[n]}
            for n in present
        }
        if strange := [label for label in present if not tags[label] <= numbers.keys()]:
            unknown = sorted(set().union(*(tags[label] for label in strange)) - numbers.keys())
            raise UserError(
                f"{part.pack.root} has classes that the model does not: {format_list(unknown)}, as in "
                f"{part.pack.name(part.rows[np.isin(part.labels, strange).argmax()])}. "
                f"It knows {format_list(self.classes)}. Rename or remove them."
            )
        if self.has_tags:
            table: np.ndarray = np.zeros((len(part.names), len(numbers)), bool)
            for label in present:
                table[label, [numbers[tag] for tag in tags[label]]] = True
        else:
            table = np.array([numbers.get(name, -1) for name in part.names], np.int64)
        return Crops(part.pack, self.gpu_share, self.interpolation), part.rows, table[part.labels]
