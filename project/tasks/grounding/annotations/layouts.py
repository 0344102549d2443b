"""Finding a user's annotation files, and reading each in its own format."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from project.data.folders import split_names
from project.data.scan import subfolders
from project.errors import UserError, format_list
from project.files import PathLike
from project.tasks.grounding.annotations import detection, label_studio, odvg
from project.tasks.grounding.annotations.records import JSON_ENDINGS, TABLE_ENDINGS, read_records
from project.tasks.grounding.annotations.tables import Columns, Table, table_of

_ENDINGS = (*TABLE_ENDINGS, ".parquet", ".pth")
_SPLITS = {word: split for split in ("train", "val", "test", "testa", "testb") for word in split_names(split)}
_USUAL_STEMS = ("annotations", "_annotations.coco", "metadata", "result")


class Layout(NamedTuple):
    """`notes` say what was taken as what, and what was left out."""

    tables: list[Table]
    notes: list[str]


def read_layout(root: Path, file: PathLike | None, columns: Columns) -> Layout:
    files, tables, notes = find_files(root, file), [], []
    for path, split in files.items():
        try:
            table = read_file(path, columns)
        except UserError as error:
            if split != "test":  # which often has no labels
                raise
            notes.append(f"The test split is left out. {error}")
            continue
        expressions = [entry._replace(split=entry.split or split) for entry in table.expressions]
        tables.append(table._replace(expressions=expressions))
        if split or table.kind != "a table":
            notes.append(f"Reading {os.path.relpath(path, root)} as {table.kind}{f', for {split}' if split else ''}.")
        notes += table.notes
    if not tables:
        raise UserError(notes[0])
    if file is None and (others := [path.name for path in _candidates(root) if path not in files]):
        notes.append(f"Passed over {format_list(others)}. To read one, set data.file=NAME.")
    return Layout(tables, notes)


def read_file(path: Path, columns: Columns) -> Table:
    if path.is_dir():
        return detection.read_yolo(path)
    records = read_records(path, columns.wanted(), columns.optional())
    first = records[0][1]
    if path.suffix.lower() in JSON_ENDINGS and {"images", "annotations"} <= first.keys():
        reader = detection.read_coco
    elif "filename" in first and {"grounding", "detection"} & first.keys():
        reader = odvg.read_odvg
    elif label_studio.is_export(records):
        reader = label_studio.read_label_studio
    else:
        return table_of(path, records, columns)
    try:
        table = reader(path, records)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} does not hold what its format does ({type(error).__name__}: {error}). Export it again."
        ) from error
    if not table.expressions:
        raise UserError(f"{path} has no box that a phrase picks out. {' '.join(table.notes)}".strip())
    return table


def find_files(root: Path, name: PathLike | None) -> dict[Path, str]:
    """Each annotation file, or folder of YOLO labels, with the split that its name or its folder says."""
    if name is not None:
        if not (path := root / Path(name).expanduser()).is_file():
            raise UserError(f"data.file: {path} does not exist. Give the table's path, starting from data.root.")
        return {path: ""}
    present = _candidates(root)
    if named := [path for path in present if path.stem.lower() == "annotations"]:
        return {_only(root, [path for path in named if path.suffix.lower() in (".jsonl", ".csv", ".tsv")] or named): ""}
    if by_split := _split_files(root):
        return by_split
    if present:
        return {_only(root, _usual(present)): ""}
    if inner := _candidates(root / "annotations"):
        return {_only(root, _usual(inner)): ""}
    if (root / "labels").is_dir() and (root / "images").is_dir():
        return {root / "labels": ""}
    raise UserError(
        f"{root} has no annotations.jsonl or annotations.csv. Add one with the columns image, phrase and bbox, or "
        "name a published set, as in data.dataset=refcoco."
    )


def _split_files(root: Path) -> dict[Path, str]:
    found: dict[str, list[Path]] = {}
    for path in (path for folder in ("", "data", "annotations") for path in _candidates(root / folder)):
        if split := _split_of(path.stem):
            found.setdefault(split, []).append(path)
    for folder in (root / name for name in subfolders(root)):
        if (split := _split_of(folder.name)) and split not in found:
            found[split] = _candidates(folder) or list(folder.glob("labels/"))
    for folder in sorted(root.glob("labels/*/")):
        if (split := _split_of(folder.name)) and not found.get(split):
            found[split] = [folder]
    files: dict[Path, str] = {}
    for split, paths in found.items():
        shards = all(path.suffix.lower() == ".parquet" for path in paths)
        files |= dict.fromkeys(paths if shards else [_only(root, _usual(paths))], split)
    return files


def _split_of(name: str) -> str | None:
    """`train` for names such as `train`, `refs_train`, `train2017` and `train-00000-of-00002`."""
    splits = {_SPLITS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def _candidates(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in _ENDINGS and path.is_file())


def _usual(paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.stem.lower() in _USUAL_STEMS or path.stem.startswith("instances")] or paths


def _only(root: Path, paths: list[Path]) -> Path:
    if len(paths) > 1:
        names = format_list(os.path.relpath(path, root) for path in paths)
        raise UserError(f"{root} has {names}. Choose one with data.file=NAME.")
    return paths[0]
