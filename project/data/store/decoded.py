"""Decoded images, kept in memory that a process shares with its forked workers."""

import mmap
from collections.abc import Callable

import numpy as np


class DecodedCache:
    """A slot for each image, which is filled on first use. Slot `i` is `pixels[starts[i] : starts[i + 1]]`."""

    def __init__(self, starts: np.ndarray) -> None:
        self.starts = starts
        # Anonymous maps take memory only as they fill, and forked workers share them.
        self.pixels = np.frombuffer(mmap.mmap(-1, int(starts[-1])), np.uint8)
        self._filled = np.frombuffer(mmap.mmap(-1, len(starts) - 1), np.uint8)

    def get(self, row: int, height: int, width: int, decode: Callable[[int], np.ndarray]) -> np.ndarray:
        """The kept result of `decode(row)`, uint8 (height, width, 3). Do not write to it."""
        slot = self.pixels[self.starts[row] : self.starts[row + 1]]
        image = slot[: 3 * int(height) * int(width)].reshape(height, width, 3)
        if not self._filled[row]:
            image[:] = decode(row)
            self._filled[row] = 1
        return image
