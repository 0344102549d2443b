"""Labelled images in Hugging Face parquet files and WebDataset tar shards. An item's group is its label."""

import json
import re
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from project.data.scan import IMAGE_ENDINGS, Listing, ending
from project.data.store.packing import Item, Place, Source
from project.errors import UserError

SHARD_ENDINGS = frozenset({".parquet", ".tar"})
_IMAGE_COLUMNS, _LABEL_COLUMNS = ("image", "img", "jpg"), ("label", "labels", "fine_label", "cls", "class")


def words_of(name: str) -> list[str]:
    return re.split(r"[^a-z]+", name.lower())


def shard_source(listing: Listing) -> Source:
    """Tar shards are indexed where they lie. Parquet is copied: one image costs it a whole compressed page."""
    names = list(listing)
    tars = all(ending(name) == ".tar" for name in names)

    def items() -> Iterator[Item]:
        for name in names:
            try:
                yield from (_tar_items if ending(name) == ".tar" else _parquet_items)(listing.root / name, name)
            except (tarfile.TarError, pa.ArrowException, OSError) as error:
                raise _damaged(listing.root / name, error) from error

    return Source(listing.root, ("shards", names[0]), listing.fingerprint, listing.size, None, items, tars, tars)


def stored_names(path: Path) -> list[str] | None:
    """The class names that Hugging Face keeps in a parquet file for its numbered labels."""
    if ending(path.name) != ".parquet":
        return None
    try:
        schema = pq.read_schema(path)
    except (pa.ArrowException, OSError) as error:
        raise _damaged(path, error) from error
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return features.get(_column(path, schema, _LABEL_COLUMNS), {}).get("names")


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"Cannot read the shard {path}: {error}. Download it again; a tar must not be compressed.")


def _column(path: Path, schema: Any, names: tuple[str, ...]) -> str:
    present = {name.lower(): name for name in schema.names}
    if found := [present[name] for name in names if name in present]:
        return found[0]
    raise UserError(f"{path} needs a column named {' or '.join(names)}. It has: {', '.join(schema.names)}.")


def _parquet_items(path: Path, name: str) -> Iterator[Item]:
    with pq.ParquetFile(path) as file:
        columns = [_column(path, file.schema_arrow, names) for names in (_IMAGE_COLUMNS, _LABEL_COLUMNS)]
        rows = (row for batch in file.iter_batches(64, columns=columns) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            image, label = (row[column] for column in columns)
            data, inner = (image["bytes"], image.get("path")) if isinstance(image, dict) else (image, None)
            if label in (None, -1):
                raise UserError(f"{path}, row {number}, has no label. Choose a labelled split with data.split.")
            yield Item(f"{name}/{inner or number}", partial(bytes, data or b""), str(label))


def _tar_items(path: Path, name: str) -> Iterator[Item]:
    images, labels = {}, {}
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            folder, _, file = member.name.rpartition("/")
            key = (folder, file.partition(".")[0])
            if not member.isfile() or file.startswith("."):
                continue
            if ending(file) in IMAGE_ENDINGS:
                images[key] = member
            elif ending(file) == ".cls":
                labels[key] = Place(str(path), member.offset_data, member.size)().decode(errors="replace").strip()
    if not images:
        raise UserError(f"{path} has no images. If it holds further archives, unpack them into class folders.")
    for key, member in images.items():
        if not labels.get(key):
            raise UserError(f"{path} has {member.name} but no {key[1]}.cls. Add the label, or unpack the archive.")
        yield Item(f"{name}/{member.name}", Place(str(path), member.offset_data, member.size), labels[key])
