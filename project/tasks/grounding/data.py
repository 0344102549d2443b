"""Finding a user's table or a published set, checking its boxes, and splitting it."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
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
from project.data.store.pack import Pack
from project.data.store.packing import Source
from project.engine.arguments import Fraction
from project.engine.datamodule import DataModule
from project.errors import MissingSplit, UserError, format_list
from project.files import PathLike, write_json_lines
from project.tasks.grounding.annotations.boxes import BoxConvention, check_convention, corners
from project.tasks.grounding.annotations.published import DatasetName, Published
from project.tasks.grounding.annotations.tables import BoxFormat, Expression, find_table, read_annotations
from project.tasks.grounding.network.anchors import is_input_size
from project.tasks.grounding.samples import TrainingSamples, ValidationSamples
from project.tasks.grounding.split import ResizedImages, Split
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
        find = self._published(root, training) if self.dataset else self._table(root, training)
        train, scored = self.choose(root, find, training)
        for name, split in {"train": train, self.scored_name: scored}.items():
            if split:
                log.info("%s: %s expressions on %s images.", name, f"{len(split):,}", f"{len(set(split.rows)):,}")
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

    def _published(self, root: Path, training: bool) -> Callable[[str], Split | None]:
        assert self.dataset
        published = Published(root, self.dataset, self.split_by)

        def find(name: str) -> Split | None:
            try:
                expressions, form, source = published.read(name)
            except MissingSplit:
                if name == ("train" if training else self.split):
                    raise
                return None
            if source is None:
                folder = self._folder(root) if self.image_folder else published.image_folder(expressions[0].image)
                source = _files(folder, expressions, (self.dataset, published.split_by, name))
            return self._open(expressions, form, source)

        return find

    def _table(self, root: Path, training: bool) -> Callable[[str], Split | None]:
        path = find_table(root, self.file)
        columns = self.image_column, self.phrase_column, self.split_column, self.box_columns
        expressions, named = read_annotations(path, *columns)
        form = self.box_format or named or "xywh"
        expressions.sort(key=lambda expression: expression.image)
        whole = self._open(expressions, form, _files(self._folder(root), expressions, str(path)))
        readable = whole.sides().all(1)
        if not readable.any():
            first = whole.images.pack.path(0)
            raise UserError(f"No image that {path} names can be read, such as {first}. Check data.image_folder.")
        numbers = np.array([expression.numbers for expression in expressions])
        check_convention(path, numbers[readable], whole.sides()[readable], form, bool(self.box_format or named))
        labels = np.array([entry.split.lower() or "train" for entry in expressions], object)
        counts, usual = Counter(labels), {*split_names("train"), *split_names("val"), "test", self.split.lower()}
        if self.split != "all" and (unused := [f"{n:,} {label}" for label, n in counts.items() if label not in usual]):
            log.info("Rows of other splits are left alone: %s", format_list(unused))

        def find(name: str) -> Split | None:
            if name == "all" or (self.split == "all" and not training):
                return whole
            if (chosen := np.isin(labels, split_names(name.lower()))).any():
                return replace(whole.only(chosen), listed_rows=np.unique(whole.rows[chosen]))
            if name == "train" and training:
                raise UserError(f"{path} has no rows whose {self.split_column} is train. Add some, or drop the column.")
            if name not in ("train", "val", "test"):
                present = format_list(counts, 10)
                raise MissingSplit(f"data.split={name}, but {path} has {present}. Choose one, or all for every row.")
            return None

        return find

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
        return Split(images, owners, np.array(phrases, object), boxes, np.array(locations, object), bool(self.dataset))


def _files(folder: Path, expressions: list[Expression], variant: object) -> Source:
    return Source.of_files(listed(folder, dict.fromkeys(expression.image for expression in expressions)), variant)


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
