"""One image file: where it lies on the ground, and its pixels by window. Plain photos need no GDAL."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from PIL import Image

from project.data.decode import Kind, inspect
from project.data.inputs import Input
from project.data.scan import IMAGE_ENDINGS, ending
from project.errors import MissingExtra, UserError, require
from project.tasks.polygon.geo.datasets import (
    GDAL_ENDINGS,
    WEB_MERCATOR,
    gdal,
    georeference,
    open_dataset,
    vrt_sources,
    xyz_tile,
)
from project.tasks.polygon.shapes import apply

RASTER_ENDINGS = IMAGE_ENDINGS | GDAL_ENDINGS
WGS84 = "EPSG:4326"
WORLD_FILES = (".pgw", ".pngw", ".jgw", ".jpgw", ".jpegw", ".bpw", ".wld")

_WHOLE_PIXELS = 100_000_000  # a photo above this is read by window
_LOWEST_DATA, _HIGHEST_DATA = -998.0, 1e30  # beyond these lie the usual fill values, such as -9999
_SEMI_MAJOR_AXIS, _ECCENTRICITY_SQUARED = 6_378_137, 0.00669438
_EARTH_RADIUS = 6_371_008.8
_SAMPLE_SIDE = 256

Bands = Sequence[int] | None


class RasterKind(NamedTuple):
    bands: int = 3  # without alpha
    dtype: str = "uint8"


@dataclass(eq=False)
class Raster:
    """`transform` takes pixel coordinates to those of `crs`. It is the identity where the file has no georeference."""

    entry: Input
    width: int
    height: int
    transform: np.ndarray = field(default_factory=lambda: np.eye(3))
    crs: str | None = None
    windowed: bool = False
    kind: RasterKind = RasterKind()  # noqa: RUF009
    exif: bool = True
    mask: "Raster | None" = None
    nodata: float | None = None  # a fill value that the file does not declare
    nodata_is_zero: bool = False  # for a mask whose background is declared as nodata
    warp_to: str | None = None  # the CRS of the grid through which the file is read, if not its own
    zoom: int | None = None  # of a map tile
    sources: Sequence[Path] = ()  # of a VRT

    @property
    def deep(self) -> bool:
        return self.kind.dtype != "uint8"

    @property
    def is_placed(self) -> bool:
        return not np.array_equal(self.transform, np.eye(3))

    def warped(self, crs: str) -> "Raster":
        with open_dataset(self.entry.source, crs) as file:
            transform = np.array(tuple(file.transform), float).reshape(3, 3)
            return replace(self, width=file.width, height=file.height, transform=transform, crs=crs, warp_to=crs)

    def pixel_area(self) -> float:
        """In square metres on the ellipsoid or, without a CRS, in the file's own units."""
        if self.crs is None:
            return float(abs(np.linalg.det(self.transform)))
        steps, latitude = self._steps()
        curvature = (1 - _ECCENTRICITY_SQUARED) / (1 - _ECCENTRICITY_SQUARED * np.sin(latitude) ** 2) ** 2
        return float(abs(np.linalg.det(steps)) * _SEMI_MAJOR_AXIS**2 * curvature)

    @property
    def corners(self) -> np.ndarray:
        return apply(self.transform, np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (self.width, self.height))

    def ground(self) -> np.ndarray | None:
        """Metres on the ground per pixel, along x and y. A projection's own units can be far from that."""
        return None if self.crs is None else _EARTH_RADIUS * np.hypot(*self._steps()[0])

    def _steps(self) -> tuple[np.ndarray, float]:
        """The arcs east and north that a pixel spans along x and y, and the latitude, at the middle in radians."""
        assert self.crs is not None
        points = apply(self.transform, np.array([(0, 0), (1, 0), (0, 1)]) + np.array([self.width, self.height]) / 2)
        angles = np.radians(reproject(points, self.crs, WGS84, self.entry.name))
        east, north = ((angles[1:] - angles[0] + np.pi) % (2 * np.pi) - np.pi).T
        return np.array([east * np.cos(angles[0, 1]), north]), angles[0, 1]


def reproject(points: np.ndarray, source: str, target: str, name: object) -> np.ndarray:
    """Points (N, 2), easting or longitude first."""
    if source == target or not len(points):
        return points
    warp = require("rasterio.warp", "geo")
    try:
        return np.column_stack(warp.transform(source, target, points[:, 0], points[:, 1]))
    except Exception as error:  # PROJ's errors have no public base class.
        raise UserError(
            f"Cannot take {name} from {crs_name(source)} to {crs_name(target)} ({error}). Its coordinates run from "
            f"{points.min(0).tolist()} to {points.max(0).tolist()}. Check that the file names the right CRS."
        ) from error


def reprojected(shapes: Any, source: str | None, target: str | None, name: object) -> Any:
    """Shapes stay as they are where either CRS is unknown."""
    if source is None or target is None:
        return shapes
    return shapely.transform(shapes, lambda points: reproject(points, source, target, name))


def crs_name(crs: str | None) -> str:
    if crs is None:
        return "no CRS"
    return crs.split('"')[1] if '"' in crs else crs


def is_overlay(path: Path) -> bool:
    """Whether this is a picture that `predict --draw` made."""
    return bool(re.search(r"-outlines(-\d+)?\.png$", path.name))


def _needs_gdal(path: Path) -> bool:
    sidecars = [*map(path.with_suffix, WORLD_FILES), path.with_name(f"{path.name}.aux.xml")]
    if ending(path.name) in GDAL_ENDINGS or any(map(Path.exists, sidecars)):
        return True
    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as image:
            transparent = image.has_transparency_data and xyz_tile(path, *image.size) is not None
            return transparent or image.width * image.height > _WHOLE_PIXELS or ";16" in str(image.tile[0].args)
    except Image.DecompressionBombError:
        return True
    except OSError:
        return ending(path.name) not in IMAGE_ENDINGS


def open_raster(entry: Input, exif: bool = True, nodata: float | None = None) -> Raster:
    if not isinstance(entry.source, Path):
        height, width, _ = entry.image(exif).shape
        return Raster(entry, width, height, exif=exif, nodata=nodata)
    raster = _open_with_gdal(entry) if _needs_gdal(entry.source) else _open_photo(entry, exif)
    if not raster.is_placed and (tile := xyz_tile(entry.source, raster.width, raster.height)):
        (raster.transform, raster.zoom), raster.crs = tile, WEB_MERCATOR
    raster.nodata = nodata
    return raster


def _open_with_gdal(entry: Input) -> Raster:
    sources = vrt_sources(entry.source)
    with open_dataset(entry.source) as file:
        if not file.count:
            raise UserError(f"Cannot read {entry.name}: it has no bands of its own. Export the image as a GeoTIFF.")
        transform, crs, exact = georeference(file, entry.source)
        names = [kind.name for kind in file.colorinterp]
        kind = RasterKind(3 if names[0] == "palette" else len(names) - names.count("alpha"), file.dtypes[0])
        raster = Raster(entry, file.width, file.height, transform, crs, True, kind, sources=sources)
    return raster if exact or crs is None else raster.warped(crs)


def _open_photo(entry: Input, exif: bool) -> Raster:
    try:
        header = inspect(entry.source.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {entry.name}: {error.strerror}.") from error
    if header.kind == Kind.UNREADABLE:
        raise UserError(f"Cannot read {entry.name}: {header.problem}.")
    sides = (header.height, header.width) if exif and header.orientation >= 5 else (header.width, header.height)
    return Raster(entry, *sides, exif=exif)


def open_or_fail(entry: Input, exif: bool = True, nodata: float | None = None) -> Raster | UserError:
    """As `open_raster`, but a damaged file's error is returned. A missing extra is still raised."""
    try:
        return open_raster(entry, exif, nodata)
    except MissingExtra:
        raise
    except UserError as error:
        return error


class Reader:
    """An open raster, for one thread at a time. `bands` are counted from 1; by default they are red, green, blue."""

    file: Any  # a rasterio data set, or a photo's pixels

    def __init__(self, raster: Raster, bands: Bands = None) -> None:
        self.raster, self.palette = raster, None
        self.file = (
            open_dataset(raster.entry.source, raster.warp_to) if raster.windowed else raster.entry.image(raster.exif)
        )
        kinds = [kind.name for kind in self.file.colorinterp] if raster.windowed else ["red", "green", "blue"]
        if bands and max(bands) > len(kinds):
            raise UserError(
                f"{raster.entry.name} has {len(kinds)} bands, and band {max(bands)} is asked for. "
                "Choose others with data.bands or, in predict, --bands."
            )
        colours = [kinds.index(name) + 1 for name in ("red", "green", "blue") if name in kinds]
        leading = [1, 2, 3] if len(kinds) > 2 else [1]
        self.bands = np.resize(bands or (colours if len(colours) == 3 else leading), max(3, len(bands or ())))
        if kinds[0] == "palette" and not raster.deep:
            table = self.file.colormap(1)
            self.palette = np.array([table.get(index, (0, 0, 0))[:3] for index in range(256)], np.uint8)
        # GDAL takes any fourth band for alpha, so where that one is asked for it is data.
        flags = [self.file.mask_flag_enums[band - 1][0].name for band in self.bands] if raster.windowed else []
        self.masked = bool(flags) and "all_valid" not in flags

    def stored(self, rows: tuple[int, int], columns: tuple[int, int]) -> np.ndarray:
        """All bands of a box as the file has them, (H, W, bands)."""
        if not self.raster.windowed:
            return self.file[slice(*rows), slice(*columns)]
        with gdal(self.raster.entry.name):
            return np.dstack([self.file.read(band, window=(rows, columns)) for band in self.file.indexes])

    def read(self, low: Any, high: Any, size: Any, smooth: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The box from `low` to `high` at `size`, all (x, y): its values (H, W, bands), and where they are data."""
        (left, top), (right, bottom), (width, height) = (map(int, pair) for pair in (low, high, size))
        valid = np.ones((height, width), bool)
        if not self.raster.windowed:
            how = cv2.INTER_AREA if smooth else cv2.INTER_NEAREST_EXACT
            pixels = cv2.resize(self.file[top:bottom, left:right, self.bands - 1], (width, height), None, 0, 0, how)
            return pixels, valid & self._not_filled(pixels.transpose(2, 0, 1))
        with gdal(self.raster.entry.name) as rasterio:
            how = rasterio.enums.Resampling["average" if smooth and self.palette is None else "nearest"]
            part = {"window": ((top, bottom), (left, right)), "out_shape": (len(self.bands), height, width)}
            values = self.file.read(self.bands.tolist(), resampling=how, **part)
            if self.masked:
                valid = self.file.read_masks(self.bands.tolist(), **part).any(0)
        valid &= self._not_filled(values)
        pixels = np.dstack(list(values)) if self.palette is None else self.palette[values[0]]
        if self.raster.nodata_is_zero:
            return np.where(valid[..., None], pixels, 0), np.ones_like(valid)
        return pixels, valid

    def _not_filled(self, values: np.ndarray) -> Any:
        """Where values (bands, H, W) are no fill, whether or not the file declares one."""
        data = True if self.raster.nodata is None else (values != self.raster.nodata).any(0)
        if values.dtype.kind == "u":
            return data
        return data & np.isfinite(values).all(0) & ((values >= _LOWEST_DATA) & (values < _HIGHEST_DATA)).any(0)


def value_sample(rasters: Sequence[Raster], bands: Bands, most: int = 32) -> np.ndarray:
    """Valid values (N, bands), spread over up to `most` of the rasters that are deeper than 8 bits."""
    deep = [raster for raster in rasters if raster.deep]
    found = [np.empty((0, max(3, len(bands or ()))))]
    for raster in deep[:: max(1, len(deep) // most)]:
        values, valid = overview(raster, bands)
        # All bands at 0, or at the type's highest value, are an undeclared fill more often than not.
        highest = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else np.inf
        found.append(values[valid & values.any(2) & (values != highest).any(2)])
    return np.concatenate(found)


def overview(raster: Raster, bands: Bands = None) -> tuple[np.ndarray, np.ndarray]:
    """An even sample of a raster's pixels, as `Reader.read` gives them."""
    sides = np.array([raster.width, raster.height])
    return Reader(raster, bands).read((0, 0), sides, np.minimum(sides, _SAMPLE_SIDE), smooth=False)


def value_range(sample: np.ndarray, clip: float = 0.5) -> list[list[float]] | None:
    """Each band's values that become 0 and 255, with `clip` per cent of the sample beyond each."""
    return np.percentile(sample, [clip, 100 - clip], axis=0).T.tolist() if len(sample) else None


def to_bytes(values: np.ndarray, ranges: Any) -> np.ndarray:
    low, high = np.array(ranges or [[0, 255]], np.float32).T
    stretched = (values.astype(np.float32) - low) * (255 / np.maximum(high - low, 1e-12))
    return np.nan_to_num(stretched + 0.5).clip(0, 255).astype(np.uint8)
