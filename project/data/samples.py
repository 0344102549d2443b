"""What a task's data provides to the loader, and which samples make up each batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from project.data import seeding
from project.data.threads import start_map

Batch = dict[str, Any]

VALIDATION_EPOCH = -1  # validation draws the same numbers every time


@dataclass(frozen=True)
class Request:
    """The samples of one batch on one device, with all that their randomness may depend on."""

    indices: np.ndarray
    seed: int = 0
    epoch: int = VALIDATION_EPOCH
    batch: int = 0  # the batch's number in its epoch
    padding: bool = False  # a repeat, which evens out the devices
    threads: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    compiled: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Request):
            return NotImplemented
        same_settings = vars(self) | {"indices": None} == vars(other) | {"indices": None}
        return same_settings and np.array_equal(self.indices, other.indices)

    def uniform(self, purpose: str, count: int) -> np.ndarray:
        """`count` draws from [0, 1) per sample. Each `purpose` has a stream of its own."""
        return seeding.uniform(seeding.mix(self.seed, self.epoch, purpose), self.indices, count)

    def sample_seed(self, index: int, purpose: str = "") -> int:
        return seeding.mix(self.seed, self.epoch, index, purpose)

    def map[R](self, function: Callable[[int], R]) -> list[R]:
        """Apply `function` to each index, on this request's threads."""
        return start_map(function, self.indices.tolist(), self.threads)()


class Deferred:
    """A part of a batch that a threaded `load` leaves unfinished, so that the next batch can be started.

    The loader replaces it by `result()`, which may use the device, and may run beside that of other batches.
    """

    def __init__(self, result: Callable[[], Batch]) -> None:
        self.result = result


class Samples(ABC):
    """One split of a task's data.

    `load` runs ahead of the step: in worker processes, or, if `threaded`, in one feeder thread that may also use
    `request.device`. It may run before the previous epoch has ended, so its result must follow from the request
    alone, and it must not touch a global random generator. Tensors in its result are moved to the device; arrays,
    lists and numbers stay on the host. `finish` then runs on the training thread.
    """

    @property
    def threaded(self) -> bool:
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load(self, request: Request) -> Batch: ...

    def finish(self, batch: Batch, request: Request) -> Batch:
        return batch


def stack(samples: Sequence[Mapping[str, Any]]) -> Batch:
    """Collate samples: arrays and numbers of one shape become a tensor, and anything else a list."""
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {
        key: torch.from_numpy(np.stack(values)) if isinstance(values[0], np.ndarray | np.number | int) else values
        for key, values in columns.items()
    }


def training_batches(count: int, batch_size: int, seed: int, epoch: int, rank: int, world: int) -> np.ndarray:
    """One device's share of an epoch, shape (batches, batch_size / world). The last partial batch is dropped."""
    order = seeding.generator(seed, epoch, "order").permutation(count)
    return order[: count - count % batch_size].reshape(-1, world, batch_size // world)[:, rank]


def validation_batches(count: int, batch_size: int, rank: int, world: int) -> list[tuple[np.ndarray, bool]]:
    """One device's share of a split, as (indices, whether they are padding).

    Whole batches are dealt out in turn, so a sample has the same batch-mates on any number of devices. A device
    that comes up short repeats the last batch; the repeats are dropped by index when the results are gathered.
    """
    batches = [np.arange(start, min(start + batch_size, count)) for start in range(0, count, batch_size)]
    return ([(batch, False) for batch in batches] + [(batches[-1], True)] * (-len(batches) % world))[rank::world]
