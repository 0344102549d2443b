"""Folders derived from the user's data: built once per machine, whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from project.errors import UserError


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "quintet"
    return Path(os.environ.get("QUINTET_CACHE") or default).expanduser().absolute()


def digest(value: object) -> str:
    """A short hash of a value's `repr`, for values made of strings, numbers, tuples, lists and dicts."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def cached(kind: str, identity: object, version: object, build: Callable[[Path], None]) -> Path:
    """Return the folder that `build` filled for this `identity` and `version`, building it if need be.

    `identity` says which thing this is (a path and settings) and `version` what state its source is in. A new
    version replaces the older ones. Of several processes that ask at once, one builds and the others wait.
    """
    home = cache_root() / kind / digest(identity)
    folder = home / digest(version)
    if folder.is_dir():
        return folder
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(home / "lock"):
        if not folder.is_dir():
            for stale in home.iterdir():
                if stale.is_dir():
                    # Renamed first, so that a kill cannot leave half a folder under a valid name.
                    shutil.rmtree(stale.rename(stale.with_suffix(".stale")))
            partial = home / "partial"
            partial.mkdir()
            try:
                build(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def free_space() -> int:
    cache_root().mkdir(parents=True, exist_ok=True)
    return shutil.disk_usage(cache_root()).free


def check_space(size: int, what: object) -> None:
    if size > (free := free_space()):
        raise UserError(
            f"Caching {what} takes about {size / 1e9:.1f} GB, but {cache_root()} has {free / 1e9:.1f} GB free. "
            "Free some space, or set QUINTET_CACHE to a folder on a larger disk."
        )
