"""Disparity maps, float32 (H, W) and larger where nearer: finding, reading and preparing them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import cv2
import numpy as np
from scipy import ndimage

from project.data.decode import MAX_PIXELS, Kind, inspect, upright
from project.data.scan import ending
from project.errors import UserError

STEREO_MAP = "disparity_left"
MAP_ENDINGS = frozenset({".png", ".npy", ".pfm", ".tif", ".tiff", ".pgm", ".jpg", ".jpeg", ".webp"})
_EDGE = 0.03  # a slope, by Sobel's measure, in a map that spans 0..1
_LOSSY_TINT = 2  # grey levels by which lossy compression makes the channels of a grey picture differ

Size = tuple[int, int]  # height, width


class MapError(ValueError):
    """Why a file is no disparity map."""


class MapFolder(NamedTuple):
    """A folder's maps by their stems, in any letter case and however their accents are stored."""

    files: dict[str, list[Path]]

    @classmethod
    def of(cls, root: Path, names: Iterable[str]) -> "MapFolder":
        files: dict[str, list[Path]] = {}
        for name in names:
            files.setdefault(_folded(os.path.splitext(name)[0]), []).append(root / name)
        return cls(files)

    def find(self, photo: str) -> Path | None:
        """The map for a photo's relative name, which may have kept the photo's ending, as in `a.jpg.png`."""
        stem = os.path.splitext(photo)[0]
        found = self.files.get(_folded(photo)) or self.files.get(_folded(stem), [])
        if len(found) > 1:
            exact = [path for path in found if path.as_posix().removesuffix(path.suffix).endswith(f"/{stem}")]
            if len(exact) != 1:
                raise UserError(f"{found[0]} and {found[1]} could both be the map of {photo}. Remove one.")
            return exact[0]
        return found[0] if found else None


def _folded(name: str) -> str:
    return normalize("NFC", name).casefold()


def read_values(path: Path) -> np.ndarray:
    """A file's one channel, in its own units. A stereo pair's map has 0 where it is unknown, which becomes NaN."""
    values = _stored_values(path)
    return np.where(values > 0, values, np.float32("nan")) if path.stem.lower() == STEREO_MAP else values


def _stored_values(path: Path) -> np.ndarray:
    if ending(path.name) == ".npy":
        try:
            mapped = np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise MapError("not a whole .npy file of numbers") from error
        return one_channel(mapped)
    data = path.read_bytes()
    header = None if ending(path.name) == ".pfm" else inspect(data)
    if header and header.kind in (Kind.UNREADABLE, Kind.TRUNCATED_JPEG):
        raise MapError(header.problem or "truncated")
    try:
        # OpenCV, because Pillow would cut three 16-bit channels down to 8 bits.
        values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        values = None
    if values is None:
        raise MapError("damaged, or not a disparity map")
    return one_channel(upright(values, header.orientation if header else 1))


def one_channel(values: np.ndarray) -> np.ndarray:
    while values.ndim > 2 and values.shape[0] == 1:
        values = values[0]
    shaped = values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (1, 3, 4))
    if not shaped or not values.size or values.dtype.kind not in "uif":
        raise MapError(f"{values.dtype} of shape {values.shape}, where a map is numbers of shape (height, width)")
    if values.shape[0] * values.shape[1] > MAX_PIXELS:
        raise MapError(f"over {MAX_PIXELS // 10**6} megapixels; shrink it")
    if values.ndim == 3:
        channels = values[..., :3].astype(np.float32)
        tint = np.ptp(channels, axis=2) if values.dtype == np.uint8 else None
        if tint is not None and tint.mean() <= _LOSSY_TINT and tint.max() <= 8 * _LOSSY_TINT:
            values = channels.mean(2)
        elif np.array_equal(channels, channels[..., :1].repeat(channels.shape[2], 2), equal_nan=True):
            values = values[..., 0]
        else:
            raise MapError("in colour, which shows depth but does not measure it; save the grey values")
    return np.array(values, np.float32)


def to_disparity(values: np.ndarray, depth: bool = False) -> np.ndarray:
    """Invert `values` if they are `depth`. Gaps (NaN, a depth of 0, an infinite disparity) take the nearest value."""
    if depth:
        with np.errstate(divide="ignore", over="ignore"):
            values = np.where(values > 0, 1 / values, np.float32("nan"))
    known = np.isfinite(values)
    if not known.any():
        raise MapError("without any finite value" + " above 0" * depth)
    return values if known.all() else values[nearest(known)]


def check_upright(shape: Size, photo: Size) -> None:
    """A map may have any size, but one with the photo's sides exchanged was made before the photo was turned."""
    aspect, wanted = np.log(shape[1] / shape[0]), np.log(photo[1] / photo[0])
    if abs(aspect + wanted) < 0.05 < abs(aspect - wanted) / 2:
        raise MapError(f"{shape[1]} x {shape[0]}, but its photo is {photo[1]} x {photo[0]} when upright; turn the map")


def nearest(known: np.ndarray) -> tuple[np.ndarray, ...]:
    """The row and column of each pixel's nearest `known` one."""
    return tuple(ndimage.distance_transform_edt(~known, return_distances=False, return_indices=True))


def resized(values: np.ndarray, size: Size, antialias: bool = True) -> np.ndarray:
    if values.shape[:2] == size:
        return values
    shrinks = antialias and size[0] <= values.shape[0] and size[1] <= values.shape[1]
    return cv2.resize(values, size[::-1], interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def subsampled(values: np.ndarray, size: Size) -> np.ndarray:
    """As `resized`, but shrinking picks pixels, since averaging them would turn steps into ramps."""
    shrinks = size[0] <= values.shape[0] and size[1] <= values.shape[1]
    return cv2.resize(values, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT) if shrinks else resized(values, size)


def cover_size(shape: Size, size: Size) -> Size:
    """The smallest size of `shape`'s proportions that covers `size`."""
    height, width = map(int, shape)
    if size[0] * width >= size[1] * height:
        return size[0], width * size[0] // height
    return height * size[1] // width, size[1]


def shrunk_size(shape: tuple[int, ...], scale: float) -> Size:
    """The first two sides of `shape` times `scale`, but never larger."""
    return max(1, round(shape[0] * min(scale, 1))), max(1, round(shape[1] * min(scale, 1)))


def normalised(disparity: np.ndarray) -> np.ndarray:
    """Stretch to 0..1. A constant map becomes a wall half-way."""
    low, high = float(disparity.min()), float(disparity.max())
    if high - low <= 1e-6 * max(abs(low), abs(high)):  # resizing leaves rounding errors in a constant
        return np.full_like(disparity, 0.5)
    return ((disparity.astype(np.float64) - low) / (high - low)).astype(np.float32)


def sharpened(disparity: np.ndarray) -> np.ndarray:
    """Turn ramps at depth edges into steps, since a pixel half-way between two surfaces would float in the air."""
    gx, gy = (cv2.Sobel(disparity, -1, *axis, scale=0.25, borderType=cv2.BORDER_REPLICATE) for axis in ((1, 0), (0, 1)))
    flat = (gx * gx + gy * gy) / 2 <= _EDGE**2
    return disparity[nearest(flat)] if flat.any() and not flat.all() else disparity


def prepared(disparity: np.ndarray, size: Size, antialias: bool = True) -> np.ndarray:
    """A map as the networks take it."""
    return sharpened(normalised(resized(disparity, size, antialias)))


def encode(disparity: np.ndarray) -> bytes:
    """A map in 0..1 as a 16-bit PNG."""
    return cv2.imencode(".png", (disparity * 65535).round().astype(np.uint16))[1].tobytes()


def decode(data: np.ndarray) -> np.ndarray:
    return cv2.imdecode(data, cv2.IMREAD_UNCHANGED) / np.float32(65535)
