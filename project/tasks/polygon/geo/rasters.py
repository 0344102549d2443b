"""One image file: where it lies on the ground, and its pixels by window. Plain photos need no GDAL."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from project.data.decode import Kind, inspect
from project.data.inputs import Input
from project.data.scan import IMAGE_ENDINGS, ending
from project.errors import MissingExtra, UserError, require
from project.tasks.polygon.shapes import apply

RASTER_ENDINGS = IMAGE_ENDINGS | {".jp2"}
WGS84 = "EPSG:4326"

# Named, so that a file cannot turn out to be a recipe (such as a VRT) for reading other files or addresses.
_DRIVERS = ["GTiff", "PNG", "JPEG", "JP2OpenJPEG"]
_WORLD_FILES = (".pgw", ".pngw", ".jgw", ".jpgw", ".wld")
_WHOLE_PIXELS = 100_000_000  # a photo above this is read by window
_BLOCK_CACHE = 64 << 20  # bytes; GDAL's own default grows with the machine
_EARTH_RADIUS = 6_371_008.8
_SAMPLE_SIDE = 256

Bands = Sequence[int] | None


@dataclass(eq=False)
class Raster:
    """`transform` takes pixel coordinates to those of `crs`. It is the identity where the file has no georeference."""

    entry: Input
    width: int
    height: int
    transform: np.ndarray = field(default_factory=lambda: np.eye(3))
    crs: str | None = None
    windowed: bool = False
    deep: bool = False  # of more than 8 bits
    exif: bool = True
    mask: "Raster | None" = None

    @property
    def corners(self) -> np.ndarray:
        return apply(self.transform, np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (self.width, self.height))

    def ground(self) -> np.ndarray | None:
        """Metres on the ground per pixel, along x and y. A projection's own units can be far from that."""
        if self.crs is None:
            return None
        points = apply(self.transform, np.array([(0, 0), (1, 0), (0, 1)]) + np.array([self.width, self.height]) / 2)
        angles = np.radians(reproject(points, self.crs, WGS84, self.entry.name))
        east, north = ((angles[1:] - angles[0] + np.pi) % (2 * np.pi) - np.pi).T
        return _EARTH_RADIUS * np.hypot(east * np.cos(angles[0, 1]), north)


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


def crs_name(crs: str | None) -> str:
    if crs is None:
        return "no CRS"
    return crs.split('"')[1] if '"' in crs else crs


@contextmanager
def _gdal(name: str) -> Iterator[Any]:
    rasterio = require("rasterio", "geo")
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE):
            yield rasterio
    except rasterio.errors.RasterioError as error:
        raise UserError(f"Cannot read {name}: {str(error.__cause__ or error).rstrip('.')}.") from error


def _dataset(entry: Input) -> Any:
    with _gdal(entry.name) as rasterio:
        return rasterio.io.DatasetReader(str(entry.source.absolute()), driver=_DRIVERS)


def _needs_gdal(path: Path) -> bool:
    sidecars = [*map(path.with_suffix, _WORLD_FILES), path.with_name(f"{path.name}.aux.xml")]
    if ending(path.name) in (".tif", ".tiff", ".jp2") or any(map(Path.exists, sidecars)):
        return True
    try:
        with Image.open(path, formats=["PNG", "JPEG"]) as image:
            return image.width * image.height > _WHOLE_PIXELS or ";16" in str(image.tile[0].args)
    except Image.DecompressionBombError:
        return True
    except OSError:
        return False


def open_raster(entry: Input, exif: bool = True) -> Raster:
    if not isinstance(entry.source, Path):
        height, width, _ = entry.image(exif).shape
        return Raster(entry, width, height, exif=exif)
    if _needs_gdal(entry.source):
        with _dataset(entry) as file:
            crs = file.crs.to_string() if file.crs and not file.transform.is_identity else None
            transform = np.array(tuple(file.transform), float).reshape(3, 3)
            return Raster(entry, file.width, file.height, transform, crs, True, file.dtypes[0] != "uint8")
    try:
        header = inspect(entry.source.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {entry.name}: {error.strerror}.") from error
    if header.kind == Kind.UNREADABLE:
        raise UserError(f"Cannot read {entry.name}: {header.problem}.")
    sides = (header.height, header.width) if exif and header.orientation >= 5 else (header.width, header.height)
    return Raster(entry, *sides, exif=exif)


def open_or_fail(entry: Input, exif: bool = True) -> Raster | UserError:
    """As `open_raster`, but a damaged file's error is returned. A missing extra is still raised."""
    try:
        return open_raster(entry, exif)
    except MissingExtra:
        raise
    except UserError as error:
        return error


class Reader:
    """An open raster, for one thread at a time. `bands` are counted from 1; by default they are red, green, blue."""

    file: Any  # a rasterio data set, or a photo's pixels

    def __init__(self, raster: Raster, bands: Bands = None) -> None:
        self.raster, self.palette = raster, None
        self.file = _dataset(raster.entry) if raster.windowed else raster.entry.image(raster.exif)
        kinds = [kind.name for kind in self.file.colorinterp] if raster.windowed else ["red", "green", "blue"]
        if bands and max(bands) > len(kinds):
            raise UserError(
                f"{raster.entry.name} has {len(kinds)} bands, and band {max(bands)} is asked for. "
                "Choose others with data.bands or, in predict, --bands."
            )
        colours = [kinds.index(name) + 1 for name in ("red", "green", "blue") if name in kinds]
        leading = [1, 2, 3] if len(kinds) > 2 else [1]
        self.bands = np.resize(bands or (colours if len(colours) == 3 else leading), 3)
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
        with _gdal(self.raster.entry.name):
            return np.dstack([self.file.read(band, window=(rows, columns)) for band in self.file.indexes])

    def read(self, low: Any, high: Any, size: Any, smooth: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The box from `low` to `high` at `size`, all (x, y): its values (H, W, 3), and where they are data."""
        (left, top), (right, bottom), (width, height) = (map(int, pair) for pair in (low, high, size))
        valid = np.ones((height, width), bool)
        if not self.raster.windowed:
            how = cv2.INTER_AREA if smooth else cv2.INTER_NEAREST_EXACT
            return cv2.resize(
                self.file[top:bottom, left:right, self.bands - 1], (width, height), None, 0, 0, how
            ), valid
        with _gdal(self.raster.entry.name) as rasterio:
            how = rasterio.enums.Resampling["average" if smooth and self.palette is None else "nearest"]
            part = {"window": ((top, bottom), (left, right)), "out_shape": (3, height, width)}
            values = self.file.read(self.bands.tolist(), resampling=how, **part)
            if self.masked:
                valid = self.file.read_masks(self.bands.tolist(), **part).any(0)
        if values.dtype.kind == "f":
            valid &= np.isfinite(values).all(0)
        return (cv2.merge(list(values)) if self.palette is None else self.palette[values[0]]), valid


def value_sample(rasters: Sequence[Raster], bands: Bands, most: int = 32) -> np.ndarray:
    """Valid values (N, 3), spread over up to `most` of the rasters that are deeper than 8 bits."""
    deep = [raster for raster in rasters if raster.deep]
    found = [np.empty((0, 3))]
    for raster in deep[:: max(1, len(deep) // most)]:
        sides = np.array([raster.width, raster.height])
        values, valid = Reader(raster, bands).read((0, 0), sides, np.minimum(sides, _SAMPLE_SIDE), smooth=False)
        found.append(values[valid & values.any(2)])  # all zero is the usual undeclared nodata
    return np.concatenate(found)


def value_range(sample: np.ndarray, clip: float = 0.5) -> list[list[float]] | None:
    """Each band's values that become 0 and 255, with `clip` per cent of the sample beyond each."""
    return np.percentile(sample, [clip, 100 - clip], axis=0).T.tolist() if len(sample) else None


def to_bytes(values: np.ndarray, ranges: Any) -> np.ndarray:
    low, high = np.array(ranges or [[0, 255]], np.float32).T
    stretched = (values.astype(np.float32) - low) * (255 / np.maximum(high - low, 1e-12))
    return np.nan_to_num(stretched + 0.5).clip(0, 255).astype(np.uint8)
