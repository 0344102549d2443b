"""Masks and probabilities as GeoTIFFs on a scene's grid, written a window at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from project.errors import require
from project.files import atomic
from project.tasks.polygon.dense.targets import ROAD_RADIUS
from project.tasks.polygon.geo.datasets import gdal
from project.tasks.polygon.geo.mosaic import Mosaic
from project.tasks.polygon.shapes import Geometry
from project.tasks.polygon.tokens import Detections

_BLOCK, _WINDOW = 128, 1024


def numbered(path: Path, number: int) -> Path:
    """Each scene has a file of its own: `mask.tif`, `mask-2.tif` and so on."""
    return path.with_stem(f"{path.stem}-{number}") if number > 1 else path


@contextmanager
def geotiff(path: Path, mosaic: Mosaic, names: Sequence[str]) -> Iterator[Any]:
    """An open file with an 8-bit band of each name."""
    layout = {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
    with atomic(path) as partial, gdal(path) as rasterio:
        place = {"crs": mosaic.crs, "transform": rasterio.Affine(*mosaic.transform[:2].ravel())}
        size = mosaic.width, mosaic.height, len(names)
        with rasterio.open(partial, "w+", "GTiff", *size, dtype="uint8", **place, **layout) as file:
            file.descriptions = tuple(names)
            yield file


def write_window(file: Any, x: int, y: int, values: np.ndarray) -> None:
    file.write(np.ascontiguousarray(values), window=((y, y + values.shape[1]), (x, x + values.shape[2])))


def write_mask(path: Path, mosaic: Mosaic, chunks: Iterator[Detections], geometry: Geometry) -> None:
    """255 where a pixel's centre lies in a building, or near a road's centre line."""
    features, affine = require("rasterio.features", "geo"), require("rasterio", "geo").Affine
    xs, ys = (grid.ravel() for grid in np.mgrid[: mosaic.width : _WINDOW, : mosaic.height : _WINDOW])
    boxes = np.column_stack([xs, ys, (xs + _WINDOW).clip(max=mosaic.width), (ys + _WINDOW).clip(max=mosaic.height)])
    windows = shapely.STRtree(shapely.box(*boxes.T))
    with geotiff(path, mosaic, [geometry]) as file:
        for found in chunks:
            shapes = shapely.buffer(found.shapes, ROAD_RADIUS) if geometry == "lines" else found.shapes
            members, reached = windows.query(shapes)
            for number in np.unique(reached):
                left, top, right, bottom = boxes[number].tolist()
                mask = file.read(1, window=((top, bottom), (left, right)))
                here = affine.translation(left, top)
                features.rasterize(
                    list(shapes[members[reached == number]]), out=mask, transform=here, default_value=255
                )
                write_window(file, left, top, mask[None])
