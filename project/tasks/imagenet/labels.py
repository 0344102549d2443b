"""Labels kept beside the images: a user's table, Kaggle's solution file and the ImageNet devkit."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from unicodedata import normalize

from project.data.folders import split_names
from project.data.formats.tables import OTHER, MissingColumns, column_key, read_table, read_text
from project.errors import UserError, format_list
from project.tasks.imagenet.tags import joined

log = logging.getLogger(__name__)

_PATHS = ("path", "file", "filename", "filepath", "image", "image_path", "image_name", "img", "image_id", "id")
_LABELS = ("label", "class", "wnid", "class_name", "category", "target", "labels", "tags")
_WHOLE_NUMBER = re.compile(r"(\d+)(?:[.,]00?)?")
_DEVKIT = "ILSVRC2012_validation_ground_truth.txt"
TINY_IMAGENET_TABLE = "val_annotations.txt"


class TableForm(NamedTuple):
    """The `data.*` keys of these names."""

    path_column: str | None = None
    label_column: str | None = None
    multi_label: bool | None = None


def table_labels(file: Path, form: TableForm) -> dict[str, dict[str, str]]:
    """{split: {path: label}}, by the split column or the folders `train/` and `val/`. Otherwise the split is ''."""
    splits: dict[str, dict[str, str]] = {}
    earlier: dict[str, tuple[int, str, str]] = {}
    spellings: dict[str, str] = {}
    rows = _rows(file, form)
    # A spreadsheet's 3.0 is class 3, but 1,000 is a thousand, and beside 1.1 a 1.0 is a name.
    numbered = all(_WHOLE_NUMBER.fullmatch(row["label"]) for _, row in rows)
    for line, row in rows:
        if empty := [
            column for column, cell in row.items() if not cell and not (form.multi_label and column == "label")
        ]:
            raise UserError(f"{file}, line {line}: the {empty[0]} is empty. Fill it in, or remove the row.")
        path = normalize("NFC", PurePosixPath(row["path"].replace("\\", "/")).as_posix())
        split = column_key(row.get("split", ""))
        label = _WHOLE_NUMBER.sub(r"\1", row["label"]) if numbered else normalize("NFC", row["label"])
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise UserError(f"{file}, line {line}: {label} differs from the label {other} only in case. Use one form.")
        first_line, first_label, first_split = earlier.setdefault(path, (line, label, split))
        if first_split != split or (first_label != label and not form.multi_label):
            hint = " If an image may have several labels, set data.multi_label=true." * (first_split == split)
            raise UserError(f"{file}, line {line}: {path} has another label or split on line {first_line}.{hint}")
        known = splits.setdefault(split, {})
        known[path] = joined({known.get(path, label), label})
    if unusual := splits.keys() - {"", *split_names("train"), *split_names("val"), "test"}:
        log.info("%s also has these splits, which data.split can choose: %s", file, format_list(sorted(unusual)))
    folders = {path: path.partition("/")[0].lower() for path in splits.get("", ())}
    if "train" in (names := set(folders.values())) and names <= {"train", *split_names("val"), "test"}:
        return {name: {path: splits[""][path] for path in folders if folders[path] == name} for name in names}
    return splits


def _rows(file: Path, form: TableForm) -> list[tuple[int, dict[str, str]]]:
    """Without a label column, the labels are in the one other column, or each class has a column of 0 and 1."""
    if file.name == TINY_IMAGENET_TABLE:
        lines = enumerate(map(str.split, read_text(file).splitlines()), 1)
        return [(line, {"path": cells[0], "label": "".join(cells[1:2])}) for line, cells in lines if cells]
    columns = {"path": [form.path_column] if form.path_column else _PATHS, "split": ("split", "subset")}
    try:
        return read_table(file, columns | {"label": [form.label_column] if form.label_column else _LABELS}, ["split"])
    except MissingColumns as error:
        missing = UserError(f"{error} To name other columns, set data.path_column and data.label_column.")
    try:
        rows = [] if form.label_column else read_table(file, columns, ["split"], others=True)
    except MissingColumns:
        raise missing from None
    others = [column for _, row in rows[:1] for column in row if column.startswith(OTHER)]
    if not others:
        raise missing
    for line, row in rows if len(others) > 1 else ():
        if odd := [column for column in others if not re.fullmatch(r"[01](\.0*)?", row[column])]:
            raise UserError(
                f"{file} has no column named label, nor a 0 or 1 for each class: on line {line}, "
                f"{odd[0].removeprefix(OTHER)} is {row[odd[0]]!r}. Correct that, or set data.label_column."
            )
    for _, row in rows:
        cells = {column.removeprefix(OTHER): row.pop(column) for column in others}
        row["label"] = "".join(cells.values()) if len(cells) == 1 else joined(n for n in cells if float(cells[n]))
    return rows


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
