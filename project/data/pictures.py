"""Laying out pictures for people to look at. Images are uint8 RGB arrays (H, W, 3)."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from project.files import PathLike, atomic

_GAP, _CAPTION = 4, 16


def from_tensor(images: torch.Tensor) -> np.ndarray:
    """Turn (..., 3, H, W), uint8 or in 0..1, into uint8 (..., H, W, 3)."""
    if images.is_floating_point():
        images = (images.detach().float().clamp(0, 1) * 255).round().byte()
    return images.movedim(-3, -1).cpu().numpy()


def fitted(image: np.ndarray, side: int = 128) -> np.ndarray:
    """Resize so that the long side is `side`. A small image keeps its hard pixels."""
    scale = side / max(image.shape[:2])
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.NEAREST if scale > 1 else None))


def label(text: str, size: tuple[int, int], colour: tuple[int, int, int] = (255, 255, 255)) -> np.ndarray:
    """One line of text on a ground of `size` (width, height)."""
    ground = Image.new("RGB", size, colour)
    ImageDraw.Draw(ground).text((2, (size[1] - _CAPTION) // 2 + 1), text[:200], "black", ImageFont.load_default(12))
    return np.asarray(ground)


def captioned(image: np.ndarray, *lines: str) -> np.ndarray:
    return np.concatenate([image, *(label(line, (image.shape[1], _CAPTION)) for line in lines)])


def grid(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Rows of images of any sizes, on white."""
    height = sum(max(image.shape[0] for image in row) + _GAP for row in rows) + _GAP
    width = max(sum(image.shape[1] + _GAP for image in row) for row in rows) + _GAP
    canvas, top = np.full((height, width, 3), 255, np.uint8), _GAP
    for row in rows:
        left = _GAP
        for image in row:
            canvas[top : top + image.shape[0], left : left + image.shape[1]] = image
            left += image.shape[1] + _GAP
        top += max(image.shape[0] for image in row) + _GAP
    return canvas


def save_image(path: PathLike, image: np.ndarray) -> None:
    with atomic(path) as partial:
        Image.fromarray(image).save(partial)
