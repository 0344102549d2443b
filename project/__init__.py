"""Quintet: five vision workloads on one engine. Importing this package loads neither torch nor Hydra."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from project.engine.builder import Run

# Otherwise importing albumentations asks the network for a newer release.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


def build(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> Run:
    """Return the `(model, data, trainer)` that `python -m project.train *overrides` would build."""
    from project.engine.builder import build_run
    from project.engine.config import compose

    return build_run(compose("train", overrides, config_dir))


def load(checkpoint: str | os.PathLike[str], device: str = "auto") -> Any:
    """Open a checkpoint (or a run folder's best one) as its task's module, ready for `predict`."""
    from project.engine.loading import load_task

    return load_task(checkpoint, device)
