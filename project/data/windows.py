"""Which part of an image a square view shows, and the plain way to cut it out.

A window is nine integers: the box (`top`, `left`, `height`, `width`) that is cut from the image, the size that
the box is resized to, the corner (`y`, `x`) of the view within that result, and whether the view is mirrored.
"""

import cv2
import numpy as np
import torch
import torch.nn.functional as F

BOX_START, BOX_SIZE, RESIZED, CORNER, FLIP = slice(0, 2), slice(2, 4), slice(4, 6), slice(6, 8), 8
_TRIES = 10
RANDOM_DRAWS = 2 * _TRIES + 3
_LONGEST = 8  # a centre view ignores what lies beyond this many short sides, so that a thin strip stays small


def _windows(*columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), axis=-1).astype(np.int64)


def random_windows(
    height: np.ndarray,
    width: np.ndarray,
    size: int,
    draws: np.ndarray,
    min_area: float = 0.08,
    flip: float = 0.5,
    frame: tuple[int, int] | None = None,
) -> np.ndarray:
    """Random resized crops (aspect 3/4 to 4/3) from `RANDOM_DRAWS` uniform draws each, distributed as torchvision's.

    With a `frame` of (height, width), boxes are drawn as if each image had first been stretched to it.
    """
    tall, wide = (height, width) if frame is None else (np.full_like(height, frame[0]), np.full_like(width, frame[1]))
    area = (min_area + (1 - min_area) * draws[:, :_TRIES]) * tall[:, None] * wide[:, None]
    aspect = (4 / 3) ** (2 * draws[:, _TRIES : 2 * _TRIES] - 1)
    heights, widths = np.sqrt(area / aspect).round(), np.sqrt(area * aspect).round()
    fits = (heights >= 1) & (heights <= tall[:, None]) & (widths >= 1) & (widths <= wide[:, None])
    found, first = fits.any(1), (np.arange(len(fits)), fits.argmax(1))
    # Where no try fits, the box is the largest central one of an allowed aspect.
    box_height = np.where(found, heights[first], np.minimum(tall, (wide * 4 / 3).round()))
    box_width = np.where(found, widths[first], np.minimum(wide, (tall * 4 / 3).round()))
    box_height = np.maximum((box_height * height / tall).round(), 1)
    box_width = np.maximum((box_width * width / wide).round(), 1)
    top = np.where(found, draws[:, -3] * (height - box_height + 1), (height - box_height) / 2)
    left = np.where(found, draws[:, -2] * (width - box_width + 1), (width - box_width) / 2)
    return _windows(top, left, box_height, box_width, size, size, 0, 0, draws[:, -1] < flip)


def centre_windows(
    height: np.ndarray, width: np.ndarray, size: int, resize: int | None = None, frame: tuple[int, int] | None = None
) -> np.ndarray:
    """The central view after resizing the short side to `resize` (default: `size`), or the image to `frame`."""
    sides = np.stack([height, width], axis=1).astype(np.int64)
    short = sides.min(1, keepdims=True)
    box = sides if frame else np.minimum(sides, _LONGEST * short)
    resized = np.maximum(np.broadcast_to(frame, box.shape) if frame else box * (resize or size) // short, size)
    start, corner = (sides - box) // 2, ((resized - size) / 2).round()
    return _windows(*start.T, *box.T, *resized.T, *corner.T, 0)


def shrinkage(windows: np.ndarray) -> np.ndarray:
    """How many image pixels make one view pixel, along the axis where that is most."""
    return (windows[:, BOX_SIZE] / windows[:, RESIZED]).max(1)


def reduction(windows: np.ndarray) -> int:
    """The largest of 1, 2, 4 and 8 by which an image can shrink and still have two pixels for each of every view's."""
    spare = (windows[:, BOX_SIZE] / windows[:, RESIZED]).min() / 2
    return max(factor for factor in (1, 2, 4, 8) if factor <= max(spare, 1))


def reduced(windows: np.ndarray, factor: int) -> np.ndarray:
    """The same windows, to within a quarter of a view's pixel, on an image that is `factor` times smaller."""
    start, end = (
        (edge + factor // 2) // factor for edge in (windows[:, BOX_START], windows[:, BOX_START] + windows[:, BOX_SIZE])
    )
    return np.concatenate([start, end - start, windows[:, RESIZED.start :]], axis=1)


def cut(image: np.ndarray, window: np.ndarray, size: int) -> np.ndarray:
    """One view of one image, (size, size, 3), by antialiased bilinear resizing."""
    top, left, height, width, resized_height, resized_width, y, x, flip = window.tolist()
    box = image[top : top + height, left : left + width]
    if (height, width) != (resized_height, resized_width):
        planes = torch.from_numpy(np.require(box, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        planes = F.interpolate(planes, (resized_height, resized_width), mode="bilinear", antialias=True)
        box = planes[0].permute(1, 2, 0).numpy()
    view = box[y : y + size, x : x + size]
    return cv2.flip(view, 1) if flip else view


def centre_view(
    image: np.ndarray, size: int, resize: int | None = None, frame: tuple[int, int] | None = None
) -> np.ndarray:
    height, width = np.array(image.shape[:2])[:, None]
    return np.ascontiguousarray(cut(image, centre_windows(height, width, size, resize, frame)[0], size))
