"""LBYL-Net's affine warp, as an albumentations transform of a square `image` and its one xyxy `box`."""

import math
from collections.abc import Sequence
from typing import Any

import albumentations
import cv2
import numpy as np

# Rotation in degrees, scale, two shifts as shares of the side, and two shears in degrees.
_RANGES = ((-5, 5), (0.9, 1.1), (-0.1, 0.1), (-0.1, 0.1), (-2, 2), (-2, 2))


def warp_matrix(
    size: int, angle: float, scale: float, x: float, y: float, shear_x: float, shear_y: float
) -> np.ndarray:
    """Rotate about the centre, shift, then shear. The units are those of `_RANGES`, and the result is (2, 3)."""
    matrix = cv2.getRotationMatrix2D((size / 2, size / 2), angle, scale)
    matrix[:, 2] += x * size, y * size
    return np.array([[1, math.tan(math.radians(shear_x))], [math.tan(math.radians(shear_y)), 1]]) @ matrix


def warp_box(box: np.ndarray, matrix: np.ndarray, angle: float, size: int) -> np.ndarray:
    """Bound the warped corners. Objects seldom reach their box's corners, so the result is shrunk a little."""
    turn = math.radians(angle)
    centre = matrix[:, :2] @ (box[:2] + box[2:]) / 2 + matrix[:, 2]
    half = np.abs(matrix[:, :2]) @ (box[2:] - box[:2]) / 2 * math.sqrt(max(abs(math.sin(turn)), abs(math.cos(turn))))
    return np.concatenate([centre - half, centre + half]).clip(0, size)


class Warp(albumentations.BasicTransform):
    """A draw that leaves no corner of the box in view is dropped."""

    def __init__(self, fill: Sequence[int], whole_pixels: bool = False, p: float = 1.0) -> None:
        super().__init__(p=p)
        self.fill, self.whole_pixels = tuple(fill), whole_pixels

    @property
    def targets(self) -> dict[str, Any]:
        # The box is a target of its own, because `bboxes` would round it to float32 shares of the image.
        return {"image": self.apply, "box": self.apply_to_box}

    def get_params_dependent_on_data(self, params: dict[str, Any], data: dict[str, Any]) -> dict[str, Any]:
        size, draws = len(data["image"]), [self.py_random.uniform(*limits) for limits in _RANGES]
        matrix = warp_matrix(size, *draws)
        box = warp_box(data["box"], matrix, draws[0], size)
        x1, y1, x2, y2 = box = np.trunc(box) if self.whole_pixels else box
        kept = (0 < x1 < size - 1 or 0 < x2 < size - 1) and (0 < y1 < size - 1 or 0 < y2 < size - 1)
        return {"matrix": matrix, "warped": box} if kept else {"matrix": None, "warped": data["box"]}

    def apply(self, image: np.ndarray, matrix: np.ndarray | None, **params: Any) -> np.ndarray:
        return image if matrix is None else cv2.warpAffine(image, matrix, image.shape[:2], borderValue=self.fill)

    def apply_to_box(self, box: np.ndarray, warped: np.ndarray, **params: Any) -> np.ndarray:
        return warped
