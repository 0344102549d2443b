"""The checkpoint file: Lightning's layout, plus one entry that makes it self-contained."""

import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from project.data.formats.pickles import read_tensors
from project.engine.checkpoint.migrations import migrate
from project.errors import UserError
from project.files import PathLike, atomic


def read_state(path: PathLike, *keys: str) -> dict[str, torch.Tensor]:
    """Read another program's weights, from under the first of `keys` that the file has, without DDP's prefix."""
    return weights_of(read_tensors(path), path, *keys)


def weights_of(state: Any, path: PathLike, *keys: str) -> dict[str, torch.Tensor]:
    if isinstance(state, Mapping):
        state = next((state[key] for key in keys if key in state), state)
    if not isinstance(state, Mapping) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise UserError(f"{path} does not hold this network's weights. Check the file and the task.")
    return {str(name).removeprefix("module.").removeprefix("_orig_mod."): tensor for name, tensor in state.items()}


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Read one of our checkpoints. A run folder stands for its best one."""
    file = Path(path).expanduser()
    if file.is_dir():
        found = [file / name for name in ("checkpoints/best.ckpt", "checkpoints/last.ckpt", "best.ckpt", "last.ckpt")]
        if not any(map(Path.exists, found)):
            raise UserError(f"{file} is a folder without checkpoints/best.ckpt or last.ckpt. Give a .ckpt file.")
        file = next(filter(Path.exists, found))
    checkpoint = read_tensors(file, "a checkpoint", lazily=True)
    migrate(checkpoint, file)
    return checkpoint


def write_checkpoint(checkpoint: Mapping[str, Any], path: PathLike) -> None:
    try:
        with atomic(path) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
    except (OSError, RuntimeError) as error:
        # torch hides the system's error behind one of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        cure = "Free some space" if cause.errno in (errno.ENOSPC, errno.EDQUOT) else "Put that right"
        raise UserError(
            f"Cannot save {path}: {cause.strerror}. The previous file is untouched. {cure}, and run the command again."
        ) from error


class AtomicIO(TorchCheckpointIO):
    """Lightning stages a save in the temporary folder, from where the move can be a copy that a kill cuts short."""

    failure: str | None = None  # of the last save. Raising it would leave the other ranks in Lightning's barrier.

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.failure = None
        try:
            write_checkpoint(checkpoint, path)
        except UserError as error:
            self.failure = str(error)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_tensors(path, "a checkpoint")
