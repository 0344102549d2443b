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
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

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
from project.tasks.grounding.annotations.boxes import BoxConvention, corners, pixel_boxes
from project.tasks.grounding.annotations.images import embedded_source, with_paths_from
from project.tasks.grounding.annotations.layouts import read_layout
from project.tasks.grounding.annotations.published import DatasetName, Published
from project.tasks.grounding.annotations.tables import BoxFormat, BoxUnits, Columns, Expression
from project.tasks.grounding.features import TrainingImages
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
    file: the annotation file; by default `annotations.*`, or one for each split.
    image_folder: where image names start from; by default `root`, or where a published layout keeps its images.
    image_column, phrase_column, split_column: the table's names for these.
    box_columns: one column or four; by default `x1, y1, x2, y2` or `bbox`.
    box_format: by default what the columns' names say, and COCO's `xywh` for `bbox`.
    box_units: by default pixels, once the numbers have shown that they are not shares or percent.
    flip: the chance of mirroring; by default 0.5 if any phrase says left or right, as those of other languages do not.
    warp, jitter, lighting: the affine warp, the reach of the three colour factors, and the colour noise's deviation.
    fill, train_fill: the RGB padding; in training by default the same.
    whole_pixels: truncate boxes at every stage, as the original does.
    stretch: resize images to the square input, and do not pad them.
    cache_features: for the frozen model, compute features once. A training sample is then an image with its phrases.
        Features are not cached with augmentation other than `flip`.
    min_epoch: with cached features, a smaller set is repeated to about this many images an epoch.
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
    box_units: BoxUnits | None = None
    flip: Fraction | None = None
    warp: bool = True
    jitter: Fraction = 0.4
    lighting: NonNegativeFloat = 0.1
    fill: tuple[Level, Level, Level] = (124, 116, 104)
    train_fill: tuple[Level, Level, Level] | None = None
    whole_pixels: bool = False
    stretch: bool = False
    cache_features: bool = False
    min_epoch: NonNegativeInt = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not is_input_size(self.image_size):
            raise UserError(f"data.image_size={self.image_size} does not fit. It should be a multiple of 32, from 64.")
        if self.stretch and self.whole_pixels:
            raise UserError("data.whole_pixels is the original's padding. Set data.stretch=false with it.")

    @property
    def caches(self) -> bool:
        return self.cache_features and self.augment is None and not (self.warp or self.jitter or self.lighting)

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
            if self.caches:
                self.training = TrainingImages(train, fill, flip, self.min_epoch)
            else:
                self.training = TrainingSamples(train, fill, flip, self.warp, self.jitter, self.lighting, self.augment)

    def adopt(self, facts: dict[str, Any]) -> None:
        if self.image_size != facts["image_size"]:
            raise UserError(
                f"This model was trained at data.image_size={facts['image_size']}, and fits no other. Leave that out."
            )
        if self.stretch != facts.get("stretch", False):
            raise UserError(f"This model was not trained with data.stretch={self.stretch}. Set it as it was.")
        tokeniser = Tokeniser(facts["text"])
        for samples in filter(None, (self.training, self.validation)):
            for phrase, location in zip(samples.split.phrases, samples.split.locations, strict=True):
                tokeniser.check(phrase, location)
        if self.training:
            self.training.tokeniser = tokeniser

    def global_batch(self, world: int) -> int:
        if (size := super().global_batch(world)) < 2 * world and not self.cache_features:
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
        columns = Columns(self.image_column, self.phrase_column, self.split_column, self.box_columns)
        tables, notes = read_layout(root, self.file, columns)
        for note in notes:
            log.info("%s", note)
        path = tables[0].path if len(tables) == 1 else root
        if any(table.embedded for table in tables):
            tables, source = embedded_source(root, tables)
            expressions = [expression for table in tables for expression in table.expressions]
            order = list(range(len(expressions)))
        else:
            tables = [with_paths_from(self._folder(root), table) for table in tables]
            expressions = [expression for table in tables for expression in table.expressions]
            order = sorted(range(len(expressions)), key=lambda index: expressions[index].image)
            expressions = [expressions[index] for index in order]
            source = _files(self._folder(root), expressions, str(path))
        whole = self._open(expressions, "xyxy", source)
        if not whole.sides().any():
            first = whole.images.pack.path(0)
            raise UserError(f"No image that {path} names can be read, such as {first}. Check data.image_folder.")
        sides = np.split(whole.sides()[np.argsort(order)], np.cumsum([len(table.expressions) for table in tables])[:-1])
        given = self.box_format, self.box_units, self.whole_pixels
        boxes = [pixel_boxes(table, part, *given) for table, part in zip(tables, sides, strict=True)]
        whole.boxes = np.concatenate(boxes)[order]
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
        images = ResizedImages(pack, self.image_size, self.whole_pixels, self.memory, self.stretch)
        self.memory -= images.bytes
        names, phrases, numbers, locations, _, by_rule, _ = zip(*expressions, strict=True)
        rows = {name: row for row, name in enumerate(dict.fromkeys(names))}
        boxes = corners(np.array(numbers, np.float64), form, self.whole_pixels)
        owners = np.array([rows[name] for name in names])
        texts = np.array(phrases, object), np.array(locations, object)
        return Split(images, owners, texts[0], boxes, texts[1], np.array(by_rule), bool(self.dataset))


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
