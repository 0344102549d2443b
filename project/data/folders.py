"""The `train/` `val/` and `test/` convention, and classes named by folders."""

import re
from pathlib import Path

import numpy as np

from project.data.scan import subfolder, subfolders
from project.data.store.pack import Pack
from project.errors import UserError, format_list

_NAMES = {"train": ("train", "training"), "val": ("val", "valid", "validation"), "test": ("test", "testing")}
_FILLERS = frozenset(
    {"set", "data", "dataset", "split", "images", "image", "imgs", "img", "photos", "files", "jpg", "png"}
)


def split_names(split: str) -> tuple[str, ...]:
    """What a split may be called on disk, best first."""
    return _NAMES.get(split, (split,))


def split_folder(root: Path, split: str) -> Path | None:
    """The folder of a split, also under a name such as `training_set`, `seg_train` or `train2017`."""
    folder = subfolder(root, *split_names(split))
    if folder is None and split in _NAMES:
        named = {name: parts for name in subfolders(root) if (parts := _split_and_rest(name))}
        # Other words are taken only where another split has them too: `test_tube` and `train_station` are classes.
        found = [
            name
            for name, (kind, rest) in named.items()
            if kind == split and (not rest or any(other != kind and rest == same for other, same in named.values()))
        ]
        if len(found) > 1:
            raise UserError(f"{root} has several folders for the split {split}: {format_list(found)}. Keep one there.")
        folder = root / found[0] if found else None
    # Archives are often unpacked into a folder of their own name.
    return folder / folder.name if folder and subfolders(folder) == [folder.name] else folder


def _split_and_rest(name: str) -> tuple[str, tuple[str, ...]] | None:
    """The split that a folder's name mentions, and its other words, without fillers."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+|\d+", re.sub(r"\b(train|val|test)(set|data)\b", r"\1 \2", spaced))
    for split, names in _NAMES.items():
        if any(word in names for word in words):
            return split, tuple(word for word in words if word not in names and word not in _FILLERS)
    return None


def folder_classes(pack: Pack) -> tuple[list[str], np.ndarray]:
    """The sorted top-level folders of a pack of files, and each row's index among them. Loose files have class ''."""
    groups, codes = pack.groups()
    classes, indices = np.unique([group.partition("/")[0] for group in groups], return_inverse=True)
    return classes.tolist(), indices[codes]


def relabel(labels: np.ndarray, names: list[str], classes: list[str]) -> np.ndarray:
    """Turn indices of `names` into indices of `classes`, or -1 for a name that is not among them."""
    indices = {name: index for index, name in enumerate(classes)}
    return np.array([indices.get(name, -1) for name in names], np.int64)[labels]
