"""A user's table of images, phrases and boxes, as CSV or JSON Lines."""

import json
import math
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from project.data.formats.tables import column_key, read_table, read_text
from project.errors import UserError, format_list
from project.files import PathLike
from project.tasks.grounding.words import tidy

BoxFormat = Literal["xywh", "xyxy"]

TABLE_ENDINGS = (".jsonl", ".csv", ".tsv")
_BOX_COLUMNS = (
    ("x1", "y1", "x2", "y2"),
    ("xmin", "ymin", "xmax", "ymax"),
    ("bbox",),
    ("x", "y", "w", "h"),
    ("x", "y", "width", "height"),
)
_RENAMING = "Rename its columns, or give their names: data.phrase_column=NAME, or --phrase-column in predict."
_DECIMAL_COMMA = re.compile(r"-?\d+,(\d{1,2}|\d{4,})")  # before three digits, a comma may group thousands


class Expression(NamedTuple):
    image: str
    phrase: str
    numbers: Sequence[float]  # the box's four, as the file has them
    location: str  # the file, and where in it
    split: str = ""


def find_table(root: Path, name: PathLike | None) -> Path:
    if name is not None:
        if not (path := root / Path(name).expanduser()).is_file():
            raise UserError(f"data.file: {path} does not exist. Give the table's path, starting from data.root.")
        return path
    tables = sorted(path for path in root.iterdir() if path.suffix.lower() in TABLE_ENDINGS)
    named = [path for path in tables if path.stem.lower() == "annotations"]
    if len(named) == 1:
        return named[0]
    if tables:
        raise UserError(
            f"{root} has {format_list(path.name for path in named or tables)}. Choose one with data.file=NAME."
        )
    raise UserError(
        f"{root} has no annotations.jsonl or annotations.csv. Add one with the columns image, phrase and bbox, or "
        "name a published set, as in data.dataset=refcoco."
    )


def read_rows(
    path: Path, columns: Mapping[str, str], optional: Collection[str] = ()
) -> list[tuple[str, dict[str, Any]]]:
    """A table's rows as (location, {column: value}). `columns` maps each wanted column to its name in the file."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        table = read_table(path, {column: [name] for column, name in columns.items()}, optional)
        return [(f"{path}, line {line}", cells) for line, cells in table]
    rows, wanted = [], {column_key(name): column for column, name in columns.items()}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        location = f"{path}, line {number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{location} is not JSON ({getattr(error, 'msg', error)}). Write one object a line."
            ) from error
        if not isinstance(record, dict):
            raise UserError(f"{location} is not a JSON object. Write one object a line.")
        row = {wanted[key]: value for name, value in record.items() if (key := column_key(name)) in wanted}
        if missing := [name for column, name in columns.items() if column not in row and column not in optional]:
            raise UserError(f"{location} has no {' or '.join(missing)}. It has: {format_list(record, 10)}. {_RENAMING}")
        rows.append((location, row))
    if not rows:
        raise UserError(f"{path} has no rows.")
    return rows


def image_and_phrase(row: Mapping[str, Any], location: str) -> tuple[str, str]:
    for column in ("image", "phrase"):
        if not isinstance(row[column], str) or not row[column].strip():
            fault = (
                f"is {row[column]!r:.40}, not text" if row[column] and not isinstance(row[column], str) else "is empty"
            )
            raise UserError(f"{location}: the {column} {fault}. Fill it in, or remove the row.")
    return posixpath.normpath(row["image"].strip().replace("\\", "/")), tidy(row["phrase"])


def read_annotations(
    path: Path, image: str, phrase: str, split: str, box: str | Sequence[str] | None
) -> tuple[list[Expression], BoxFormat | None]:
    """Read a table whose columns have these names. Also return the boxes' convention, if their columns name one."""
    choices = _BOX_COLUMNS if box is None else [(box,) if isinstance(box, str) else tuple(box)]
    box_columns = {f"box {name}": name for choice in choices for name in choice}
    rows = read_rows(path, {"image": image, "phrase": phrase, "split": split} | box_columns, {"split", *box_columns})
    names = next((choice for choice in choices if all(f"box {name}" in rows[0][1] for name in choice)), None)
    if names is None:
        options = "; or ".join(", ".join(choice) for choice in choices)
        raise UserError(f"{path} needs the box in these columns: {options}. If it has others, set data.box_columns.")
    expressions = []
    for location, row in rows:
        numbers = _numbers([row.get(f"box {name}") for name in names], location)
        label = "" if row.get("split") is None else str(row["split"]).strip()
        expressions.append(Expression(*image_and_phrase(row, location), numbers, location, label))
    if any(entry.split for entry in expressions) and (blank := [e.location for e in expressions if not e.split]):
        raise UserError(f"{blank[0]}: the {split} is empty, and other rows have one. Fill it in for all or none.")
    return expressions, _named_format([name.lower() for name in names])


def _named_format(names: list[str]) -> BoxFormat | None:
    if len(names) == 4:
        return "xywh" if re.search(r"width|(^|[\W_])w$", names[2]) else "xyxy"
    if "xyxy" in names[0]:
        return "xyxy"
    return "xywh" if "xywh" in names[0] else None


def _numbers(cells: list[Any], location: str) -> list[float]:
    values = cells[0] if len(cells) == 1 else cells
    if isinstance(values, str):
        text = values.strip("[]() ")
        values = text.split(";") if ";" in text else re.split(r"\s*,\s*|\s+", text)
    try:
        texts = [str(value).strip() for value in values] if isinstance(values, list) else []
        commas = any(map(_DECIMAL_COMMA.fullmatch, texts))  # then the box's other commas are decimal too
        numbers = [float(text.replace(",", ".") if commas else text) for text in texts]
    except ValueError:
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        shown = cells[0] if len(cells) == 1 else cells
        raise UserError(f"{location}: the box {shown!r:.80} is not four numbers. Write pixels, as in 1024 or 10.5.")
    return numbers
