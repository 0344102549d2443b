"""Folders derived from the user's data: built once per machine, whole or not at all, and evicted when unused."""

import errno
import fcntl
import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from filelock import FileLock

from project.errors import UserError

log = logging.getLogger(__name__)

_MANIFEST = ".entry.json"
_NAME = "[0-9a-f]" * 16
_DISK_SHARE = 0.25  # the default limit
_MAX_CHECKSUM_BYTES = 2**25  # larger files are checked by their size alone

# A process holds a shared lock on each entry that it has used, so that no other evicts it.
_in_use: dict[Path, IO[bytes]] = {}


class Entry(NamedTuple):
    folder: Path
    kind: str
    source: str | None  # the file or folder that it was made from
    size: int
    last_used: float  # 0 if it is damaged


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quintet"
    return Path(os.environ.get("QUINTET_CACHE") or default).expanduser().absolute()


def size_limit() -> int:
    """In bytes: `QUINTET_CACHE_GB`, or a quarter of the cache's disk."""
    if not (given := os.environ.get("QUINTET_CACHE_GB")):
        cache_root().mkdir(parents=True, exist_ok=True)
        return int(_DISK_SHARE * shutil.disk_usage(cache_root()).total)
    try:
        return int(float(given) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"QUINTET_CACHE_GB={given} should be a number of gigabytes.") from None


def digest(value: object) -> str:
    """A short hash of a value's `repr`, for values made of strings, numbers, tuples, lists and dicts."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cached(
    kind: str, identity: object, version: object, build: Callable[[Path], None], source: Path | None = None
) -> Path:
    """Return the folder that `build` filled for this `identity` and `version`, building it if need be.

    `identity` says which thing this is (a path and settings) and `version` what state its source is in. A new
    version replaces the older ones, and the entry goes once its `source` has gone. A damaged entry is built again.
    Of several processes that ask at once, one builds and the others wait.
    """
    home = cache_root() / kind / digest(identity)
    folder = home / digest(version)
    if _open(folder):
        return folder
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if _open(folder):
            return folder
        for older in home.glob(_NAME):
            _release(older)  # what this process has mapped stays readable
            _remove(older, even_if_in_use=older == folder)
        for leftover in home.glob("*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        evict()
        _build(folder, build, source)
    evict()
    return folder


def growing_entry(kind: str, identity: object, version: object, source: Path | None = None) -> Path:
    """An entry that starts empty, for results that are too costly to lose with a kill. It is evicted as a whole.

    The caller adds files atomically, after `make_room`, and checks those that it finds.
    """
    return cached(kind, identity, version, lambda folder: None, source)


def entries() -> list[Entry]:
    """All entries, the least recently used first."""
    found = []
    for folder in cache_root().glob(f"*/{_NAME}/{_NAME}"):
        try:
            manifest, used = json.loads((folder / _MANIFEST).read_bytes()), (folder / _MANIFEST).stat().st_mtime
            source, size = manifest["source"], sum(size for size, _ in manifest["files"].values())
        except (OSError, ValueError):
            source, size, used = None, 0, 0
        if not size:  # a damaged or a growing entry
            with suppress(OSError):
                size = sum(file.stat().st_size for file in _files(folder))
        found.append(Entry(folder, folder.parts[-3], source, size, used))
    return sorted(found, key=lambda entry: entry.last_used)


def evict(room: int = 0, limit: int | None = None) -> list[Entry]:
    """Remove entries that are damaged or whose source has gone, and then the least recently used.

    That goes on until `room` more bytes fit both the limit and the disk. Entries in use stay. Returns those removed.
    """
    found, removed = entries(), []
    excess = max(
        sum(entry.size for entry in found) + room - (size_limit() if limit is None else limit), room - free_space()
    )

    def is_useless(entry: Entry) -> bool:
        return not entry.last_used or (entry.source is not None and not os.path.exists(entry.source))

    for entry in sorted(found, key=lambda entry: not is_useless(entry)):
        if (excess > 0 or is_useless(entry)) and _remove(entry.folder):
            excess -= entry.size
            removed.append(entry)
    return removed


def free_space() -> int:
    cache_root().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(cache_root()).free


def make_room(size: int, what: object) -> None:
    if size > size_limit():
        raise UserError(
            f"Caching {what} takes about {size / 1e9:.1f} GB, which is over the cache's limit of "
            f"{size_limit() / 1e9:.1f} GB. Raise QUINTET_CACHE_GB, or set QUINTET_CACHE to a folder on a larger disk."
        )
    evict(size)
    if size > (free := free_space()):
        raise UserError(
            f"Caching {what} takes about {size / 1e9:.1f} GB, but {cache_root()} has {free / 1e9:.1f} GB free. "
            "Free some space, or set QUINTET_CACHE to a folder on a larger disk."
        )


def _build(folder: Path, build: Callable[[Path], None], source: Path | None) -> None:
    partial = folder.with_suffix(".partial")
    try:
        partial.mkdir()
        build(partial)
        files = {file.relative_to(partial).as_posix(): _summary(file, partial) for file in _files(partial)}
        (partial / _MANIFEST).write_text(json.dumps({"source": source and str(source), "files": files}))
        _in_use[folder] = _locked(partial / _MANIFEST, fcntl.LOCK_SH)
        partial.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"Cannot write to the cache in {cache_root()}: {os.strerror(error.errno)}. Free some space "
            "(python -m project.cache lists what it holds), or set QUINTET_CACHE to a folder on another disk."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _open(folder: Path) -> bool:
    """Start using an entry, if it is there and whole."""
    try:
        manifest = _locked(folder / _MANIFEST, fcntl.LOCK_SH)
    except OSError:
        return False
    _release(folder)
    _in_use[folder] = manifest
    try:
        whole = all(_summary(folder / name, folder) == kept for name, kept in json.load(manifest)["files"].items())
    except (OSError, ValueError):
        whole = False
    if whole:
        with suppress(OSError):  # a cache may be another user's
            os.utime(folder / _MANIFEST)
    return whole


def _summary(file: Path, folder: Path) -> list[Any]:
    size = file.stat().st_size
    return [size, zlib.crc32(file.read_bytes()) if file.parent == folder and size <= _MAX_CHECKSUM_BYTES else None]


def _files(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def _locked(file: Path, operation: int) -> IO[bytes]:
    opened = file.open("rb")
    try:
        fcntl.flock(opened, operation)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:  # and not a file system without locks
            opened.close()
            raise
    return opened


def _release(folder: Path) -> None:
    if folder in _in_use:
        _in_use.pop(folder).close()


def _remove(folder: Path, even_if_in_use: bool = False) -> bool:
    try:
        if not even_if_in_use:
            with suppress(FileNotFoundError), _locked(folder / _MANIFEST, fcntl.LOCK_EX | fcntl.LOCK_NB):
                (folder / _MANIFEST).unlink()  # first, so that a kill cannot leave half an entry that looks whole
    except OSError:
        return False
    shutil.rmtree(folder, ignore_errors=True)
    return True
