"""The rows of a CSV, JSON, JSON Lines, parquet or `.pth` file, as dictionaries."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from project.data.formats.pickles import read_pickle
from project.data.formats.tables import read_table, read_text
from project.errors import UserError

JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
TABLE_ENDINGS = (*JSON_ENDINGS, ".csv", ".tsv")

Records = list[tuple[str, dict[str, Any]]]  # each with its file and its place in that


class Embedded(NamedTuple):
    """Stands for an image's bytes in a parquet file. Rows that repeat an image have the same `digest`."""

    digest: str


def read_records(path: Path, columns: Mapping[str, Sequence[str]], optional: Collection[str] = ()) -> Records:
    """Of a CSV file, only the `columns` are read, each under the first of the names that it may have."""
    if (ending := path.suffix.lower()) in JSON_ENDINGS:
        records = _json_records(path)
    elif ending == ".parquet":
        records = [(location, {key: _cell(row[key]) for key in row}) for location, row in parquet_rows([path])]
    elif ending == ".pth":
        records = _index_records(path)
    elif "annotation_id" in (text := read_text(path)).partition("\n")[0] and "original_width" in text:
        raise UserError(f"{path} is Label Studio's CSV export. Export the project as JSON, JSON-MIN or COCO instead.")
    else:
        rows = read_table(path, columns, optional)
        records = [(f"{path}, line {line}", {columns[key][0]: row[key] for key in row}) for line, row in rows]
    if not records:
        raise UserError(f"{path} has no rows.")
    for location, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{location} is not a JSON object. Write one object a line.")
    return records


def parquet_rows(paths: Sequence[Path], *columns: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for path in paths:
        try:
            with pq.ParquetFile(path) as file:
                batches = file.iter_batches(256, columns=list(columns) or None)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path} is cut short, damaged or not a parquet file. Copy it again.") from error


def image_bytes(cell: Any) -> bytes | None:
    """What a binary column holds, or an image column of Hugging Face's `datasets`."""
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None


def embedded(content: bytes) -> Embedded:
    return Embedded(hashlib.sha256(content).hexdigest())


def _cell(cell: Any) -> Any:
    if (content := image_bytes(cell)) is not None:
        return embedded(content)
    return cell["path"] if isinstance(cell, dict) and cell.keys() == {"bytes", "path"} else cell


def _json_records(path: Path) -> Records:
    """One value for the whole file, or one a line, whatever the ending."""
    text, decoder, start, line = read_text(path).rstrip(), json.JSONDecoder(), 0, 1
    records: Records = []
    while start < len(text):
        if text[start].isspace():
            line, start = line + (text[start] == "\n"), start + 1
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {getattr(error, 'lineno', line)} is not JSON ({getattr(error, 'msg', error)}). "
                "Write one object a line, or one array of them."
            ) from error
        if isinstance(value, list):
            records += [(f"{path}, entry {number}", entry) for number, entry in enumerate(value, len(records) + 1)]
        else:
            records.append((f"{path}, line {line}", value))
        line, start = line + text.count("\n", start, end), end
    return records


def _index_records(path: Path) -> Records:
    """As FAOA and TransVG save them: (image, mask, box, phrase, ...), or (image, box, phrase). Dicts do too."""
    entries, records = read_pickle(path), []
    for number, entry in enumerate(entries if isinstance(entries, list | tuple) else [None], 1):
        if isinstance(entry, list | tuple) and len(entry) >= 3:
            box, phrase = entry[1:3] if len(entry) == 3 else entry[2:4]
            entry = {"image": entry[0], "bbox": box, "phrase": phrase}
        if not isinstance(entry, dict):
            raise UserError(f"{path} is not a list of (image, mask, box, phrase) or (image, box, phrase).")
        plain = {str(key): value.tolist() if isinstance(value, np.ndarray) else value for key, value in entry.items()}
        records.append((f"{path}, entry {number}", plain))
    return records
