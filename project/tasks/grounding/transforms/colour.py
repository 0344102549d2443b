"""LBYL-Net's colour jitter and lighting noise. Nothing is clipped, so any order of the steps is one linear map."""

import numpy as np
import torch
from scipy.special import ndtri

DRAWS = 9
# The principal axes of natural colours (rows: red, green, blue), each scaled by its eigenvalue.
_LIGHTING = np.array(
    [
        [-0.56089297, 0.71832671, 0.41158938],
        [-0.5832747, 0.00994535, -0.81221408],
        [-0.58752847, -0.69563484, 0.41340352],
    ]
) * [0.2141788, 0.01817699, 0.00341571]


def colour_maps(factors: np.ndarray, order: np.ndarray, noise: np.ndarray) -> torch.Tensor:
    """Per image, (N, 6): the weights of itself, of its mean grey level and of its grey version, and an RGB offset.

    `factors` (N, 3) are for brightness, contrast and saturation, and `order` (N, 3) lists those steps as they run.
    """
    images = np.arange(len(factors))
    weights = np.zeros((len(factors), 3))
    weights[:, 0] = 1
    for step in order.T:
        factor = factors[images, step]
        weights *= factor[:, None]
        weights[images, step] += (1 - factor) * (step > 0)
    return torch.from_numpy(np.column_stack([weights, noise @ _LIGHTING.T])).float()


def random_colour_maps(draws: np.ndarray, jitter: float, lighting: float) -> torch.Tensor:
    """From `DRAWS` uniform draws per image."""
    noise = lighting * ndtri(draws[:, 6:].clip(min=1e-12))
    return colour_maps(1 + jitter * (2 * draws[:, :3] - 1), draws[:, 3:6].argsort(1), noise)


def recolour(images: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    """Apply `colour_maps` to RGB images (N, 3, H, W) in 0..255, giving floats around 0..1."""
    images = images / 255
    of_pixel, of_mean, of_grey, offset = maps[..., None, None].split([1, 1, 1, 3], 1)
    grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    return of_pixel * images + (of_grey * grey + of_mean * grey.mean((2, 3), keepdim=True)) + offset
