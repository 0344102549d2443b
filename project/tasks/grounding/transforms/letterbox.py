"""Fitting an image into the network's square, and moving xyxy boxes (..., 4) between the two."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np


class Letterbox(NamedTuple):
    """An image of `height` by `width`, centred in a square of `size`, or with `stretch` filling it.

    `whole_pixels` is the original's arithmetic: a coordinate is a pixel's index, and the offset is half the slack even
    where the padding cannot be. Otherwise coordinates are pixel edges, and the mapping is exact.
    """

    height: int
    width: int
    size: int
    whole_pixels: bool = False
    stretch: bool = False

    @classmethod
    def of(cls, height: int, width: int, facts: Mapping[str, Any]) -> "Letterbox":
        """As the model with these `facts` takes its images."""
        return cls(height, width, facts["image_size"], facts["whole_pixels"], facts.get("stretch", False))

    @property
    def inner(self) -> tuple[int, int]:
        """The width and height of the resized image."""
        if self.stretch:
            return self.size, self.size
        ratio = self.size / max(self.height, self.width)
        return max(1, round(ratio * self.width)), max(1, round(ratio * self.height))

    def resize(self, image: np.ndarray) -> np.ndarray:
        return cv2.resize(image, self.inner, interpolation=cv2.INTER_AREA)

    def pad(self, resized: np.ndarray, fill: Sequence[float]) -> np.ndarray:
        across, down = (self.size - length for length in self.inner)
        margins = down // 2, down - down // 2, across // 2, across - across // 2
        return cv2.copyMakeBorder(resized, *margins, cv2.BORDER_CONSTANT, value=tuple(fill))

    def mirror(self, box: np.ndarray) -> np.ndarray:
        """The box in the mirrored image."""
        edge = self.width - self.whole_pixels
        return np.array([edge - box[2], box[1], edge - box[0], box[3]])

    def to_input(self, boxes: np.ndarray) -> np.ndarray:
        scale, shift = self._mapping()
        boxes = boxes * scale + shift
        return np.trunc(boxes) if self.whole_pixels else boxes

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """Map back, and clip to the image."""
        scale, shift = self._mapping()
        return ((boxes - shift) / scale).clip(0, np.array(2 * (self.width, self.height)) - self.whole_pixels)

    def _mapping(self) -> tuple[np.ndarray | float, np.ndarray]:
        inner = np.array(2 * self.inner)
        if self.whole_pixels:
            return self.size / max(self.height, self.width), (self.size - inner) / 2
        return inner / (2 * (self.width, self.height)), (self.size - inner) // 2
