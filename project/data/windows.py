"""Which part of an image a view shows, and the plain way to cut it out.

A window is nine integers: the box (`top`, `left`, `height`, `width`) that is cut from the image, the size that
the box is resized to, the corner (`y`, `x`) of the view within that result, and whether the view is mirrored.
Where the view reaches beyond that result, it is padded.
"""

from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
import torch
import torch.nn.functional as F

BOX_START, BOX_SIZE, RESIZED, CORNER, FLIP = slice(0, 2), slice(2, 4), slice(4, 6), slice(6, 8), 8
Size = int | Sequence[int]  # one side, or (height, width)
Interpolation = Literal["bilinear", "bicubic"]

_PADDING = (124, 116, 104)  # ImageNet's mean colour
_TRIES = 10
RANDOM_DRAWS = 2 * _TRIES + 3
_LONGEST = 8  # a centre view ignores what lies beyond this many short sides, so that a thin strip stays small


def sides(size: Size) -> tuple[int, int]:
    return (int(size), int(size)) if isinstance(size, int | np.integer) else (size[0], size[1])


def _windows(*columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), axis=-1).astype(np.int64)


def random_windows(
    height: np.ndarray,
    width: np.ndarray,
    size: Size,
    draws: np.ndarray,
    min_area: float = 0.08,
    flip: float = 0.5,
    frame: tuple[int, int] | None = None,
    max_area: float = 1.0,
) -> np.ndarray:
    """Random resized crops (3/4 to 4/3 of the view's aspect) from `RANDOM_DRAWS` uniform draws each, as torchvision's.

    With a `frame` of (height, width), boxes are drawn as if each image had first been stretched to it.
    """
    tall, wide = (height, width) if frame is None else (np.full_like(height, frame[0]), np.full_like(width, frame[1]))
    area = (min_area + (max_area - min_area) * draws[:, :_TRIES]) * tall[:, None] * wide[:, None]
    shape = sides(size)[1] / sides(size)[0]
    aspect = shape * (4 / 3) ** (2 * draws[:, _TRIES : 2 * _TRIES] - 1)
    heights, widths = np.sqrt(area / aspect).round(), np.sqrt(area * aspect).round()
    fits = (heights >= 1) & (heights <= tall[:, None]) & (widths >= 1) & (widths <= wide[:, None])
    found, first = fits.any(1), (np.arange(len(fits)), fits.argmax(1))
    # Where no try fits, the box is the largest central one of an allowed aspect.
    box_height = np.where(found, heights[first], np.minimum(tall, (wide * 4 / 3 / shape).round()))
    box_width = np.where(found, widths[first], np.minimum(wide, (tall * 4 / 3 * shape).round()))
    box_height = np.maximum((box_height * height / tall).round(), 1)
    box_width = np.maximum((box_width * width / wide).round(), 1)
    top = np.where(found, draws[:, -3] * (height - box_height + 1), (height - box_height) / 2)
    left = np.where(found, draws[:, -2] * (width - box_width + 1), (width - box_width) / 2)
    return _windows(top, left, box_height, box_width, *sides(size), 0, 0, draws[:, -1] < flip)


def centre_windows(
    height: np.ndarray, width: np.ndarray, size: Size, resize: int | None = None, frame: tuple[int, int] | None = None
) -> np.ndarray:
    """The central view after resizing the short side to `resize` (default: `size`), or the image to `frame`."""
    whole, view = np.stack([height, width], axis=1).astype(np.int64), np.array(sides(size))
    # The axis along which the image, for the view's shape, is short.
    axis = (whole[:, 0] * view[1] > whole[:, 1] * view[0]).astype(int)
    short = np.take_along_axis(whole, axis[:, None], 1)
    box = whole if frame else np.minimum(whole, _LONGEST * short * view // view[axis, None])
    target = (resize or view.min()) * view[axis, None] // view.min()
    resized = np.maximum(np.broadcast_to(frame, box.shape) if frame else box * target // short, view)
    start, corner = (whole - box) // 2, ((resized - view) / 2).round()
    return _windows(*start.T, *box.T, *resized.T, *corner.T, 0)


def letterboxed(windows: np.ndarray, size: Size) -> np.ndarray:
    """The same boxes, each whole and unstretched in the middle of its view."""
    view, result = np.array(sides(size)), windows.copy()
    scale = (view / windows[:, BOX_SIZE]).min(1, keepdims=True)
    result[:, RESIZED] = np.maximum((windows[:, BOX_SIZE] * scale).round(), 1)
    result[:, CORNER] = -((view - result[:, RESIZED]) // 2)
    return result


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


def cut(image: np.ndarray, window: np.ndarray, size: Size, interpolation: Interpolation = "bilinear") -> np.ndarray:
    """One view of one image, (height, width, 3), by antialiased resizing."""
    top, left, height, width, resized_height, resized_width, y, x, flip = window.tolist()
    box = image[top : top + height, left : left + width]
    if (height, width) != (resized_height, resized_width):
        planes = torch.from_numpy(np.require(box, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
        planes = F.interpolate(planes, (resized_height, resized_width), mode=interpolation, antialias=True)
        box = planes[0].permute(1, 2, 0).numpy()
    rows, columns = sides(size)
    if resized_height < rows or resized_width < columns:
        view = np.full((rows, columns, 3), _PADDING, np.uint8)
        view[-y : resized_height - y, -x : resized_width - x] = box
    else:
        view = box[y : y + rows, x : x + columns]
    return cv2.flip(view, 1) if flip else view


def centre_view(
    image: np.ndarray,
    size: int,
    resize: int | None = None,
    frame: tuple[int, int] | None = None,
    interpolation: Interpolation = "bilinear",
) -> np.ndarray:
    height, width = np.array(image.shape[:2])[:, None]
    return np.ascontiguousarray(cut(image, centre_windows(height, width, size, resize, frame)[0], size, interpolation))
