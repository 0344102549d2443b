"""Quintet: five vision workloads on one engine. Importing this package loads neither torch nor Hydra."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from project.engine.builder import Run
    from project.engine.devices import Precision

# Otherwise importing albumentations asks the network for a newer release.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")


def build(*overrides: str, config_dir: str | os.PathLike[str] | None = None) -> Run:
    """Return the `(model, data, trainer)` that `python -m project.train *overrides` would build."""
    from project.cli.config import compose
    from project.cli.console import quieten_libraries, show_messages
    from project.engine.builder import build_run

    show_messages()
    quieten_libraries()
    return build_run(compose("train", overrides, config_dir))


def load(
    checkpoint: str | os.PathLike[str], device: str = "auto", precision: Precision = "auto", **changes: Any
) -> Any:
    """Open a checkpoint (or a run folder's best one) as its task's module, ready for `predict`.

    `changes` replace arguments of the module, and supply those that were Python objects, such as a `backbone`.
    """
    from project.engine.checkpoint.loading import load_task

    return load_task(checkpoint, device, precision, **changes)
