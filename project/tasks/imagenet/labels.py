"""Labels kept beside the images: a user's table, Kaggle's solution file and the ImageNet devkit."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from project.data.folders import split_names
from project.data.formats.tables import column_key, read_table, read_text
from project.errors import UserError, format_list

log = logging.getLogger(__name__)

_COLUMNS = {
    "path": ("path", "file", "filename", "filepath", "image", "image_path", "image_name", "img"),
    "label": ("label", "class", "wnid", "class_name", "category", "target"),
    "split": ("split", "subset"),
}
_WHOLE_NUMBER = re.compile(r"(\d+)(?:[.,]00?)?")
_DEVKIT = "ILSVRC2012_validation_ground_truth.txt"


def table_labels(file: Path) -> dict[str, dict[str, str]]:
    """{split: {path: label}}, by the split column or the folders `train/` and `val/`. Otherwise the split is ''."""
    splits: dict[str, dict[str, str]] = {}
    earlier: dict[str, tuple[int, str, str]] = {}
    spellings: dict[str, str] = {}
    rows = read_table(file, _COLUMNS, optional=["split"])
    # A spreadsheet's 3.0 is class 3, but 1,000 is a thousand, and beside 1.1 a 1.0 is a name.
    numbered = all(_WHOLE_NUMBER.fullmatch(row["label"]) for _, row in rows)
    for line, row in rows:
        if empty := [column for column, cell in row.items() if not cell]:
            raise UserError(f"{file}, line {line}: the {empty[0]} is empty. Fill it in, or remove the row.")
        path, split = (
            normalize("NFC", PurePosixPath(row["path"].replace("\\", "/")).as_posix()),
            column_key(row.get("split", "")),
        )
        label = _WHOLE_NUMBER.sub(r"\1", row["label"]) if numbered else normalize("NFC", row["label"])
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(f"{file}, line {line}: {label} differs from the label {other} only in case. Use one form.")
        if earlier.setdefault(path, (line, label, split))[1:] != (label, split):
            raise UserError(f"{file}, line {line}: {path} has another label or split on line {earlier[path][0]}.")
        splits.setdefault(split, {})[path] = label
    if unusual := splits.keys() - {"", *split_names("train"), *split_names("val"), "test"}:
        log.info("%s also has these splits, which data.split can choose: %s", file, format_list(sorted(unusual)))
    folders = {path: path.partition("/")[0].lower() for path in splits.get("", ())}
    if "train" in (names := set(folders.values())) and names <= {"train", *split_names("val"), "test"}:
        return {name: {path: splits[""][path] for path in folders if folders[path] == name} for name in names}
    return splits


def official_labels(folder: Path, names: Iterable[str]) -> list[str] | None:
    """The WordNet ids of ImageNet's flat validation images, from Kaggle's file or the devkit near `folder`."""
    for parent in list(folder.parents)[:4]:
        if (file := parent / "LOC_val_solution.csv").exists():
            rows = read_table(file, {"id": ["ImageId"], "answer": ["PredictionString"]})
            known = {row["id"]: row["answer"].partition(" ")[0] for _, row in rows}
            return [_label(known, os.path.splitext(name)[0], name, file) for name in names]
    for file in (file for pattern in ("", "data/", "*/data/") for file in folder.parent.glob(pattern + _DEVKIT)):
        known = _devkit_labels(file)
        return [_label(known, os.path.splitext(name)[0].rpartition("_")[2].lstrip("0"), name, file) for name in names]
    return None


def _label(known: dict[str, str], key: str, name: str, file: Path) -> str:
    if not known.get(key):
        raise UserError(f"{file} has no label for {name}. Remove that image, or complete the file.")
    return known[key]


def _devkit_labels(file: Path) -> dict[str, str]:
    """By image number. The devkit's own ids are not class indices, and meta.mat maps them."""
    from scipy.io import loadmat

    try:
        synsets = loadmat(file.with_name("meta.mat"), simplify_cells=True)["synsets"]
    except Exception as error:
        raise UserError(f"Cannot read the devkit's {file.with_name('meta.mat')}: {error}") from error
    ids = {str(int(synset["ILSVRC2012_ID"])): synset["WNID"] for synset in synsets if not synset["num_children"]}
    return {str(number): ids.get(devkit_id, "") for number, devkit_id in enumerate(read_text(file).split(), 1)}
