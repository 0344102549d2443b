"""Shifts, random erasing, Mixup and CutMix on a batch (N, 3, H, W). Boxes are (top, left, bottom, right)."""

import numpy as np
import torch

from project.data.windows import Size, sides
from project.engine.backbones import IMAGENET_MEAN

_TRIES = 10
ERASING_DRAWS = 2 * _TRIES + 3


def shift(images: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Move each image by its (y, x) `offsets`, as a crop from a reflected border does."""
    rows, columns = (
        side - 1 - (side - 1 - (torch.arange(side, device=images.device) + offsets[:, axis, None]).abs()).abs()
        for axis, side in enumerate(images.shape[2:])
    )
    each = torch.arange(len(images), device=images.device)[:, None, None]
    return images.permute(0, 2, 3, 1)[each, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


def erasing_boxes(draws: np.ndarray, size: Size, chance: float) -> np.ndarray:
    """Boxes of 2 to 33% of the area and aspect 0.3 to 3.3, as torchvision's, or empty ones; shape (N, 4)."""
    view = np.array(sides(size))
    area = view.prod() * (0.02 + 0.31 * draws[:, :_TRIES])
    aspect = 0.3 * (3.3 / 0.3) ** draws[:, _TRIES : 2 * _TRIES]
    tries = np.stack([np.sqrt(area * aspect), np.sqrt(area / aspect)], axis=-1).round()  # (N, tries, 2)
    fits = (tries - view).max(axis=-1) < 0
    side = tries[np.arange(len(draws)), fits.argmax(1)] * (fits.any(1) & (draws[:, -1] < chance))[:, None]
    corner = np.floor(draws[:, -3:-1] * (view - side + 1))
    return np.concatenate([corner, corner + side], axis=1)


BOX, MIXUP_WEIGHT, OWN_SHARE = slice(0, 4), 4, 5  # the parts of `draw_mix`'s result


def draw_mix(rng: np.random.Generator, size: Size, mixup: float, cutmix: float) -> np.ndarray:
    """One batch's mix: the CutMix box, the Mixup weight of each image itself, and the share of it that is left."""
    if not mixup and not cutmix:
        return np.array([0, 0, 0, 0, 1, 1.0])
    if not cutmix or (mixup and rng.random() < 0.5):
        share = rng.beta(mixup, mixup)
        return np.array([0, 0, 0, 0, share, share])
    view = np.array(sides(size))
    centre, reach = rng.integers(view), (view * np.sqrt(1 - rng.beta(cutmix, cutmix)) / 2).astype(int)
    box = np.concatenate([np.maximum(centre - reach, 0), np.minimum(centre + reach, view)])
    return np.array([*box, 1, 1 - np.prod(box[2:] - box[:2]) / view.prod()])


def erase_and_mix(images: torch.Tensor, erased: torch.Tensor, mix: torch.Tensor) -> torch.Tensor:
    """Fill each uint8 image's `erased` box with the mean colour, then mix it with the image before. Gives 0..1."""
    fill = torch.stack([mix.new_full((1, 1), value) for value in IMAGENET_MEAN])
    # Planes and arithmetic in place, because a CPU vectorises neither `where` nor a mask over interleaved channels.
    images, blank = images.contiguous() / 255, _inside(erased, *images.shape[2:])
    images = images.mul_(1 - blank).addcmul_(blank, fill)
    weight = (1 - _inside(mix[None, BOX], *images.shape[2:])) * mix[MIXUP_WEIGHT]
    return images.roll(1, 0).mul_(1 - weight).addcmul_(images, weight)


def _inside(boxes: torch.Tensor, height: int, width: int) -> torch.Tensor:
    pixels = torch.arange(max(height, width), device=boxes.device)
    within = ((pixels >= boxes[:, :2, None]) & (pixels < boxes[:, 2:, None])).float()  # (N, 2, S)
    return within[:, None, 0, :height, None] * within[:, None, 1, None, :width]
