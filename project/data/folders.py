"""The `train/` `val/` and `test/` convention, and classes named by folders."""

from pathlib import Path

import numpy as np

from project.data.scan import subfolder
from project.data.store.pack import Pack

_VALIDATION_NAMES = ("val", "valid", "validation")


def split_names(split: str) -> tuple[str, ...]:
    """What a split may be called on disk, best first."""
    return _VALIDATION_NAMES if split == "val" else ("train", "training") if split == "train" else (split,)


def split_folder(root: Path, split: str) -> Path | None:
    return subfolder(root, *split_names(split))


def folder_classes(pack: Pack) -> tuple[list[str], np.ndarray]:
    """The sorted top-level folders of a pack of files, and each row's index among them. Loose files have class ''."""
    groups, codes = pack.groups()
    classes, indices = np.unique([group.partition("/")[0] for group in groups], return_inverse=True)
    return classes.tolist(), indices[codes]


def relabel(labels: np.ndarray, names: list[str], classes: list[str]) -> np.ndarray:
    """Turn indices of `names` into indices of `classes`, or -1 for a name that is not among them."""
    indices = {name: index for index, name in enumerate(classes)}
    return np.array([indices.get(name, -1) for name in names], np.int64)[labels]
