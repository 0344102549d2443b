"""From a file's four numbers to xyxy boxes (N, 4), and finding those that cannot be right."""

import logging
from pathlib import Path
from typing import Literal

import numpy as np

from project.errors import UserError
from project.tasks.grounding.annotations.tables import BoxFormat

log = logging.getLogger(__name__)

BoxConvention = BoxFormat | Literal["inclusive"]  # the last is xyxy with the index of the last pixel, not its far edge

_OVERHANG = 0.05  # of the image's side, which is clipped without a word
_MIN_BOXES_TO_JUDGE = 20  # so many boxes do not all fit the wrong convention by chance
_MEANING = {"xywh": "x, y, width, height", "xyxy": "x1, y1, x2, y2"}


def corners(numbers: np.ndarray, form: BoxConvention, whole_pixels: bool = False) -> np.ndarray:
    boxes = np.trunc(numbers) if whole_pixels else numbers.copy()
    if form == "xywh":
        boxes[:, 2:] += boxes[:, :2]
    elif form == "inclusive" and not whole_pixels:
        boxes[:, 2:] += 1
    return boxes


def faults(boxes: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """What is wrong with each box, or `""`. `sides` (N, 2) are the images' widths and heights."""
    low, high, slack = boxes[:, :2], boxes[:, 2:], _OVERHANG * sides
    outside = (low < -slack) | (high > sides + slack) | (low >= sides) | (high <= 0)
    return np.select([(high <= low).any(1), outside.any(1)], ["empty", "off the image"], "")


def check_convention(path: Path, numbers: np.ndarray, sides: np.ndarray, form: BoxFormat, chosen: bool) -> None:
    """Stop if a table's boxes make more sense read another way. `chosen` says that the user named the convention."""
    if len(numbers) and np.abs(numbers).max() <= 1:
        raise UserError(f"The boxes in {path} are all within 0..1, like shares of the image. Give them in pixels.")
    other: BoxFormat = "xyxy" if form == "xywh" else "xywh"
    wrong, otherwise = (int((faults(corners(numbers, each), sides) != "").sum()) for each in (form, other))
    if wrong > max(10 * otherwise, 0.01 * len(numbers)):
        raise UserError(
            f"The boxes in {path} look like {_MEANING[other]}. Read as {_MEANING[form]}, {wrong:,} of "
            f"{len(numbers):,} are empty or off their image, and otherwise {otherwise:,}. Set data.box_format={other}."
        )
    if form == "xywh" and not chosen and not otherwise and len(numbers) >= _MIN_BOXES_TO_JUDGE:
        raise UserError(
            f"The boxes in {path} may be {_MEANING[other]} as well as {_MEANING[form]}: all of them fit both. "
            "Set data.box_format to xyxy or xywh."
        )
