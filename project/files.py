"""Writing files so that a kill or a full disk never leaves half of one."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from project.errors import UserError

PathLike = str | os.PathLike[str]

# Held as a lock by the run that writes a folder. Scans pass over folders that have one.
RUN_MARKER = ".quintet-run"
_JSON_ESCAPES = "backslashreplace"  # a file name that is not UTF-8 gets escapes, which Python reads back as that name

_keeps_existing = False


@contextmanager
def keeping_existing_files(keep: bool = True) -> Iterator[None]:
    """Have `atomic`, through which all outputs are written, refuse to replace a file."""
    global _keeps_existing
    earlier, _keeps_existing = _keeps_existing, keep
    try:
        yield
    finally:
        _keeps_existing = earlier


def refuse_existing(path: Path) -> None:
    """The check that `atomic` will make, for an output that is written only after long work."""
    if _keeps_existing and path.exists():
        raise UserError(f"{path} exists. Choose another name or folder, or add --overwrite.")


def absolute(path: PathLike) -> str:
    """A path as configs and checkpoints keep it, so that it holds from any working folder."""
    return os.path.abspath(os.path.expanduser(path))


@contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with its ending, and move it over `path` once the block succeeds."""
    target = Path(path)
    refuse_existing(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{target.name}")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_arrays(path: PathLike, arrays: Mapping[str, Any], compressed: bool = False) -> None:
    """Write an .npz file under exactly this name."""
    import numpy as np

    with atomic(path) as partial, partial.open("wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **arrays)


def write_json(path: PathLike, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", "utf-8", _JSON_ESCAPES)


def write_json_lines(path: PathLike, values: Iterator[Any] | list[Any]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors=_JSON_ESCAPES) as file:
        file.writelines(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
