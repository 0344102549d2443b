"""TrivialAugment and RandAugment on a batch, with torchvision's operations and strengths.

The fourteen operations fall into three families, each of which is one batched call on the images that drew it:
warps, blends, and look-up tables. The host knows which those are, so nothing is read back from the device.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from project.data.transforms.colour import blend
from project.data.windows import Size, sides

WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
TABLES = ("Posterize", "Solarize", "AutoContrast", "Equalize")
OPERATIONS = (*WARPS, *BLENDS, *TABLES, "Identity")
LEVELS = 30
DRAWS = 3


class Strengths(NamedTuple):
    """What the top level of each operation does."""

    shear: float
    shift: float  # pixels
    turn: float  # degrees
    blend: float
    lost_bits: int

    @classmethod
    def of(cls, policy: str, size: int) -> "Strengths":
        return cls(0.99, 32, 135, 0.99, 6) if policy == "trivial" else cls(0.3, size * 150 / 331, 30, 0.9, 4)


def draw(draws: np.ndarray, strengths: Strengths, level: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Each image's operation and its magnitude, at `level` or a random one, from `DRAWS` uniform draws each."""
    operation = (draws[:, 0] * len(OPERATIONS)).astype(int)
    share = (np.floor(draws[:, 1] * (LEVELS + 1)) if level is None else np.full(len(draws), level)) / LEVELS
    tops = np.array([strengths.shear] * 2 + [strengths.shift] * 2 + [strengths.turn] + [strengths.blend] * 4 + [0] * 5)
    magnitude = tops[operation] * share * np.where(draws[:, 2] < 0.5, -1, 1)
    magnitude = np.where(
        operation == OPERATIONS.index("Posterize"), 8 - (share * strengths.lost_bits).round(), magnitude
    )
    return operation, np.where(operation == OPERATIONS.index("Solarize"), 1 - share, magnitude)


def encode(operation: np.ndarray, magnitude: np.ndarray, size: Size) -> list[Any]:
    """Per family, the images that drew it and their parameters, as `apply` takes them."""
    families = []
    for names, parameters in ((WARPS, _warp_matrices), (BLENDS, _blend_weights), (TABLES, _table_settings)):
        first = OPERATIONS.index(names[0])
        rows = np.flatnonzero((operation >= first) & (operation < first + len(names)))
        chosen = np.eye(len(names))[operation[rows] - first]
        families.append([torch.from_numpy(rows), torch.from_numpy(parameters(chosen, magnitude[rows], size)).float()])
    return families


def apply(images: torch.Tensor, families: list[Any]) -> torch.Tensor:
    """Change uint8 images (N, 3, H, W) in place."""
    for function, (rows, parameters) in zip((_warp, _blend, _look_up), families, strict=True):
        if len(rows):
            images[rows] = function(images[rows].contiguous(), parameters).byte()
    return images


def _warp_matrices(chosen: np.ndarray, magnitude: np.ndarray, size: Size) -> np.ndarray:
    """From a place in the result to its source, both in -1..1. Shears keep the top-left corner where it is."""
    shear_x, shear_y, shift_x, shift_y, degrees = (chosen * magnitude[:, None]).T
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    height, width = sides(size)
    x = [cos, (shear_x - sin) * height / width, (shear_x * height - 2 * np.trunc(shift_x)) / width]
    y = [(shear_y + sin) * width / height, cos, (shear_y * width - 2 * np.trunc(shift_y)) / height]
    return np.stack(x + y, axis=1).reshape(-1, 2, 3)


def _warp(images: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images.float(), grid, align_corners=False).round_()


def _blend_weights(chosen: np.ndarray, magnitude: np.ndarray, size: Size) -> np.ndarray:
    """The weights of the image itself, its grey, its mean grey and its smoothed version."""
    return np.column_stack([1 + magnitude, -magnitude[:, None] * chosen[:, 1:]])


def _blend(images: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    images = images / 255
    smooth = images.clone()
    across = images[..., :-2] + images[..., 1:-1] + images[..., 2:]
    smooth[..., 1:-1, 1:-1] = (
        across[:, :, :-2] + across[:, :, 1:-1] + across[:, :, 2:] + 4 * images[..., 1:-1, 1:-1]
    ) / 13
    of_image, of_smooth = weights[:, 0, None, None, None], weights[:, 3, None, None, None]
    return blend(images + smooth * (of_smooth / of_image), weights[:, :3]).mul_(255).round_()


def _table_settings(chosen: np.ndarray, magnitude: np.ndarray, size: Size) -> np.ndarray:
    return np.column_stack([chosen, magnitude])


def _look_up(images: torch.Tensor, settings: torch.Tensor) -> torch.Tensor:
    *chosen, magnitude = settings[..., None, None].unbind(1)  # each (N, 1, 1)
    values = images.flatten(2).long()  # (N, 3, pixels)
    levels = torch.arange(256.0, device=images.device)
    low, high = values.amin(2, keepdim=True), values.amax(2, keepdim=True)
    counts = values.new_zeros(len(images), 3, 256).scatter_add_(2, values, values.new_ones(()).expand_as(values))
    step = (values.shape[2] - counts.gather(2, high)) // 255
    lost = 2 ** (8 - magnitude)
    tables = [
        (levels / lost).floor() * lost,
        torch.where(levels >= 255 * magnitude, 255 - levels, levels),
        torch.where(high > low, (levels - low) * 255 / (high - low).clamp(min=1), levels),
        torch.where(step > 0, (counts.cumsum(2) - counts + step // 2) // step.clamp(min=1), levels),
    ]
    table = sum(weight * table for weight, table in zip(chosen, tables, strict=True))
    return torch.as_tensor(table).clamp(0, 255).byte().gather(2, values).view(images.shape)
