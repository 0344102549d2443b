"""Adjoining rasters as one image on one grid, read by window."""

import copy
import functools
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely

from project.data.scan import ending
from project.errors import UserError
from project.tasks.polygon.geo.rasters import Raster, Reader, to_bytes, value_range, value_sample
from project.tasks.polygon.shapes import apply, moved, shift, trace, warped, zoom

_SLACK = 1e-3  # pixels; files of one grid agree only to rounding
_SAME_SCALE = 0.02
_MAX_ENLARGEMENT = 8
_MAX_SIDE = 1_000_000
_OPEN_FILES = 16
_AREA_MARGIN = 192  # pixels, so that a building on the edge of an area of interest is seen whole
_DARK = 0.01  # of the stretch; a scene that is wholly below this is on another scale


@dataclass(frozen=True)
class ImageryProfile:
    """How imagery is shown to the network. Checkpoints record it.

    resolution: metres per pixel along x and y, or `None` to keep the files' own.
    shrink: file pixels per network pixel, for files without a CRS.
    values: each band's (low, high) for files deeper than 8 bits; `scene` for each scene's own extremes.
    """

    resolution: list[float] | None = None
    shrink: float = 1.0
    values: Any = None
    bands: list[int] | None = None

    @property
    def channels(self) -> int:
        """Fewer than three bands are repeated to fill red, green and blue."""
        return max(3, len(self.bands or ()))

    def scale(self, raster: Raster) -> np.ndarray:
        """File pixels per network pixel, along x and y."""
        ground = raster.ground()
        if ground is None or self.resolution is None:
            return np.full(2, self.shrink if ground is None else 1.0)
        scale = np.array(self.resolution) / ground
        if scale.min() < 1 / _MAX_ENLARGEMENT:
            raise UserError(
                f"{raster.entry.name} has {ground.max():.3g} m per pixel, over {_MAX_ENLARGEMENT} times the "
                f"{min(self.resolution):.3g} m that the model works at. Use finer imagery, or check the file's CRS."
            )
        # A whole ratio keeps the two grids in step, and so the image sharp.
        whole = np.full(2, scale.mean().round() if scale.mean() > 1 else 1 / (1 / scale.mean()).round())
        return whole if np.abs(scale / whole - 1).max() < _SAME_SCALE else scale


class Window(NamedTuple):
    """Pixels (H, W, bands), black where they are not `valid`."""

    image: np.ndarray
    valid: np.ndarray

    def region(self) -> Any:
        """The outline of the data. Specks of nodata, as in deep shadows, do not count."""
        if self.valid.all():
            return shapely.box(0, 0, *self.valid.shape[::-1])
        padded = np.pad(self.valid.astype(np.uint8), 3)
        closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))[3:-3, 3:-3]
        return shapely.union_all(trace(closed, 1.0))


def origins(length: int, size: int, overlap: int) -> list[int]:
    """Where tiles start along one axis. The last is moved back to end at the edge."""
    return [*range(0, length - size, size - overlap), max(length - size, 0)]


class Mosaic:
    """`transform` takes its pixel coordinates to those of `crs`.

    With `refit`, imagery whose values are on another scale than the profile's is stretched by its own.
    """

    def __init__(
        self, rasters: Sequence[Raster], profile: ImageryProfile, of_masks: bool = False, refit: bool = True
    ) -> None:
        self.rasters, self.profile, self.of_masks, self.refit = rasters, profile, of_masks, refit
        self.area: Any = None  # of interest, in pixels
        first = rasters[0]
        self.name, self.crs, self.scale = first.entry.name, first.crs, profile.scale(first)
        grid = first.transform @ zoom(*self.scale)
        corners = apply(np.linalg.inv(grid), np.stack([raster.corners for raster in rasters]))
        low = np.floor(corners.min((0, 1)) + _SLACK)
        self.width, self.height = np.ceil(corners.max((0, 1)) - low - _SLACK).astype(int).tolist()
        if max(self.width, self.height) > _MAX_SIDE:
            raise UserError(
                f"{self.name} and what adjoins it span {self.width:,} x {self.height:,} pixels, and the limit is "
                f"{_MAX_SIDE:,} a side. Work on a part at a time."
            )
        self.transform = grid @ shift(*low)
        self._place()
        self._readers: dict[int, Reader] = {}
        self._lock = threading.Lock()

    def _place(self) -> None:
        corners = apply(np.linalg.inv(self.transform), np.stack([raster.corners for raster in self.rasters]))
        self.footprints = shapely.STRtree(shapely.polygons(corners))

    @functools.cached_property
    def values(self) -> Any:
        """The stretch. It follows from the profile and from this scene alone."""
        known = self.profile.values
        if known not in (None, "scene") and not self.refit:
            return known
        sample = value_sample(self.rasters, self.profile.bands)
        if known in (None, "scene"):
            return value_range(sample, 0) if known else value_range(sample)
        low, high = np.array(known).T
        outside, dark = (sample < low) | (sample > high), sample < low + _DARK * (high - low)
        return value_range(sample) if len(sample) and (outside.mean() > 0.5 or dark.all()) else known

    @property
    def pixel_area(self) -> float:
        """In square metres or, without a CRS, in the first file's own units."""
        return self.rasters[0].pixel_area() * float(self.scale.prod())

    def masks(self) -> "Mosaic":
        """The rasters' masks on the same grid."""
        masks = copy.copy(self)
        masks.rasters, masks.of_masks, masks._readers = [r.mask for r in self.rasters if r.mask], True, {}
        masks.profile = replace(self.profile, values=None, bands=None)
        masks._place()
        return masks

    def restrict(self, area: Any) -> bool:
        """Shrink the grid to an `area` of its pixels and a margin, unless that lies elsewhere."""
        if not (area := area & shapely.box(0, 0, self.width, self.height)).area:
            return False
        low, high = np.round(area.buffer(_AREA_MARGIN).bounds).reshape(2, 2).clip(0, (self.width, self.height))
        self.width, self.height = (high - low).astype(int).tolist()
        self.transform, self.area = self.transform @ shift(*low), moved(area, shift(*-low))
        self._place()
        return True

    def is_wanted(self, x: int, y: int, size: int) -> bool:
        """Whether a window is near enough to the area of interest to show a part of one of its shapes."""
        return self.area is None or self.area.dwithin(shapely.box(x, y, x + size, y + size), _AREA_MARGIN)

    @property
    def outline(self) -> Any:
        """The grid's box, in the coordinates of `crs`."""
        return moved(shapely.box(0, 0, self.width, self.height), self.transform)

    def covered(self, corners: Iterable[tuple[int, int]], size: int) -> list[tuple[int, int]]:
        """Those of the tiles at `corners` that some raster reaches into."""
        starts = np.array(list(corners))
        boxes = shapely.box(*(starts + 0.5).T, *(starts + size - 0.5).T)
        return list(map(tuple, starts[np.unique(self.footprints.query(boxes, "intersects")[0])].tolist()))

    def read(self, x: int, y: int, width: int, height: int) -> Window:
        image, valid = np.zeros((height, width, self.profile.channels), np.uint8), np.zeros((height, width), bool)
        for index in sorted(self.footprints.query(shapely.box(x + 0.5, y + 0.5, x + width - 0.5, y + height - 0.5))):
            pixels, known = self._part(index, self.transform @ shift(x, y), (width, height))
            # A black collar must not hide the neighbour that it overlaps.
            shown = known & (~valid | pixels.any(2)) if (known & valid).any() else known
            cv2.copyTo(pixels, shown.view(np.uint8), image)
            valid |= known
        return Window(image, valid)

    def close(self) -> None:
        self._readers.clear()

    def _part(self, index: int, transform: np.ndarray, size: tuple[int, int]) -> Window:
        """What one raster shows of a window."""
        raster = self.rasters[index]
        to_file = np.linalg.solve(raster.transform, transform)
        corners = apply(to_file, np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * size)
        aligned = np.abs(to_file - shift(*to_file[:2, 2].round())).max() < _SLACK / max(size) + 1e-6
        steps = np.ones(2) if aligned else np.maximum(np.hypot(*to_file[:2, :2].T), 1)
        margin, sides = (-_SLACK if aligned else steps), np.array([raster.width, raster.height])
        low = np.floor(corners.min(0) - margin).clip(0, sides - 1)
        high = np.ceil(corners.max(0) + margin).clip(low + 1, sides)
        # Shrinking averages, and is done as the file is read. That leaves the warp a scale near 1 or above.
        shrunk = np.maximum(np.round((high - low) / steps), 1)
        with self._lock:
            if index not in self._readers:
                if len(self._readers) == _OPEN_FILES:
                    del self._readers[next(iter(self._readers))]
                self._readers[index] = Reader(raster, self.profile.bands)
            pixels, known = self._readers[index].read(low, high, shrunk, smooth=not self.of_masks)
        if self.of_masks:
            lossy = ending(raster.entry.name) in (".jpg", ".jpeg")
            pixels = 255 * (pixels > 127 * lossy).astype(np.uint8)
        elif raster.deep:
            pixels = to_bytes(pixels, self.values)
        if aligned and known.shape == size[::-1]:
            return Window(pixels, known)
        matrix = (shift(-0.5, -0.5) @ zoom(*shrunk / (high - low)) @ shift(*-low) @ to_file @ shift(0.5, 0.5))[:2]
        how = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        pixels = warped(pixels, matrix, size, flags=how, borderMode=cv2.BORDER_REPLICATE)
        # A little under half, so that a pixel on the joint of two rasters belongs to at least one.
        return Window(pixels, cv2.warpAffine(255 * known.astype(np.uint8), matrix, size, flags=how) >= 60)
