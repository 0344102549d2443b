"""From the dense head's maps to building outlines."""

import cv2
import numpy as np
import shapely
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from project.tasks.polygon.dense.squaring import TOLERANCE, regularised
from project.tasks.polygon.shapes import as_shapes, moved, parts, shift, trace
from project.tasks.polygon.tokens import Detections

_INTERIOR = 0.45
_SEED_DISTANCE, _SEED_BOUNDARY, _SEED_AREA = 0.25, 0.35, 8
_WALL = 0.4  # the mean boundary probability from which two touching regions are two buildings
_SMALLEST_COURTYARD = 60  # pixels


def instances(maps: np.ndarray) -> np.ndarray:
    """Number the buildings in probabilities (3, H, W), from 1: a watershed from their middles to their boundaries."""
    from skimage.segmentation import watershed

    interior, boundary, distance = maps
    inside = interior > _INTERIOR
    seeds = inside & (distance > _SEED_DISTANCE) & (boundary < _SEED_BOUNDARY)
    count, seeds, statistics, _ = cv2.connectedComponentsWithStats(seeds.astype(np.uint8), connectivity=4)
    seeds[statistics[seeds, cv2.CC_STAT_AREA] < _SEED_AREA] = 0
    numbers = watershed(boundary - distance, seeds, mask=inside)
    # A building may be too narrow to have a seed.
    unseeded = cv2.connectedComponents((inside & (numbers == 0)).astype(np.uint8), connectivity=4)[1]
    return _without_faint_walls(np.where(unseeded > 0, unseeded + count, numbers), boundary)


def _without_faint_walls(numbers: np.ndarray, boundary: np.ndarray) -> np.ndarray:
    count, pairs, strengths = int(numbers.max()) + 1, [], []
    for regions, strength in ((numbers, boundary), (numbers.T, boundary.T)):
        first, second = regions[:-1], regions[1:]
        meet = (first != second) & (first > 0) & (second > 0)
        low, high = np.sort([first[meet], second[meet]], 0).astype(np.int64)
        pairs.append(low * count + high)
        strengths.append(np.maximum(strength[:-1][meet], strength[1:][meet]))
    walls, wall = np.unique(np.concatenate(pairs), return_inverse=True)
    faint = walls[np.bincount(wall, np.concatenate(strengths)) < _WALL * np.bincount(wall)]
    graph = coo_array((np.ones(len(faint)), np.divmod(faint, count)), (count, count))
    return connected_components(graph, directed=False)[1][numbers]


def buildings(maps: np.ndarray, min_area: float, square: bool = True) -> Detections:
    """Valid polygons that do not overlap, each with the mean probability of its interior."""
    numbers, shapes, confidence = instances(maps), [], []
    for number, box in enumerate(ndimage.find_objects(numbers), 1):
        if (mask := numbers[box] == number).sum() > min_area and len(outlines := trace(mask, 0)):
            outline = max(outlines, key=shapely.area)
            holes = [ring for ring in outline.interiors if shapely.Polygon(ring).area >= _SMALLEST_COURTYARD]
            outline = shapely.Polygon(outline.exterior, holes)
            shape = regularised(outline) if square else outline.simplify(TOLERANCE)
            shapes.append(moved(shape, shift(box[1].start, box[0].start)))
            confidence.append(maps[0][box][mask].mean())
    apart = _apart(as_shapes(shapes))
    kept = shapely.area(apart) > min_area
    return Detections(apart[kept], np.array(confidence, float)[kept])


def _apart(shapes: np.ndarray) -> np.ndarray:
    """Straightening can push a wall into the neighbour. The smaller building gives way."""
    areas, result = shapely.area(shapes), shapes.copy()
    for first, second in shapely.STRtree(shapes).query(shapes, "intersects").T:
        if (areas[first], first) < (areas[second], second):
            rest = max(parts(result[first] - shapes[second], "polygons"), key=shapely.area, default=shapely.Polygon())
            result[first] = rest.simplify(TOLERANCE / 4)
    return result
