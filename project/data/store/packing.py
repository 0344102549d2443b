"""Building a pack: every image is checked once, and its bytes are copied into one file or indexed where they lie."""

import itertools
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pyarrow as pa
from tqdm import tqdm

from project.data.decode import Header, Kind, decode, encode_jpeg, inspect, upright
from project.data.fingerprints import fingerprint
from project.data.scan import Listing
from project.data.store.cache import cached, free_space, make_room, size_limit
from project.data.threads import stream_map

log = logging.getLogger(__name__)

INDEX, BLOB = "index.arrow", "images.bin"
_LAYOUT = 2  # raised when the files below change, so that older packs are rebuilt
_RESIZED_QUALITY = 90
_MIN_BYTES_TO_ANNOUNCE = 1e8  # bytes
_SCHEMA = pa.schema(
    {
        "name": pa.large_binary(),
        "group": pa.large_binary(),
        "time": pa.float64(),
        "file": pa.large_binary(),  # empty where the bytes are in the blob
        "offset": pa.int64(),
        "length": pa.int64(),
        "kind": pa.uint8(),
        "height": pa.int32(),
        "width": pa.int32(),
        "orientation": pa.uint8(),
        "problem": pa.string(),
        "digest": pa.uint64(),
        "perceptual": pa.uint64(),
        "checksum": pa.uint32(),  # of the bytes, by which a file that is read where it lies is checked
    }
)


@dataclass(slots=True)
class Place:
    """A run of bytes in a file. A `length` of -1 reaches its end."""

    file: str
    offset: int = 0
    length: int = -1

    def __call__(self) -> bytes:
        with open(self.file, "rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


class Item(NamedTuple):
    """One image. `read` returns its bytes; `group` is its folder, class or recording; `time` is in seconds."""

    name: str
    read: Callable[[], bytes]
    group: str = ""
    time: float = math.nan


@dataclass
class Source:
    """Where images come from. A new `fingerprint` rebuilds the pack, and `variant` tells packs of one root apart."""

    root: Path
    variant: object
    fingerprint: object
    size: int
    count: int | None
    items: Callable[[], Iterable[Item]]
    placed: bool = False  # every item is read from a `Place`, so the pack can do without a copy
    packed: bool = False  # those places lie in a few large files already, so it does

    @classmethod
    def of_files(cls, listing: Listing, variant: object = None) -> "Source":
        def items() -> Iterable[Item]:
            for name in listing:
                yield Item(name, Place(os.path.join(listing.root, name)), name.rpartition("/")[0])

        return cls(listing.root, variant, listing.fingerprint, listing.size, len(listing), items, placed=True)


def build_pack(source: Source, short_side: int | None) -> Path:
    """Return the folder of `source`'s pack. With `short_side`, larger images are shrunk to it."""
    identity = (str(source.root.resolve()), source.variant, short_side)
    version = (_LAYOUT, source.fingerprint)
    return cached("packs", identity, version, lambda folder: _write(source, short_side, folder), source.root)


def _write(source: Source, short_side: int | None, folder: Path) -> None:
    size = source.size
    if short_side and source.count:
        size = min(size, source.count * short_side**2)
    in_place = source.placed and not short_side and (source.packed or size > min(free_space() // 2, size_limit() // 2))
    make_room((0 if in_place else size) + 200 * (source.count or 0), source.root)

    if source.size > _MIN_BYTES_TO_ANNOUNCE:
        log.info("Checking and packing %s (%.1f GB). This is done once.", source.root, source.size / 1e9)

    def prepare(item: Item) -> tuple[Item, bytes, Header, tuple[int, int]]:
        try:
            data = item.read()
        except (OSError, ValueError) as error:
            return item, b"", Header(Kind.UNREADABLE, problem=getattr(error, "strerror", None) or str(error)), (0, 0)
        header = inspect(data)
        if header.kind == Kind.UNREADABLE:
            return item, b"", header, (0, 0)
        pixels = decode(data, header.kind)
        return (
            item,
            *_shrink(data, pixels, header, short_side),
            fingerprint(pixels, upright(pixels, header.orientation)),
        )

    # Small files go to the threads in chunks, which keeps the hand-over cheap and large ones out of memory.
    chunk = max(1, min(64, 2**20 * (source.count or 0) // max(source.size, 1)))
    prepared = stream_map(prepare, source.items(), chunk)
    progress = tqdm(
        prepared, f"Packing {source.root.name}", source.count, leave=False, unit="image", delay=1, disable=None
    )
    with (folder / BLOB).open("wb") as blob:

        def store(item: Item, data: bytes, header: Header, hashes: tuple[int, int]) -> tuple[object, ...]:
            file, offset = "", blob.tell()
            if in_place and isinstance(item.read, Place):
                file, offset = item.read.file, item.read.offset
            else:
                blob.write(data)
            name, group, path = map(os.fsencode, (item.name, item.group, file))
            return name, group, item.time, path, offset, len(data), *header, *hashes, zlib.crc32(data) if file else 0

        batches = [
            pa.record_batch([list(column) for column in zip(*rows, strict=True)], schema=_SCHEMA)
            for rows in itertools.batched((store(*entry) for entry in progress), 50_000)
        ]
        blob.write(b"\0")  # an empty file cannot be mapped
        blob.flush()
        os.fsync(blob.fileno())
    with pa.ipc.new_file(str(folder / INDEX), _SCHEMA) as index:
        # One batch, so that readers can use each column straight from the mapped file.
        index.write_table(pa.Table.from_batches(batches, _SCHEMA).combine_chunks())


def _shrink(data: bytes, pixels: np.ndarray, header: Header, short_side: int | None) -> tuple[bytes, Header]:
    if not short_side or min(header.height, header.width) <= short_side:
        return data, header
    scale = short_side / min(header.height, header.width)
    height, width = round(header.height * scale), round(header.width * scale)
    pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    kind = Kind.TRUNCATED_JPEG if header.kind == Kind.TRUNCATED_JPEG else Kind.BASELINE_JPEG
    return encode_jpeg(pixels, _RESIZED_QUALITY), Header(kind, height, width, header.orientation)
