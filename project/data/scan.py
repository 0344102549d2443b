"""Listing the files under a folder, with a fingerprint that changes when they do."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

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
_SYSTEM_FILES = frozenset({"__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", ".git", ".ipynb_checkpoints"})


def ending(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def is_video(name: str) -> bool:
    return ending(name) in VIDEO_ENDINGS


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
    names = (entry.name for entry in os.scandir(root) if os.path.isdir(entry))
    return sorted(name for name in names if name not in _SYSTEM_FILES and not _reason_to_skip(os.path.join(root, name)))


def _reason_to_skip(folder: str) -> str | None:
    if os.path.basename(folder)[0] == ".":
        return "hidden"
    return "a run's folder" if os.path.exists(os.path.join(folder, RUN_MARKER)) else None


def subfolder(root: Path, *names: str) -> Path | None:
    """The first of `names` that is a folder in `root`, in any letter case."""
    present = {name.lower(): name for name in subfolders(root)}
    return next((root / present[name.lower()] for name in names if name.lower() in present), None)


def scan(root: Path, endings: Collection[str] = IMAGE_ENDINGS, quiet: bool = False) -> Listing:
    """List the files with one of `endings` in and below `root`, sorted by folder and name, following links."""
    passed_over: Counter[str] = Counter()
    skipped: list[str] = []

    def walk(folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[list[str]]:
        real, files, folders = os.path.realpath(folder), [], []
        reason = "a link to a folder above it" if real in ancestors else prefix and _reason_to_skip(folder)
        if not reason and prefix and not os.access(folder, os.R_OK | os.X_OK):
            reason = "no permission to read it"
        if reason:
            skipped.append(f"{prefix} ({reason})")
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                if (name := entry.name) in _SYSTEM_FILES:
                    continue
                # Unlike the entry's own method, `isdir` does not raise on a link that leads in a circle.
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                    folders.append(name)
                elif name[0] == ".":
                    continue
                elif name[name.rfind(".") :].lower() in endings:
                    files.append(prefix + name)
                elif entry.is_symlink() and not os.path.exists(entry):
                    skipped.append(f"{prefix}{name} (a broken link)")
                else:
                    passed_over[ending(name)] += 1
        yield sorted(files)
        for name in sorted(folders):
            yield from walk(os.path.join(folder, name), f"{prefix}{name}/", ancestors | {real})

    listing = _stamp(root, walk(str(root), "", frozenset()))
    listing.passed_over = passed_over
    if skipped and not quiet:
        log.info("Passed over these folders in %s: %s", root, format_list(skipped, 10))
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
    spelling = DiskSpelling(root)
    return _stamp(root, [list(map(spelling, names))])


class DiskSpelling:
    """Gives a relative path as the disk spells it. macOS stores an accent apart from its letter, and tables do not."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders: dict[str, dict[str, str]] = {}

    def __call__(self, name: str) -> str:
        if name.isascii() or os.path.lexists(os.path.join(self.root, name)):
            return name
        folder, slash, last = name.rpartition("/")
        folder = self(folder) + slash
        if folder not in self._folders:
            path = os.path.join(self.root, folder)
            self._folders[folder] = {normalize("NFC", n): n for n in (os.listdir(path) if os.path.isdir(path) else ())}
        return folder + self._folders[folder].get(normalize("NFC", last), last)


def _stamp(root: Path, groups: Iterable[list[str]]) -> Listing:
    fingerprint, chunks, size = hashlib.sha256(), [], 0
    base = os.open(root, os.O_RDONLY)  # names are looked up from here, which spares walking the root's path each time

    def stamp(name: bytes) -> tuple[int, int, int]:
        try:
            status = os.stat(name, dir_fd=base)
        except (OSError, ValueError):
            return 0, 0, 0
        # Programs can set the modification time back, but not the change time.
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    try:
        for names in groups:
            encoded = list(map(os.fsencode, names))
            stamps = np.array(list(map(stamp, encoded)), np.int64).reshape(-1, 3)
            fingerprint.update(b"\0".join(encoded) + stamps.tobytes())
            chunks.append(pa.array(encoded, pa.large_binary()))
            size += int(stamps[:, 0].sum())
    finally:
        os.close(base)
    return Listing(root, pa.chunked_array(chunks, pa.large_binary()), size, fingerprint.hexdigest())
