"""RefCOCO, RefCOCO+, RefCOCOg, ReferIt and Flickr30k Entities, in the layouts in which they are passed around."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import pyarrow.parquet as pq

from project.data.formats.pickles import read_pickle
from project.data.formats.tables import read_text
from project.data.scan import DiskSpelling, listed, subfolders
from project.data.store.packing import Item, Source
from project.errors import MissingSplit, UserError
from project.tasks.grounding.annotations.boxes import BoxConvention
from project.tasks.grounding.annotations.records import parquet_rows
from project.tasks.grounding.annotations.tables import Expression

DatasetName = Literal["refcoco", "refcoco+", "refcocog", "referit", "flickr"]

# Each set's ways of splitting, the usual one first, with the name of each in the FAOA index.
_SPLITS_BY: dict[str, dict[str, str | None]] = {
    "refcoco": {"unc": "unc", "google": None},
    "refcoco+": {"unc": "unc+"},
    "refcocog": {"umd": "gref_umd", "google": "gref"},
    "referit": {"berkeley": "referit", "unc": None},
    "flickr": {"standard": "flickr"},
}
_FOLDER_NAMES = {"refclef": "referit", "refcocoplus": "refcoco+"} | {name: name for name in _SPLITS_BY}
_IMAGE_FOLDERS = (
    *("images/mscoco/images/train2014", "other/images/mscoco/images/train2014"),
    *("train2014", "coco/train2014", "images/train2014"),
    *("images/saiapr_tc-12", "referit/images", "Flickr30k/flickr30k_images", "images", "."),
)
_INDEX_CONVENTIONS: dict[str, BoxConvention] = {"referit": "inclusive", "flickr": "xyxy"}
_BROKEN_REFERIT_IMAGES = ("17975", "19575", "19579")


class Annotations(NamedTuple):
    expressions: list[Expression]
    form: BoxConvention
    embedded: Source | None = None  # the images, in order of first use, where the annotation files hold them


class Published:
    """One set, in `root` or up to two folders below it."""

    def __init__(self, root: Path, dataset: DatasetName, split_by: str | None) -> None:
        ways = list(_SPLITS_BY[dataset])
        if split_by not in (None, *ways):
            raise UserError(f"data.split_by={split_by} does not fit {dataset}, which is split by {' or '.join(ways)}.")
        self.root, self.dataset, self.split_by = root, dataset, split_by or ways[0]
        self.usual = self.split_by == ways[0]  # the later layouts hold no other
        self._sought: list[str] = []
        self._json = functools.cache(lambda path: json.loads(read_text(path)))
        below = _subfolders(root)
        folders = [root, *below, *(folder for parent in below for folder in _subfolders(parent))]
        # RefCOCO and RefCOCO+ have files of the same names, which only their folders tell apart.
        self._folders = [folder for folder in folders if self._named_set(folder) in (None, dataset)]

    def read(self, split: str) -> Annotations:
        split, self._sought = re.sub("(?<=^test)[abc]+$", lambda letters: letters[0].upper(), split.lower()), []
        for layout in (self._refer, self._index, self._referit, self._mdetr, self._parquet):
            try:
                found = layout(split)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise UserError(
                    f"{self._sought[-1]} in {self.root} does not hold what that layout of {self.dataset} does "
                    f"({type(error).__name__}: {error}). Copy it again."
                ) from error
            if found and found.expressions:
                return found
        raise MissingSplit(
            f"{self.root} has no split {split} of {self.dataset} by {self.split_by}, in any of "
            f"{', '.join(self._sought)}. Check data.root, data.dataset, data.split_by and data.split."
        )

    def image_folder(self, name: str) -> Path:
        """The folder that has the image `name`. The images may also lie beside `root`."""
        for folder in (base / folder for base in (self.root, self.root.parent) for folder in _IMAGE_FOLDERS):
            if (folder / DiskSpelling(folder)(name)).is_file():
                return folder
        raise UserError(f"Found no images of {self.dataset}, such as {name}, in {self.root}. Set data.image_folder.")

    def _named_set(self, folder: Path) -> str | None:
        names = [part.lower() for part in (self.root.name, *folder.relative_to(self.root).parts)]
        named = [_FOLDER_NAMES[name] for name in names if name in _FOLDER_NAMES]
        # A root that is called refcoco often holds the other sets too, in files that say which they are.
        return named[-1] if named and (len(named) > 1 or names[0] not in _FOLDER_NAMES) else None

    def _find(self, pattern: str, names_its_set: bool = True) -> list[Path]:
        """The matching files of the first folder that has any."""
        self._sought.append(pattern)
        elsewhere = _FOLDER_NAMES.get(self.root.name.lower(), self.dataset) != self.dataset
        for folder in self._folders:
            if (names_its_set or not elsewhere or self._named_set(folder)) and (paths := sorted(folder.glob(pattern))):
                return paths
        return []

    def _refer(self, split: str) -> Annotations | None:
        if not (paths := self._find(f"refs({self.split_by}).p", names_its_set=False)):
            return None
        refs, instances = read_pickle(paths[0]), self._json(paths[0].with_name("instances.json"))
        files = {image["id"]: image["file_name"] for image in instances["images"]}
        boxes = {annotation["id"]: annotation["bbox"] for annotation in instances["annotations"]}

        def chosen(label: str) -> bool:
            # `test` takes in testA and testB, and testA takes in testAB.
            return label == split or (label[:4] == split[:4] == "test" and split[4:] in label[4:])

        expressions = [
            Expression(
                files[ref["image_id"]], sentence["sent"], boxes[ref["ann_id"]], f"{paths[0]}, ref {ref['ref_id']}"
            )
            for ref in refs
            if chosen(ref["split"])
            for sentence in ref["sentences"]
        ]
        return Annotations(expressions, "xywh")

    def _index(self, split: str) -> Annotations | None:
        name = _SPLITS_BY[self.dataset][self.split_by]
        if not name or not (paths := self._find(f"{name}_{split}.pth")):
            return None
        expressions = []
        for number, entry in enumerate(read_pickle(paths[0]), 1):
            box, phrase = entry[1:3] if name == "flickr" else entry[2:4]
            expressions.append(Expression(entry[0], phrase, box, f"{paths[0]}, entry {number}"))
        return Annotations(expressions, _INDEX_CONVENTIONS.get(name, "xywh"))

    def _referit(self, split: str) -> Annotations | None:
        if self.dataset != "referit" or not self.usual or not (paths := self._find(f"referit_query_{split}.json")):
            return None
        boxes = self._json(paths[0].with_name("referit_bbox.json"))
        expressions = [
            Expression(f"{image}.jpg", phrase, boxes[region], f"{paths[0]}, region {region}")
            for region, phrases in self._json(paths[0]).items()
            if (image := region.rpartition("_")[0]) not in _BROKEN_REFERIT_IMAGES
            for phrase in phrases
        ]
        return Annotations(expressions, "inclusive")

    def _mdetr(self, split: str) -> Annotations | None:
        if not self.usual or not (paths := self._find(f"finetune_{self.dataset}_{split}.json")):
            return None
        content = self._json(paths[0])
        boxes = {annotation["image_id"]: annotation["bbox"] for annotation in content["annotations"]}
        expressions = [
            Expression(entry["file_name"], entry["caption"], boxes[entry["id"]], f"{paths[0]}, id {entry['id']}")
            for entry in content["images"]
        ]
        return Annotations(expressions, "xywh")

    def _parquet(self, split: str) -> Annotations | None:
        def shards(name: str) -> list[Path]:
            return self._find(f"{name}[-.]*parquet", names_its_set=False)

        if not self.usual:
            return None
        paths = shards(split) or (shards("validation") if split == "val" else [])
        if split in ("test", "testA") and not shards("testA") and (second := shards("testB")):
            paths = shards("test") + (second if split == "test" else [])  # there, the files named test are testA
        if not paths:
            return None
        self._sought.append(paths[0].name)
        if "answer" in pq.read_schema(paths[0]).names:
            return self._embedded(paths, split)
        expressions = []
        for location, row in parquet_rows(paths, "image_path", "captions", "bbox"):
            x1, y1, x2, y2 = row["bbox"]
            box = x1, y1, round(x2 - x1, 3), round(y2 - y1, 3)  # as COCO has it, so that it truncates alike
            expressions += [
                Expression(row["image_path"].rpartition("/")[2], text, box, location) for text in row["captions"]
            ]
        return Annotations(expressions, "xywh")

    def _embedded(self, paths: list[Path], split: str) -> Annotations:
        """Each object's row repeats its image, so images are told apart by their bytes."""
        expressions: list[Expression] = []
        names: dict[bytes, str] = {}
        for location, row in parquet_rows(paths, "image", "answer", "bbox"):
            name = names.setdefault(hashlib.sha256(row["image"]["bytes"]).digest(), os.path.basename(location))
            expressions += [Expression(name, text, row["bbox"], location) for text in row["answer"]]
        used = dict.fromkeys(expression.image for expression in expressions)

        def items() -> Iterator[Item]:
            for location, row in parquet_rows(paths, "image"):
                if (name := os.path.basename(location)) in used:
                    yield Item(name, functools.partial(bytes, row["image"]["bytes"]))

        files = listed(paths[0].parent, [path.name for path in paths])
        return Annotations(
            expressions, "xywh", Source(files.root, split, files.fingerprint, files.size, len(used), items)
        )


def _subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in subfolders(folder)] if os.access(folder, os.R_OK) else []
