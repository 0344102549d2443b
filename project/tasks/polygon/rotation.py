"""The one step of the augmentation that albumentations lacks. It has its own file because that import is slow."""

import math
from typing import Any

import albumentations
import cv2
import numpy as np

from project.tasks.polygon.shapes import apply, shift, zoom


def fitted_rotation(degrees: float, size: int) -> tuple[np.ndarray, int]:
    """The map of pixel indices that turns a square anticlockwise onto a canvas that holds it, and the canvas's side."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
    corners = apply(rotation, np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (size - 1))
    return shift(*-corners.min(0)) @ rotation, math.ceil(np.ptp(corners[:, 0]) + 1)


class RotateToFit(albumentations.DualTransform):
    """Rotate by any angle and shrink to fit, in one resampling. `whole_pixels` rounds vertices as the original does."""

    def __init__(self, whole_pixels: bool = False, p: float = 0.8) -> None:
        super().__init__(p=p)
        self.whole_pixels = whole_pixels

    def get_params(self) -> dict[str, Any]:
        return {"degrees": self.py_random.uniform(-360, 360)}

    def apply(self, img: np.ndarray, degrees: float, **params: Any) -> np.ndarray:
        return cv2.warpAffine(img, self._matrix(degrees, len(img))[:2], img.shape[:2], flags=cv2.INTER_LINEAR)

    def apply_to_keypoints(self, keypoints: np.ndarray, degrees: float, **params: Any) -> np.ndarray:
        size, keypoints = params["shape"][0], keypoints.copy()
        if self.whole_pixels:
            rotation, side = fitted_rotation(degrees, size)
            keypoints[:, :2] = apply(rotation, keypoints[:, :2]).round() * size / side
        else:
            keypoints[:, :2] = apply(self._matrix(degrees, size), keypoints[:, :2])
        return keypoints

    @staticmethod
    def _matrix(degrees: float, size: int) -> np.ndarray:
        rotation, side = fitted_rotation(degrees, size)
        return shift(-0.5, -0.5) @ zoom(size / side, size / side) @ shift(0.5, 0.5) @ rotation
