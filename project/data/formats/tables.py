"""Reading tables as spreadsheets save them, and writing tables that spreadsheets open safely."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from project.errors import UserError
from project.files import PathLike, atomic

OTHER = "other: "
_SEPARATORS = ",\t;|"
_HEADER_WITHIN = 20  # lines
MAX_BYTES = 2**31


class MissingColumns(UserError):
    pass


def read_text(path: PathLike) -> str:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES >> 30} GiB, the limit for a text file. Split it.")
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8 (in Excel: CSV UTF-8).") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def column_key(name: str) -> str:
    """A column's name without letter case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKC", name).casefold())


def read_table(
    path: PathLike, columns: Mapping[str, Sequence[str]], optional: Collection[str] = (), others: bool = False
) -> list[tuple[int, dict[str, str]]]:
    """Read a CSV or TSV file as (line number, {column: stripped text}).

    `columns` maps each wanted column to the names it may have in the file, best first. The header is the first
    line that, by some separator, has all but the `optional` ones. Lines above it and empty rows are passed over.
    With `others`, a row also has the remaining columns, each as `OTHER` and its name.
    """
    text = read_text(path)
    separator, header_line, header, indices = _find_header(path, text, columns, optional)
    if others:
        indices |= {OTHER + name: index for index, name in enumerate(header) if name and index not in indices.values()}
    rows = []
    for line, cells in _records(path, list(io.StringIO(text))[header_line:], header_line, separator, len(header)):
        cells = [cell.strip() for cell in cells]
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                f"Put quotes around values that contain {separator!r}."
            )
        rows.append((line, {name: cells[index] if index < len(cells) else "" for name, index in indices.items()}))
    if not rows:
        raise UserError(f"{path} has a header but no rows.")
    return rows


def _records(path: PathLike, lines: list[str], above: int, separator: str, width: int) -> list[tuple[int, list[str]]]:
    """Each row's line number and cells. No quote may swallow a row."""
    reader, records = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), []
    try:
        for cells in reader:
            if any("\n" in cell and cell.count(separator) >= max(width - 1, 1) for cell in cells):
                raise csv.Error("a quoted value runs over what looks like further rows")
            records.append((above + reader.line_num, cells))
    except csv.Error as error:
        if separator != "\t":
            raise UserError(f"{path}, line {above + reader.line_num}: {error}. Check its quotes.") from error
        # Most programs write tab-separated files without quoting, so there a stray quote is part of the text.
        return [(number, list(map(_unquoted, line.split("\t")))) for number, line in enumerate(lines, above + 1)]
    return records


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell.strip())
    return quoted[1].replace('""', '"') if quoted else cell


def _find_header(
    path: PathLike, text: str, columns: Mapping[str, Sequence[str]], optional: Collection[str]
) -> tuple[str, int, list[str], dict[str, int]]:
    head = list(itertools.islice(io.StringIO(text), _HEADER_WITHIN))
    for (number, line), separator in itertools.product(enumerate(head, 1), _SEPARATORS):
        header = [
            cell.strip() for cell in next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
        ]
        keys = [column_key(cell) for cell in header]
        indices = {}
        for column, names in columns.items():
            key = next((key for key in map(column_key, names) if key in keys), None)
            if key is not None:
                indices[column] = keys.index(key)
        if all(column in indices or column in optional for column in columns):
            if twice := [header[index] for index in indices.values() if keys.count(keys[index]) > 1]:
                raise UserError(f"{path}, line {number}: two columns are named {twice[0]}. Rename or remove one.")
            return separator, number, header, indices
    wanted = ", ".join(" or ".join(names) for column, names in columns.items() if column not in optional)
    first = next((line.strip()[:200] for line in head if line.strip()), "")
    raise MissingColumns(f"{path} needs a header with these columns: {wanted}. Its first line is {first!r}.")


def write_table(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        csv.writer(file).writerows([_inert(cell) for cell in row] for row in itertools.chain([header], rows))


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
