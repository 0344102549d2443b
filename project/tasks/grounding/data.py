"""Finding a user's table or a published set, checking its boxes, and splitting it."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from PIL import Image
from pydantic import NonNegativeFloat, PositiveInt

from project.data import seeding
from project.data.folders import split_names
from project.data.scan import existing_folder, listed
from project.data.scenes import demo_folder, make_scene
from project.data.store.pack import MOST_UNREADABLE, Pack
from project.data.store.packing import Source
from project.engine.arguments import Fraction
from project.engine.datamodule import DataModule
from project.errors import MissingSplit, UserError, format_list
from project.files import PathLike, write_json_lines
from project.tasks.grounding.annotations.boxes import BoxConvention, check_convention, corners, faults
from project.tasks.grounding.annotations.published import DatasetName, Published
from project.tasks.grounding.annotations.tables import BoxFormat, Expression, find_table, read_annotations
from project.tasks.grounding.network.anchors import is_input_size
from project.tasks.grounding.samples import ResizedImages, Split, TrainingSamples, ValidationSamples
from project.tasks.grounding.words import Tokeniser, mirrored

log = logging.getLogger(__name__)

Level = Annotated[int, pydantic.Field(ge=0, le=255)]

_DEMO_SIDE = 64


@dataclass(eq=False, kw_only=True)
class GroundingData(DataModule):
    """A table of images, phrases and boxes, or a published set. `split="all"` scores every row of a table.

    dataset, split_by: a published set, and whose split of it; by default the usual one.
    file: the table; by default `annotations.jsonl`, `.csv` or `.tsv`.
    image_folder: where image names start from; by default `root`, or where a published layout keeps its images.
    image_column, phrase_column, split_column: the table's names for these.
    box_columns: one column or four; by default `x1, y1, x2, y2` or `bbox`.
    box_format: by default what the columns' names say, and COCO's `xywh` for `bbox`.
    flip: the chance of mirroring; by default 0.5 if any phrase says left or right, as those of other languages do not.
    warp, jitter, lighting: the affine warp, the reach of the three colour factors, and the colour noise's deviation.
    fill, train_fill: the RGB padding; in training by default the same.
    whole_pixels: truncate boxes at every stage, as the original does.
    """

    of_root = ("file", "image_folder")
    sample_keys = ("image", "phrase", "box")

    batch_size: PositiveInt = 64
    image_size: PositiveInt = 256
    dataset: DatasetName | None = None
    split_by: str | None = None
    file: PathLike | None = None
    image_folder: PathLike | None = None
    image_column: str = "image"
    phrase_column: str = "phrase"
    split_column: str = "split"
    box_columns: str | tuple[str, str, str, str] | None = None
    box_format: BoxFormat | None = None
    flip: Fraction | None = None
    warp: bool = True
    jitter: Fraction = 0.4
    lighting: NonNegativeFloat = 0.1
    fill: tuple[Level, Level, Level] = (124, 116, 104)
    train_fill: tuple[Level, Level, Level] | None = None
    whole_pixels: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_input_size(self.image_size):
            raise UserError(f"data.image_size={self.image_size} does not fit. It should be a multiple of 32, from 64.")

    def demo_root(self, count: int) -> Path:
        return demo_folder("phrases", count, lambda folder: write_scenes(folder, count))

    def read(self, root: Path, training: bool) -> None:
        train, scored = self._published(root, training) if self.dataset else self._table(root, training)
        train, scored = train and self._usable(train, True), scored and self._usable(scored, False)
        for name, split in {"train": train, self.split: scored}.items():
            if split:
                log.info("%s: %s expressions on %s images.", name, f"{len(split):,}", f"{len(set(split.rows)):,}")
        if train and scored and self.split not in ("train", "all"):
            self._report_shared(train, scored)
        self.validation = ValidationSamples(scored, self.fill) if scored else None
        if train:
            flip = 0.5 * any(mirrored(text) != text for text in train.phrases) if self.flip is None else self.flip
            fill = self.train_fill or self.fill
            self.training = TrainingSamples(
                train, fill, flip=flip, warp=self.warp, jitter=self.jitter, lighting=self.lighting, steps=self.augment
            )

    def adopt(self, facts: dict[str, Any]) -> None:
        if self.image_size != facts["image_size"]:
            raise UserError(
                f"This model was trained at data.image_size={facts['image_size']}, and its anchors fit no other. "
                "Leave the key out."
            )
        tokeniser = Tokeniser(facts["text"])
        for samples in filter(None, (self.training, self.validation)):
            for phrase, location in zip(samples.split.phrases, samples.split.locations, strict=True):
                tokeniser.check(phrase, location)
        if self.training:
            self.training.tokeniser = tokeniser

    def global_batch(self, world: int) -> int:
        if (size := super().global_batch(world)) < 2 * world:
            raise UserError(
                f"Batch norm needs two expressions on each device, and a batch has {size} for {world}. "
                "Raise data.batch_size, or add training rows."
            )
        return size

    def _published(self, root: Path, training: bool) -> tuple[Split | None, Split | None]:
        assert self.dataset
        published = Published(root, self.dataset, self.split_by)

        def split(name: str) -> Split:
            expressions, form, source = published.read(name)
            if source is None:
                folder = self._folder(root) if self.image_folder else published.image_folder(expressions[0].image)
                source = _files(folder, expressions, (self.dataset, published.split_by, name))
            return self._open(expressions, form, source)

        return split("train") if training else None, split(self.split)

    def _table(self, root: Path, training: bool) -> tuple[Split | None, Split | None]:
        path = find_table(root, self.file)
        columns = self.image_column, self.phrase_column, self.split_column, self.box_columns
        expressions, named = read_annotations(path, *columns)
        form = self.box_format or named or "xywh"
        # Sorted by image, so that the order of the rows decides nothing about the split.
        expressions.sort(key=lambda expression: expression.image)
        whole = self._open(expressions, form, _files(self._folder(root), expressions, str(path)))
        readable = _sides(whole).all(1)
        if not readable.any():
            first = whole.images.pack.path(0)
            raise UserError(f"No image that {path} names can be read, such as {first}. Check data.image_folder.")
        numbers = np.array([expression.numbers for expression in expressions])
        check_convention(path, numbers[readable], _sides(whole)[readable], form, bool(self.box_format or named))
        train, scored = self._parts(path, np.array([entry.split.lower() for entry in expressions], object), whole.rows)
        if training and not train.any():
            raise UserError(f"{path} has no rows whose {self.split_column} is train. Add some, or drop that column.")
        return whole.select(train) if training else None, whole.select(scored)

    def _parts(self, path: Path, labels: np.ndarray, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are trained on, and which are scored."""
        counts = Counter(labels)
        train = np.isin(labels, ["", *split_names("train")])
        validation = next((name for name in split_names("val") if name in counts), None)
        if validation:
            val = labels == validation
        else:
            distinct = np.unique(images[train])
            val = train & np.isin(images, distinct[seeding.hold_out(len(distinct), self.val_fraction, self.seed)])
        train &= ~val
        name = self.split.lower()
        scored = {"train": train, "val": val, "all": np.ones_like(train)}.get(name, labels == name)
        if name not in ("train", "val") and not scored.any():
            present = format_list(filter(None, counts), 10) or "no split column"
            raise MissingSplit(f"data.split={self.split}, but {path} has {present}. Choose one, or all for every row.")
        if unused := Counter(labels[~(train | val | scored)]):
            log.info(
                "Rows of other splits are left alone: %s", format_list(f"{n:,} {label}" for label, n in unused.items())
            )
        if name == "val" and validation in (None, "test") and val.any():
            scope = "its test rows" if validation else "held-out images (data.split=all takes every row)"
            log.info("%s has no val rows, so the scores are of %s.", path.name, scope)
        return train, scored

    def _folder(self, root: Path) -> Path:
        return existing_folder(root / Path(self.image_folder or "").expanduser(), "data.image_folder")

    def _open(self, expressions: list[Expression], form: BoxConvention, source: Source) -> Split:
        # Only a user's pipeline needs the full-size pixels again, so otherwise the memory goes to the resized ones.
        pack = Pack.of(source, exif=self.exif) if self.augment is None else self.pack(source)
        images = ResizedImages(pack, self.image_size, self.whole_pixels, self.memory)
        self.memory -= images.bytes
        names, phrases, numbers, locations, _ = zip(*expressions, strict=True)
        rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
        boxes = corners(np.array(numbers, np.float64), form, self.whole_pixels)
        owners = np.array([rows[name] for name in names])
        return Split(images, owners, np.array(phrases, object), boxes, np.array(locations, object))

    def _usable(self, split: Split, training: bool) -> Split:
        """Training does without a few faulty boxes. In a scored split one is an error, unless it is published."""
        split = split.select(split.images.pack.usable(split.rows, training, self.problems))
        sides = _sides(split)
        found = faults(split.boxes, sides)
        wrong = {}
        for row in np.flatnonzero(found):
            image = "" if found[row] == "empty" else " of {} x {}".format(*sides[row])
            wrong[split.locations[row]] = f"the box {split.boxes[row].round(1).tolist()} is {found[row]}{image}"
        split.boxes = split.boxes.clip(0, np.tile(sides, 2))
        if not wrong:
            return split
        named = format_list((f"{location} ({fault})" for location, fault in wrong.items()), 3)
        if len(wrong) > MOST_UNREADABLE * len(split) or not (training or self.dataset):
            raise UserError(f"{len(wrong):,} boxes cannot be right, shown as xyxy: {named}. Correct or remove them.")
        fate = "skipped" if training else "scored as it is"
        self.problems.update({location: f"{fate}: {fault}" for location, fault in wrong.items()})
        log.warning("%d boxes cannot be right, and each is %s: %s", len(wrong), fate, named)
        return split.select(found == "") if training else split

    def _report_shared(self, train: Split, scored: Split) -> None:
        if shared := sorted(train.names() & scored.names()):
            self.records["shared_images.json"] = {"images": shared}
            log.warning(
                "%d images are in both train and %s, which flatters the scores: %s. shared_images.json lists them.",
                *(len(shared), self.split, format_list(shared, 3)),
            )


def _files(folder: Path, expressions: list[Expression], variant: object) -> Source:
    return Source.of_files(listed(folder, dict.fromkeys(expression.image for expression in expressions)), variant)


def _sides(split: Split) -> np.ndarray:
    """The width and height of each expression's image, or zeros where it cannot be read."""
    return np.column_stack(split.images.pack.sizes(split.rows)[::-1])


def write_scenes(folder: Path, count: int) -> None:
    """`count` scenes for training and a tenth as many for validation, with a phrase for each shape that has one."""
    (folder / "images").mkdir()
    rows = []
    for split, scenes in (("train", count), ("val", max(count // 10, 13))):
        for number in range(scenes):
            rng, name = seeding.generator("phrases", split, number), f"images/{split}_{number:05}.png"
            kinds = ("square", "triangle", "circle")
            scene = make_scene(rng, _DEMO_SIDE, _DEMO_SIDE, (3, 5), (12, 22), kinds, ["plain"])
            Image.fromarray(scene.image).save(folder / name, compress_level=1)
            for shape in scene.shapes:
                if phrases := scene.phrases(shape):
                    x1, y1, x2, y2 = shape.box.round(2).tolist()
                    box = {"x1": x1, "y1": y1, "x2": x2, "y2": y2}
                    rows.append({"image": name, "phrase": str(rng.choice(phrases)), **box, "split": split})
    write_json_lines(folder / "annotations.jsonl", rows)
