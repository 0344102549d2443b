"""From a file's four numbers to xyxy boxes (N, 4), and finding those that cannot be right."""

from pathlib import Path
from typing import Literal

import numpy as np

from project.errors import UserError
from project.tasks.grounding.annotations.tables import BoxFormat, BoxUnits, Table

BoxConvention = BoxFormat | Literal["inclusive"]  # the last is xyxy with the index of the last pixel, not its far edge

_OVERHANG = 0.05  # of the image's side, which is clipped without a word
_MIN_BOXES_TO_JUDGE = 20  # so many boxes do not all fit the wrong convention by chance
_UNLIKELY = 0.05
_MEANING = {"xywh": "x, y, width, height", "xyxy": "x1, y1, x2, y2"}


def corners(numbers: np.ndarray, form: BoxConvention, whole_pixels: bool = False) -> np.ndarray:
    boxes = np.trunc(numbers) if whole_pixels else numbers.copy()
    if form == "cxcywh":
        boxes[:, :2] -= boxes[:, 2:] / 2
    if form in ("xywh", "cxcywh"):
        boxes[:, 2:] += boxes[:, :2]
    elif form == "inclusive" and not whole_pixels:
        boxes[:, 2:] += 1
    return boxes


def faults(boxes: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """What is wrong with each box, or `""`. `sides` (N, 2) are the images' widths and heights."""
    low, high, slack = boxes[:, :2], boxes[:, 2:], _OVERHANG * sides
    outside = (low < -slack) | (high > sides + slack) | (low >= sides) | (high <= 0)
    return np.select([(high <= low).any(1), outside.any(1)], ["empty", "off the image"], "")


def pixel_boxes(
    table: Table, sides: np.ndarray, form: BoxFormat | None, units: BoxUnits | None, whole_pixels: bool
) -> np.ndarray:
    """A table's xyxy boxes in its images of `sides`, which are zero where unreadable. The user may name their form."""
    numbers, readable = np.array([entry.numbers for entry in table.expressions], np.float64), sides.all(1)
    form, units = (table.form, table.units) if table.units else (form or table.form, units)
    for entry, actual in zip(table.expressions, sides.tolist(), strict=True):
        if entry.sides and all(actual) and list(entry.sides) != actual:
            raise UserError(
                f"{entry.location} is for an image of {entry.sides[0]:g} x {entry.sides[1]:g}, but {entry.image} is "
                f"{actual[0]} x {actual[1]}. Use the labelled images. If EXIF turns them, set data.exif=false."
            )
    if units is None and readable.any():
        locations = [table.expressions[index].location for index in np.flatnonzero(readable)]
        _check_pixels(table.path, numbers[readable], sides[readable], locations)
    elif units in ("shares", "percent"):
        if form is None:
            raise UserError(f"Boxes in {units} come in several forms. Set data.box_format to xyxy, xywh or cxcywh.")
        numbers = (numbers * np.tile(sides, 2) / (100 if units == "percent" else 1)).round(6)
    if form != "cxcywh" and not table.units:
        _check_convention(table.path, numbers[readable], sides[readable], form or "xywh", form is not None)
    return corners(numbers, form or "xywh", whole_pixels)


def _check_pixels(path: Path, numbers: np.ndarray, sides: np.ndarray, locations: list[str]) -> None:
    """Stop if numbers that are taken for pixels look like shares or percent."""
    cure = "Set data.box_units={}, or data.box_units=pixels if they are pixels after all."
    tiny = np.abs(numbers).max(1) <= 1 + _OVERHANG
    if tiny.mean() > 0.5:
        raise UserError(f"The boxes in {path} are within 0..1, like shares of the image. {cure.format('shares')}")
    if (fractional := tiny & (numbers % 1).any(1)).any():
        raise UserError(f"{locations[fractional.argmax()]}: the box is within 0..1, unlike the others. Give pixels.")
    # In pixels, each box of a large image has only a small chance to lie within its first hundred.
    distinct = np.unique(np.column_stack([numbers, sides]), axis=0)
    within = np.abs(distinct[:, :4]).max(1) <= 100 * (1 + _OVERHANG)
    chances = (100 / distinct[:, 4:]).clip(max=1).prod(1)
    if within.all() and np.log(chances).sum() < np.log(_UNLIKELY):
        raise UserError(f"The boxes in {path} are within 0..100, like percent of the image. {cure.format('percent')}")


def _check_convention(path: Path, numbers: np.ndarray, sides: np.ndarray, form: BoxFormat, chosen: bool) -> None:
    """Stop if a table's boxes make more sense read another way. `chosen` says that the user named the convention."""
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
