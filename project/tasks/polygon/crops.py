"""Training crops at random places, angles and scales. They are read from the training tiles, and so show no other."""

import functools
from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from project.tasks.polygon.geo.tiling import Tiles
from project.tasks.polygon.shapes import Geometry, Shapes, apply, clipped, moved, shift, warped, zoom

_LARGEST_ZOOM, _LARGEST_STRETCH = 1.3, 1.12
_GAIN, _BAND_GAIN, _OFFSET, _SATURATION, _HUE = 0.25, 0.07, 25, 0.4, np.radians(30)  # the most by which they change
_TRIES = 32


@dataclass(eq=False)
class RandomCrops:
    """`count` crops of `size` make an epoch. With `jitter`, their brightness, contrast and colour vary too."""

    tiles: Tiles
    geometry: Geometry
    count: int
    size: int
    jitter: bool

    @functools.cached_property
    def _shares(self) -> np.ndarray:
        shares = self.tiles.column("share").cumsum()
        return shares / shares[-1]

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Shapes]:
        """An image (size, size, bands), and its labels."""
        region, centre = self._place(rng)
        scale = (
            _LARGEST_ZOOM ** rng.uniform(-1, 1) * _LARGEST_STRETCH ** rng.uniform(-1, 1, 2) * (rng.choice([-1, 1]), 1)
        )
        cos, sin = np.cos(angle := rng.uniform(0, 2 * np.pi)), np.sin(angle)
        turn = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        to_crop = shift(self.size / 2, self.size / 2) @ zoom(*scale) @ turn @ shift(*-centre)
        square = shapely.box(0, 0, self.size, self.size)
        footprint = moved(square, np.linalg.inv(to_crop))
        left, top, right, bottom = (np.floor(footprint.bounds).astype(int) + np.array([-1, -1, 2, 2])).tolist()
        matrix = (shift(-0.5, -0.5) @ to_crop @ shift(left + 0.5, top + 0.5))[:2]
        pixels = warped(self.tiles.window(region, left, top, right, bottom), matrix, (self.size, self.size))
        image, labels = _jittered(pixels, rng) if self.jitter else pixels[..., :-1], self.tiles.labels(region)
        shapes = moved(labels.geometries[np.sort(labels.query(footprint))], to_crop)
        return np.ascontiguousarray(image), clipped(shapes, square, self.geometry)

    def _place(self, rng: np.random.Generator) -> tuple[int, np.ndarray]:
        """A region, and a point of its data."""
        row = int(np.searchsorted(self._shares, rng.random(), "right"))
        region, x, y = (self.tiles.table[name][row].as_py() for name in ("region", "x", "y"))
        pixels = self.tiles.pixels(row)
        points = rng.random((_TRIES, 2)) * pixels.shape[1::-1]
        columns, rows = points.astype(int).T
        return region, apply(shift(x, y), points[pixels[rows, columns, -1].argmax()])


def _jittered(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """One linear map of the bands. The offset is taken from the last, which marks the data, so nodata stays black."""
    bands = pixels.shape[2] - 1
    matrix = np.diag(rng.uniform(1 - _GAIN, 1 + _GAIN) * rng.uniform(1 - _BAND_GAIN, 1 + _BAND_GAIN, bands))
    if bands == 3:
        grey, hue = np.full((3, 3), 1 / 3), cv2.Rodrigues(np.full(3, rng.uniform(-_HUE, _HUE) / 3**0.5))[0]
        matrix = matrix @ (grey + rng.uniform(1 - _SATURATION, 1 + _SATURATION) * (hue - grey))
    matrix = np.vstack([matrix.T, np.full(bands, rng.uniform(-_OFFSET, _OFFSET) / 255)]).astype(np.float32)
    return (pixels.astype(np.float32) @ matrix + 0.5).clip(0, 255).astype(np.uint8)
