"""Finding a split's images and labels, in whichever form the root has them."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from project.data.folders import folder_classes, split_folder, split_names
from project.data.formats.shards import SHARD_ENDINGS, shard_source, stored_names, words_of
from project.data.formats.tables import column_key, read_text
from project.data.scan import (
    IMAGE_ENDINGS,
    DiskSpelling,
    Listing,
    ending,
    listed,
    scan,
    scan_images,
    subfolder,
    subfolders,
)
from project.data.splits import Identities, by_position, label_codes
from project.data.store.pack import Pack
from project.data.store.packing import Source
from project.errors import UserError
from project.tasks.imagenet.labels import TINY_IMAGENET_TABLE, TableForm, official_labels, table_labels
from project.tasks.imagenet.tags import find_separator
from project.tasks.imagenet.wordnet import imagenet_ids

_SPLIT_WORDS = {*split_names("train"), *split_names("val"), "test"}
_TABLES_BESIDE_IMAGES = ("metadata.csv", "_classes.csv", "labels.csv", TINY_IMAGENET_TABLE)


class Labelled(NamedTuple):
    """`labels` are indices of `names`, one for each of the pack's `rows`. A name may have no images.

    With a `separator`, each name lists any number of classes.
    """

    pack: Pack
    rows: np.ndarray
    names: list[str]
    labels: np.ndarray
    separator: str | None = None

    def only(self, kept: np.ndarray) -> "Labelled":
        return self._replace(rows=self.rows[kept], labels=self.labels[kept])

    def identities(self) -> Identities:
        images, codes = self.pack.fingerprints(self.rows), label_codes(self.names)[self.labels]
        return Identities(
            images, lambda index: self.pack.name(self.rows[index]), codes, None if self.separator else self.labels
        )

    def usable(self, training: bool, problems: dict[str, str]) -> "Labelled":
        kept = self.only(self.pack.usable(self.rows, training, problems))
        if not self.separator and len(
            lost := np.setdiff1d(np.bincount(self.labels).nonzero(), np.bincount(kept.labels).nonzero())
        ):
            path = self.pack.path(self.rows[self.labels == lost[0]][0])
            raise UserError(
                f"No image of the class {self.names[lost[0]]} can be read, such as {path} ({problems[path]}). "
                "Repair them, or remove the class."
            )
        return kept

    def positional_hold_out(self, settings: dict[str, Any]) -> np.ndarray | None:
        if (keys := settings["facts"].get("held_out")) is None:  # SimCLR's
            return by_position(settings, len(self.rows), self.labels if settings["facts"].get("classes") else None)
        held = np.isin(self.pack.keys()[self.rows], keys)
        return held if keys and 2 * held.sum() >= len(keys) else None


class Root:
    """A data root."""

    def __init__(
        self,
        path: Path,
        table: str | None,
        form: TableForm,
        class_file: str | None,
        open_pack: Callable[[Source | Listing], Pack],
    ) -> None:
        self.path, self.form, self.class_file, self.open_pack = path, form, class_file, open_pack
        kaggle = path / "ILSVRC/Data/CLS-LOC"
        self.images = kaggle if kaggle.is_dir() else path
        self.splits, self.shards = self._tables(table), self._shards()

    def find(self, split: str) -> Labelled | None:
        """A split by name. Where the root has no splits, everything is `train`."""
        found = self._find(split)
        if found is None and split == "train" and ("" in self.splits or not any(map(self._has, ("val", "test")))):
            return self._find(None)
        return found

    def _has(self, split: str) -> bool:
        names = split_names(split)
        in_shards = any(name in words_of(file) for name in names for file in self.shards)
        return in_shards or bool(self.splits.keys() & {*names}) or split_folder(self.images, split) is not None

    def _find(self, split: str | None) -> Labelled | None:
        names = split_names(split) if split else ("",)
        if in_table := [name for name in map(column_key, names) if name in self.splits]:
            folder = split_folder(self.path, split or "train")
            return self._from_table(self.splits[in_table[0]], in_table[0], [self.path, *filter(None, [folder])])
        if self.splits:  # training images may lie in class folders, beside a table for the others
            folder = split_folder(self.images, "train") if split == "train" and "" not in self.splits else None
            return self._from_folder(folder) if folder else None
        if self.shards:
            for name in names:
                if files := [file for file in self.shards if not name or name.lower() in words_of(file)]:
                    return self._from_shards(files)
            return None
        folder = split_folder(self.images, split) if split else self.images
        return self._from_folder(folder) if folder else None

    def _tables(self, table: str | None) -> Mapping[str, dict[str, str] | Path]:
        """Each split's labels by path, or the file that has them."""
        if table:
            return table_labels(self.path / Path(table).expanduser(), self.form)
        files = {
            file.stem.lower(): file for file in sorted(self.path.iterdir()) if ending(file.name) in (".csv", ".tsv")
        }
        if "labels" in files:
            return table_labels(files["labels"], self.form)
        # These are read only when asked for, since a test.csv often has no labels.
        names = (name for split in ("train", "val", "test") for name in split_names(split))
        return {name: files[name] for name in names if name in files}

    def _shards(self) -> list[str]:
        """Shards in the root or one folder down. Archives beside the folders that they were unpacked into are not."""
        splits = [self.path / name for name in subfolders(self.path) if name.lower() in _SPLIT_WORDS]
        if any(map(subfolders, splits)):
            return []
        files = (file for folder in [self.path, self.path / "data", *splits] for file in folder.glob("[!.]*.*"))
        return sorted(file.relative_to(self.path).as_posix() for file in files if ending(file.name) in SHARD_ENDINGS)

    def _from_table(self, table: dict[str, str] | Path, split: str, folders: list[Path]) -> Labelled:
        """The paths start from one of `folders`, or from an `images/` in it."""
        if isinstance(table, Path):
            table = {path: label for part in table_labels(table, self.form).values() for path, label in part.items()}
        paths, labels = zip(*sorted(table.items()), strict=True)
        bases = [*folders, *filter(None, (subfolder(folder, "images") for folder in folders))]
        base = max(bases, key=lambda folder: _count_present(folder, paths[:20]))
        pack = self.open_pack(Source.of_files(listed(base, _with_endings(base, paths)), ("table", split)))
        found = self._labelled(pack, *np.unique(labels, return_inverse=True))
        return found._replace(separator=find_separator(found.names, self.form.multi_label))

    def _from_shards(self, files: list[str]) -> Labelled:
        stored = stored_names(self.path / files[0])
        if (stored and len(stored) == 1000 and stored[0].startswith("tench")) or "imagenet1k" in files[0].lower():
            stored = imagenet_ids()
        pack = self.open_pack(shard_source(listed(self.path, files)))
        return self._labelled(pack, *pack.groups(), stored)

    def _from_folder(self, folder: Path) -> Labelled:
        tables = (folder / name for name in _TABLES_BESIDE_IMAGES if (folder / name).is_file())
        if len(subfolders(folder)) < 2 and (table := next(tables, None)):
            return self._from_table(table, folder.name, [folder])
        listing = scan_images(folder)
        pack = self.open_pack(listing)
        names, labels = folder_classes(pack)
        if names == [""] and (official := official_labels(folder, listing)):
            return self._labelled(pack, *np.unique(official, return_inverse=True))
        if "" in names or names == ["images"]:
            raise UserError(
                f"{pack.path(int(labels.argmin()))} lies in no class folder. Put each image in a folder named after "
                "its class, or list them in a labels.csv with the columns path and label. If this is one class's "
                "folder, give the folder above it."
            )
        # An empty folder is a class all the same, so that it shifts no label.
        return self._labelled(pack, [*names, *sorted(set(subfolders(folder)) - set(names))], labels)

    def _labelled(
        self, pack: Pack, found: list[str] | np.ndarray, labels: np.ndarray, stored: list[str] | None = None
    ) -> Labelled:
        names = [normalize("NFC", str(name)) for name in found]  # macOS spells accents in folder names apart
        if self.class_file == "imagenet":
            stored = imagenet_ids()
        elif self.class_file:
            stored = [line.strip() for line in read_text(self.path / self.class_file).splitlines() if line.strip()]
        if stored and all(name.isdecimal() for name in names):
            if beyond := [name for name in names if int(name) >= len(stored)]:
                raise UserError(f"{pack.root} has the label {beyond[0]}, but only {len(stored)} class names, from 0.")
            names = [stored[int(name)] for name in names]
        return Labelled(pack, np.arange(len(pack)), names, labels)


def _count_present(folder: Path, paths: Sequence[str]) -> int:
    endings = ("", *IMAGE_ENDINGS, *map(str.upper, IMAGE_ENDINGS))
    spelt = map(DiskSpelling(folder), paths)
    return sum(any(os.path.isfile(os.path.join(folder, path + suffix)) for suffix in endings) for path in spelt)


def _with_endings(folder: Path, paths: Sequence[str]) -> Sequence[str]:
    """Kaggle's tables name an image by its id, without the ending."""
    if all(ending(path) in IMAGE_ENDINGS for path in paths):
        return paths
    files: dict[str, list[str]] = {}
    for name in scan(folder, quiet=True):
        files.setdefault(normalize("NFC", os.path.splitext(name)[0]), []).append(name)
    if several := next((files[path] for path in paths if len(files.get(path, ())) > 1), None):
        raise UserError(f"{folder} has both {several[0]} and {several[1]}. Give the endings in the table.")
    return [files.get(path, [path])[0] for path in paths]
