"""Batches from the user's own `DataLoader` or `Dataset`, as dictionaries with a task's names for their parts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from project.data.datasets import named_parts
from project.data.samples import Batch
from project.errors import UserError


@dataclass
class UserBatches:
    """All of the user's batches, for building a network from. `dataset` is what they come from, if that is known."""

    loader: Iterable[Any]
    keys: Sequence[str]
    dataset: Any = None

    def __post_init__(self) -> None:
        if isinstance(self.loader, Mapping) or not isinstance(self.loader, Iterable):
            raise UserError("Give one DataLoader to build the network from, or build it first with `model.create`.")

    def __iter__(self) -> Iterator[Batch]:
        return (named_parts(batch, self.keys) for batch in self.loader)

    @cached_property
    def first(self) -> Batch:
        for batch in self:
            return batch
        raise UserError("The DataLoader has no batches.")

    def dataset_attribute(self, name: str) -> Any:
        """An attribute such as `classes`, also from under a `Subset`. `None` if there is none."""
        dataset = self.dataset
        while not hasattr(dataset, name) and hasattr(dataset, "dataset"):
            dataset = dataset.dataset
        return getattr(dataset, name, None)


def require_parts(batch: Batch, *names: str) -> None:
    if missing := [name for name in names if name not in batch]:
        raise UserError(f"A batch needs {', '.join(names)}, as a tuple or a dict. This one has no {missing[0]}.")


def check_images(images: Any, channels: int = 3, normalised: bool = False) -> None:
    """Refuse images that the model would misread. Unless they may be `normalised`, this reads from the device."""
    if not isinstance(images, torch.Tensor) or images.ndim != 4 or images.shape[1] != channels:
        found = f"has the shape {tuple(images.shape)}" if hasattr(images, "shape") else "is not one tensor"
        raise UserError(f"A batch's image must be a tensor (N, {channels}, H, W) of one size, and this one {found}.")
    if images.is_floating_point() and not normalised and not -0.1 <= images.min() <= images.max() <= 1.1:
        raise UserError(
            f"The images' values range from {images.min():.3g} to {images.max():.3g}, and the model normalises its own "
            "input. Give uint8 or 0..1, or build the model with mean=(0, 0, 0) and std=(1, 1, 1)."
        )


def sample_indices(loader: Any, seen: int, count: int, rank: int, world: int) -> tuple[np.ndarray, int]:
    """Number this rank's next `count` samples, after `seen` of them, and say how many at their end are repeats."""
    indices = np.arange(seen, seen + count) * world + rank
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        return indices, int(np.count_nonzero(indices >= len(sampler.dataset)))  # type: ignore[arg-type]
    return indices, 0
