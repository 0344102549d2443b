"""A user's table of images, phrases and boxes, whose columns are found by their names."""

import ast
import math
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from project.data.formats.tables import column_key
from project.errors import UserError, format_list
from project.tasks.grounding.annotations.records import Embedded, Records, read_records
from project.tasks.grounding.words import tidy

BoxFormat = Literal["xywh", "xyxy", "cxcywh"]
BoxUnits = Literal["pixels", "shares", "percent"]

_OTHER_NAMES = {"image": ("file_name",), "phrase": ("phrases", "expression", "sentences")}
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
    by_rule: bool = False  # whether the phrase was made from a class name
    sides: tuple[float, float] | None = None  # the image's width and height, where the file states them


class Table(NamedTuple):
    """One file's expressions. `form` and `units` are `None` where the file does not say."""

    path: Path
    expressions: list[Expression]
    form: BoxFormat | None
    units: BoxUnits | None = None
    kind: str = "a table"
    notes: Sequence[str] = ()
    embedded: str = ""  # the column that holds the images themselves, whose names are then digests


class Columns(NamedTuple):
    """A table's names for its columns."""

    image: str = "image"
    phrase: str = "phrase"
    split: str = "split"
    box: str | Sequence[str] | None = None

    def box_choices(self) -> Sequence[Sequence[str]]:
        return _BOX_COLUMNS if self.box is None else [(self.box,) if isinstance(self.box, str) else self.box]

    def wanted(self) -> dict[str, Sequence[str]]:
        boxes = {f"box {name}": name for choice in self.box_choices() for name in choice}
        return _with_other_names({"image": self.image, "phrase": self.phrase, "split": self.split} | boxes)

    def optional(self) -> set[str]:
        return self.wanted().keys() - {"image", "phrase"}


def _with_other_names(columns: Mapping[str, str]) -> dict[str, Sequence[str]]:
    return {column: (name, *_OTHER_NAMES.get(name, ())) for column, name in columns.items()}


def read_rows(path: Path, columns: Mapping[str, str]) -> Records:
    """A table's rows as (location, {column: value}). `columns` maps each wanted column to its name in the file."""
    wanted = _with_other_names(columns)
    return _select(read_records(path, wanted), wanted)


def _select(records: Records, columns: Mapping[str, Sequence[str]], optional: Collection[str] = ()) -> Records:
    rows, keys = [], {column: list(map(column_key, names)) for column, names in columns.items()}
    for location, record in records:
        cells = {column_key(name): value for name, value in record.items()}
        row = {column: cells[key] for column in keys for key in reversed(keys[column]) if key in cells}
        if missing := [names[0] for column, names in columns.items() if column not in row and column not in optional]:
            raise UserError(f"{location} has no {' or '.join(missing)}. It has: {format_list(record, 10)}. {_RENAMING}")
        rows.append((location, row))
    return rows


def _text(value: Any, column: str, location: str) -> str:
    if not isinstance(value, str) or not value.strip():
        fault = f"is {value!r:.40}, not text" if value and not isinstance(value, str) else "is empty"
        raise UserError(f"{location}: the {column} {fault}. Fill it in, or remove the row.")
    return value.strip()


def image_name(cell: Any, location: str) -> str:
    return posixpath.normpath(_text(cell, "image", location).replace("\\", "/"))


def stated_sides(image: Mapping[str, Any]) -> tuple[float, float] | None:
    return (float(image["width"]), float(image["height"])) if image.get("width") and image.get("height") else None


def class_name(value: Any, location: str) -> str:
    return _text(str(value) if isinstance(value, int) else value, "class name", location)


def phrases_of(cell: Any, location: str) -> list[str]:
    """One phrase or a list of them, which a CSV cell holds as JSON or as Python prints it."""
    if isinstance(cell, str) and re.fullmatch(r"""\[\s*(['"].*['"])?\s*]""", tidy(cell)):
        if re.search(r"""['"]\s+['"]""", cell):  # Python would join these into one phrase
            raise UserError(f"{location}: put commas between the phrases in {cell!r:.60}.")
        with suppress(SyntaxError, ValueError):
            cell = ast.literal_eval(tidy(cell))
    return [tidy(_text(phrase, "phrase", location)) for phrase in (cell if cell and isinstance(cell, list) else [cell])]


def table_of(path: Path, records: Records, columns: Columns) -> Table:
    rows, choices = _select(records, columns.wanted(), columns.optional()), columns.box_choices()
    names = next((choice for choice in choices if all(f"box {name}" in rows[0][1] for name in choice)), None)
    if names is None:
        options = "; or ".join(", ".join(choice) for choice in choices)
        raise UserError(f"{path} needs the box in these columns: {options}. If it has others, set data.box_columns.")
    expressions, first = [], rows[0][1]["image"]
    for location, row in rows:
        numbers = box_numbers([row.get(f"box {name}") for name in names], location)
        label = "" if row.get("split") is None else str(row["split"]).strip()
        if isinstance(first, Embedded) != isinstance(row["image"], Embedded):
            raise UserError(f"{location}: some rows hold their image and others do not. Fill it in for all or none.")
        image = row["image"].digest if isinstance(first, Embedded) else image_name(row["image"], location)
        expressions += [
            Expression(image, text, numbers, location, label) for text in phrases_of(row["phrase"], location)
        ]
    if any(entry.split for entry in expressions) and (blank := [e.location for e in expressions if not e.split]):
        raise UserError(
            f"{blank[0]}: the {columns.split} is empty, and other rows have one. Fill it in for all or none."
        )
    inside = next(key for key, value in records[0][1].items() if value is first) if isinstance(first, Embedded) else ""
    return Table(path, expressions, _named_format([name.lower() for name in names]), embedded=inside)


def read_annotations(
    path: Path, image: str, phrase: str, split: str, box: str | Sequence[str] | None
) -> tuple[list[Expression], BoxFormat | None]:
    """Read a table whose columns have these names. Also return the boxes' convention, if their columns name one."""
    columns = Columns(image, phrase, split, box)
    table = table_of(path, read_records(path, columns.wanted(), columns.optional()), columns)
    return table.expressions, table.form


def _named_format(names: list[str]) -> BoxFormat | None:
    if "cxcywh" in names[0] or re.search(r"^cx$|^xc$|cent(er|re)", names[0]):
        return "cxcywh"
    if len(names) == 4:
        return "xywh" if re.search(r"width|(^|[\W_])w$", names[2]) else "xyxy"
    if "xyxy" in names[0]:
        return "xyxy"
    return "xywh" if "xywh" in names[0] else None


def box_numbers(cells: list[Any], location: str) -> list[float]:
    values = cells[0] if len(cells) == 1 else cells
    if isinstance(values, str):
        text = values.strip("[]() ")
        values = text.split(";") if ";" in text else re.split(r"\s*,\s*|\s+", text)
    try:
        texts = [str(value).strip() for value in values] if isinstance(values, list | tuple) else []
        commas = any(map(_DECIMAL_COMMA.fullmatch, texts))  # then the box's other commas are decimal too
        numbers = [float(text.replace(",", ".") if commas else text) for text in texts]
    except ValueError:
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        shown = cells[0] if len(cells) == 1 else cells
        raise UserError(f"{location}: the box {shown!r:.80} is not four numbers. Write pixels, as in 1024 or 10.5.")
    return numbers
