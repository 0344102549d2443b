"""Listing the files under a folder, with a fingerprint that changes when they do."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from project.errors import UserError, format_list, suggest
from project.files import RUN_MARKER, PathLike

log = logging.getLogger(__name__)

IMAGE_ENDINGS = frozenset(
    f".{ending}"
    for ending in ("jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "gif", "tif", "tiff", "heic", "heif", "avif")
) | {".ppm", ".pgm"}
VIDEO_ENDINGS = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".wmv"})
_SYSTEM_FILES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir"})


def ending(name: str) -> str:
    return os.path.splitext(name)[1].lower()


@dataclass
class Listing:
    """Files under `root`. Names are relative, use `/`, and are held by Arrow: 1.3 million take about 60 MB."""

    root: Path
    names: pa.ChunkedArray
    size: int
    fingerprint: str
    passed_over: Counter[str] = field(default_factory=Counter)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        for chunk in self.names.chunks:
            yield from map(os.fsdecode, chunk.to_pylist())

    def others(self) -> str:
        return format_list(
            f"{count:,} {suffix or 'without an ending'}" for suffix, count in self.passed_over.most_common()
        )


def existing_folder(path: PathLike, key: str = "data.root") -> Path:
    folder = Path(path).expanduser().absolute()
    if folder.is_file():
        raise UserError(f"{key}: {folder} is a file. Give the folder that holds the data.")
    if not folder.is_dir():
        siblings = os.listdir(folder.parent) if folder.parent.is_dir() else []
        raise UserError(f"{key}: the folder {folder} does not exist.{suggest(folder.name, siblings)}")
    return folder


def subfolders(root: Path) -> list[str]:
    """The names of the folders in `root` that a scan would enter."""
    names = (entry.name for entry in os.scandir(root) if entry.is_dir())
    return sorted(
        name
        for name in names
        if name[0] != "." and name not in _SYSTEM_FILES and not (root / name / RUN_MARKER).exists()
    )


def subfolder(root: Path, *names: str) -> Path | None:
    """The first of `names` that is a folder in `root`, in any letter case."""
    present = {name.lower(): name for name in subfolders(root)}
    return next((root / present[name.lower()] for name in names if name.lower() in present), None)


def scan(root: Path, endings: Collection[str] = IMAGE_ENDINGS, quiet: bool = False) -> Listing:
    """List the files with one of `endings` in and below `root`, sorted by folder and name, following links."""
    passed_over: Counter[str] = Counter()

    def walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[list[str]]:
        real = os.path.realpath(folder)
        if real in ancestors or (prefix and os.path.exists(os.path.join(folder, RUN_MARKER))):
            return
        files, folders = [], []
        with os.scandir(folder) as entries:
            for entry in entries:
                name = entry.name
                if name[0] == "." or name in _SYSTEM_FILES:
                    continue
                if entry.is_dir():
                    folders.append(name)
                elif name[name.rfind(".") :].lower() in endings:
                    files.append(prefix + name)
                else:
                    passed_over[ending(name)] += 1
        yield sorted(files)
        for name in sorted(folders):
            yield from walk(os.path.join(folder, name), f"{prefix}{name}/", ancestors | {real})

    listing = _stamp(root, walk(str(root), "", frozenset()))
    listing.passed_over = passed_over
    if passed_over and len(listing) and not quiet:
        log.info("Passed over other files in %s: %s", root, listing.others())
    return listing


def scan_images(root: Path) -> Listing:
    """As `scan`, but finding no image is an error."""
    listing = scan(root)
    if not len(listing):
        raise no_files(listing, "images")
    return listing


def no_files(listing: Listing, what: str) -> UserError:
    found = f"only other files ({listing.others()})" if listing.passed_over else "no files at all"
    return UserError(f"Found no {what} in or below {listing.root}: it has {found}. Give the folder that holds them.")


def listed(root: Path, names: Iterable[str]) -> Listing:
    """The listing of files that a table names, in that order. A missing file turns up as unreadable in the pack."""
    return _stamp(root, [list(names)])


def _stamp(root: Path, groups: Iterable[list[str]]) -> Listing:
    fingerprint, chunks, size = hashlib.sha256(), [], 0
    base = os.open(root, os.O_RDONLY)  # names are looked up from here, which spares walking the root's path each time

    def stamp(name: bytes) -> tuple[int, int]:
        try:
            status = os.stat(name, dir_fd=base)
        except (OSError, ValueError):
            return 0, 0
        return status.st_size, status.st_mtime_ns

    try:
        for names in groups:
            encoded = list(map(os.fsencode, names))
            stamps = np.array(list(map(stamp, encoded)), np.int64).reshape(-1, 2)
            fingerprint.update(b"\0".join(encoded) + stamps.tobytes())
            chunks.append(pa.array(encoded, pa.large_binary()))
            size += int(stamps[:, 0].sum())
    finally:
        os.close(base)
    return Listing(root, pa.chunked_array(chunks, pa.large_binary()), size, fingerprint.hexdigest())
