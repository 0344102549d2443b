"""What a workload tells the suite. Each has a module here whose `cases(cuda)` returns its cases."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Case:
    name: str
    overrides: list[str]  # of project.train, without data.root
    write: Callable[[Path, int], None]  # fills a folder with a data root of about this many training samples
    count: int  # for the small input; the large one has ten times as many
    inputs: Callable[[Path], list[Path]] | None = None  # the files in that root to predict on
    options: dict[str, Any] = field(
        default_factory=dict
    )  # of `predict_to`, and so its flags; paths start from the root
    target: float | None = None  # training samples a second on an H100
    # A peer's training rate, from (model, data, steps). By default: the same network in an ordinary loop.
    baseline: Callable[[Any, Any, int], float] | None = None
    # Further figures of this workload by name, from (checkpoint, root).
    extras: Callable[[Path, Path], dict[str, float]] | None = None
    many: int = 16  # inputs to predict on at once for the small input, and ten times as many for the large
    ending: str | None = None  # of predict's output; by default the task's usual one
    whole: bool = True  # false for a variant of another case, of which only training on the small input is timed
