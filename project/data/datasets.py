"""The user's own torch `Dataset` as samples, which gives it the same order, sharding and resuming as files have."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from project.data.decode import to_rgb
from project.data.samples import Batch, Request, Samples
from project.data.seeding import global_generators_seeded


def named_parts(sample: Any, keys: Sequence[str]) -> dict[str, Any]:
    """A sample or a batch as a dictionary. A tuple's parts get `keys` in order, and a lone value the first."""
    if isinstance(sample, Mapping):
        return dict(sample)
    return dict(zip(keys, sample if isinstance(sample, tuple | list) else [sample], strict=False))


@dataclass
class DatasetSamples(Samples):
    """The items `rows` of `dataset`. Each is read with the global random generators seeded for it."""

    dataset: Any
    rows: np.ndarray
    keys: Sequence[str]

    def __len__(self) -> int:
        return len(self.rows)

    def load(self, request: Request) -> Batch:
        samples = []
        for index in request.indices.tolist():
            with global_generators_seeded(request.sample_seed(index)):
                samples.append(named_parts(self.dataset[int(self.rows[index])], self.keys))
        return {key: _collate([sample[key] for sample in samples]) for key in samples[0]}


def _collate(values: list[Any]) -> Any:
    """Stack what has one shape. Text, geometries and parts of different sizes stay in a list."""
    if isinstance(values[0], Image.Image):
        values = [to_rgb(image).transpose(2, 0, 1) for image in values]
    if isinstance(values[0], tuple | list) and values[0] and all(isinstance(p, int | float) for p in values[0]):
        values = list(map(np.array, values))
    if all(isinstance(value, torch.Tensor | np.number | int | float) or _is_numeric(value) for value in values):
        tensors = [torch.as_tensor(value.copy() if isinstance(value, np.ndarray) else value) for value in values]
        if len({tensor.shape for tensor in tensors}) == 1:
            return torch.stack(tensors)
    return values


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
