"""From a tile's shapes to the maps that the dense head learns."""

import cv2
import numpy as np

from project.tasks.polygon.shapes import Geometry, Shapes, paths

DISTANCE_RANGE = 10  # pixels from an outline, at which the distance map reaches 1
ROAD_RADIUS = 5  # pixels

_FINE = 3  # OpenCV fills every pixel that an outline touches, so shapes are drawn on a finer grid
_BITS = 4


def dense_targets(shapes: Shapes, size: int, geometry: Geometry) -> np.ndarray:
    """Interior, boundary and distance, as uint8 (3, size, size).

    For roads these are a band around the centre line, the line itself, and the nearness to it.
    """
    maps = _building_maps(shapes, size) if geometry == "polygons" else _road_maps(shapes, size)
    return (np.stack(maps, dtype=np.float32) * 255 + 0.5).astype(np.uint8)


def _fixed_point(path: np.ndarray, scale: int) -> np.ndarray:
    return np.round((path * scale - 0.5) * 2**_BITS).astype(np.int32)


def _building_maps(shapes: Shapes, size: int) -> list[np.ndarray]:
    fine = np.zeros((size * _FINE, size * _FINE), np.uint16)
    for number, shape in enumerate(shapes):
        cv2.fillPoly(fine, [_fixed_point(ring, _FINE) for ring in paths(shape)], number % 65535 + 1, shift=_BITS)
    numbers = np.ascontiguousarray(fine[_FINE // 2 :: _FINE, _FINE // 2 :: _FINE])
    boundary = cv2.morphologyEx(numbers, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) > 0
    distance = cv2.distanceTransform(((numbers > 0) & ~boundary).astype(np.uint8), cv2.DIST_L2, 5)
    return [numbers > 0, boundary, distance.clip(max=DISTANCE_RANGE) / DISTANCE_RANGE]


def _road_maps(shapes: Shapes, size: int) -> list[np.ndarray]:
    canvas = np.ones((size, size), np.uint8)
    cv2.polylines(canvas, [_fixed_point(paths(line)[0], 1) for line in shapes], False, 0, shift=_BITS)
    distance = cv2.distanceTransform(canvas, cv2.DIST_L2, 5).clip(max=DISTANCE_RANGE)
    return [distance <= ROAD_RADIUS, distance <= ROAD_RADIUS / 2, 1 - distance / DISTANCE_RANGE]
