"""From the dense head's maps to a road graph: lines that end at junctions, where they share a vertex."""

from collections import Counter
from typing import Any

import cv2
import numpy as np
import shapely

from project.tasks.polygon.dense.targets import ROAD_RADIUS
from project.tasks.polygon.shapes import Shapes, as_shapes, mask_shapes, parts
from project.tasks.polygon.tokens import Detections

_ROAD = 0.4  # below a half, because a gap harms a route more than a false stub does
_TOLERANCE = 2.0  # pixels, as are the lengths below
_SPUR, _GAP, _ISLAND = 3 * ROAD_RADIUS, 6 * ROAD_RADIUS, 8 * ROAD_RADIUS
_STRAIGHT_ON = np.radians(25)


def roads(maps: np.ndarray) -> Detections:
    """From probabilities (3, H, W). A line's confidence is the mean probability along it."""
    band = cv2.GaussianBlur(maps[0], (0, 0), 1.5) > _ROAD
    # A pinhole would become a loop.
    _, holes, statistics, _ = cv2.connectedComponentsWithStats((~band).astype(np.uint8), connectivity=4)
    band |= statistics[holes, cv2.CC_STAT_AREA] < (2 * ROAD_RADIUS) ** 2
    inner = shapely.box(1, 1, band.shape[1] - 1, band.shape[0] - 1)
    lines = _pruned(mask_shapes(band, "lines", _TOLERANCE), inner, _SPUR, 1)
    lines = shapely.simplify(_pruned(_bridged(lines, inner), inner, _ISLAND, 2), _TOLERANCE)
    along = (shapely.get_coordinates(line.segmentize(2)).astype(int) for line in lines)
    confidence = [maps[0][tuple(points.clip(0, np.array(band.shape[::-1]) - 1).T[::-1])].mean() for points in along]
    return Detections(lines, np.array(confidence, float))


def _loose_ends(lines: Shapes, inner: Any) -> list[list[int]]:
    """For each line, those of its ends (0 and -1) that meet neither another line nor the window's edge."""
    degrees = Counter(line.coords[end] for line in lines for end in (0, -1))
    return [
        [end for end in (0, -1) if degrees[line.coords[end]] == 1 and shapely.contains_xy(inner, *line.coords[end])]
        for line in lines
    ]


def _merged(lines: Any) -> Shapes:
    return parts(shapely.line_merge(shapely.MultiLineString(list(lines))), "lines")


def _pruned(lines: Shapes, inner: Any, shortest: float, loose: int) -> Shapes:
    """Without the short lines that have at least so many `loose` ends."""
    ends = _loose_ends(lines, inner)
    return _merged(line for line, free in zip(lines, ends, strict=True) if len(free) < loose or line.length >= shortest)


def _bridged(lines: Shapes, inner: Any) -> Shapes:
    """A road that stops just short of another, as under a tree, goes on to meet it."""
    lines = lines.copy()
    tree, bridges, reached = shapely.STRtree(lines), [], set()
    for number, ends in enumerate(_loose_ends(lines, inner)):
        for end in ends:
            line = tree.geometries[number] if end == 0 else tree.geometries[number].reverse()
            tip, behind = np.array(line.coords[0]), np.array(line.interpolate(_SPUR).coords[0])
            angles = np.arctan2(*(tip - behind)[::-1]) + np.array([-_STRAIGHT_ON, 0, _STRAIGHT_ON])
            ahead = shapely.Polygon([tip, *(tip + _GAP * np.column_stack([np.cos(angles), np.sin(angles)]))])
            others = [other for other in tree.query(ahead, "intersects") if other != number]
            if not others or tuple(tip) in reached:
                continue
            links = shapely.shortest_line(shapely.Point(tip), shapely.intersection(tree.geometries[others], ahead))
            link = links[nearest := shapely.length(links).argmin()]
            lines[others[nearest]] = shapely.snap(lines[others[nearest]], shapely.Point(link.coords[1]), 1e-6)
            bridges.append(link)
            reached.add(link.coords[1])
    return _merged(parts(shapely.union_all(as_shapes([*lines, *bridges])), "lines"))
