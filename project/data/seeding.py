"""Random numbers that are pure functions of (seed, epoch, sample), so they are the same on any number of devices."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_GLOBAL_GENERATORS = threading.RLock()


def mix(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part."""
    key = repr([part if isinstance(part, str) else int(part) for part in parts])
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little") >> 1


def generator(*parts: int | str) -> np.random.Generator:
    return np.random.default_rng(mix(*parts))


@contextmanager
def global_generators_seeded(seed: int) -> Iterator[None]:
    """For the user's code, which draws from torch's, NumPy's and Python's global generators. They are put back."""
    with _GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        numpy_state, python_state = np.random.get_state(), random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)


def uniform(key: int, indices: np.ndarray, count: int) -> np.ndarray:
    """`count` draws from [0, 1) for each of `indices`, shape (len(indices), count), by SplitMix64."""
    start = _scramble(np.uint64(key) + np.asarray(indices).astype(np.uint64) * _GOLDEN)
    draws = _scramble(start[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    return (draws >> np.uint64(11)) * 2.0**-53


def _scramble(state: np.ndarray) -> np.ndarray:
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def hold_out(count: int, fraction: float, seed: int, strata: np.ndarray | None = None) -> np.ndarray:
    """Mark `fraction` of `count` things, or of each stratum: of two or more, at least one and never all.

    This goes by position, so it suits only things whose order never changes. Files are split by `splits.Splitter`.
    """
    strata = np.zeros(count, np.int64) if strata is None else strata
    order = np.lexsort((uniform(mix(seed, "split"), np.arange(count), 1)[:, 0], strata))
    _, starts, sizes = np.unique(strata[order], return_index=True, return_counts=True)
    quota = np.minimum(np.maximum(np.floor(fraction * sizes + 1e-9), fraction > 0), sizes - 1)
    held = np.zeros(count, bool)
    held[order] = np.arange(count) - np.repeat(starts, sizes) < np.repeat(quota, sizes)
    return held
