"""From an outline that follows pixel edges to a polygon with few corners, squared where the building is square."""

from typing import Any, NamedTuple

import numpy as np
import shapely

from project.tasks.polygon.shapes import parts, paths

TOLERANCE = 3.0  # pixels
_RECTANGLE = 0.82  # the IoU from which a building counts as a plain rectangle,
_RECTANGLE_REACH = 3  # if no part of it is further from that than so many tolerances
_SNAP = np.radians(20)  # walls within this of the building's axes are turned onto them
_SQUARE_SHARE = 0.6  # of the perimeter, which such walls must make up
_SHORT_WALL = 3  # tolerances; a slanted wall below this is a rounded corner
_FAITHFUL = 0.8  # the IoU that squaring must keep


class _Wall(NamedTuple):
    """`axis` is 0 or 1 for a wall along x or y, and -1 for a slanted one. `points` are the outline's along it."""

    axis: int
    points: np.ndarray

    @property
    def direction(self) -> np.ndarray:
        chord = self.points[-1] - self.points[0]
        return chord / np.hypot(*chord) if self.axis < 0 else np.eye(2)[self.axis]

    @property
    def centre(self) -> np.ndarray:
        # The median is not drawn inwards by the rounded ends.
        return self.points.mean(0) if self.axis < 0 else np.median(self.points, 0)


def regularised(outline: Any) -> Any:
    simple = outline.simplify(TOLERANCE)
    angle = _main_angle(outline)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    upright = shapely.transform(outline, lambda points: points @ turn)
    rings = [_squared(shapely.Polygon(ring)) for ring in paths(upright)]
    if rings[0] is None:
        return simple
    holes = [paths(shapely.Polygon(hole).simplify(TOLERANCE))[0] for hole in paths(upright)[1:]]
    holes = [hole if ring is None else ring for ring, hole in zip(rings[1:], holes, strict=True)]
    squared = shapely.transform(shapely.Polygon(rings[0], holes), lambda points: points @ turn.T)
    squared = max(parts(squared, "polygons"), key=shapely.area, default=simple)
    return squared if _iou(squared, outline) >= _FAITHFUL else simple


def _iou(first: Any, second: Any) -> float:
    shared = first.intersection(second).area
    return shared / (first.area + second.area - shared)


def _main_angle(outline: Any) -> float:
    """The direction that most walls run along or across. Chords of a few pixels see past the pixels' steps."""
    points = shapely.get_coordinates(outline.exterior.segmentize(1))[:-1]
    chords = np.roll(points, -int(np.clip(len(points) // 12, 2, 12)), 0) - points
    phases = np.exp(4j * np.arctan2(chords[:, 1], chords[:, 0]))
    mean = phases.mean()
    for _ in range(3):  # towards the mode, so that a slanted wall does not turn the others
        mean = (phases * np.exp(3 * np.cos(np.angle(phases) - np.angle(mean)))).mean()
    return float(np.angle(mean) / 4)


def _squared(ring: Any) -> np.ndarray | None:
    """The corners of a ring whose main walls run along x and y, or `None` if too few of them do."""
    points = shapely.get_coordinates(ring.exterior.segmentize(1))[:-1]
    walls = _walls(ring, points)
    lengths = np.array([np.hypot(*(wall.points[-1] - wall.points[0])) for wall in walls])
    slanted = np.array([wall.axis < 0 for wall in walls])
    rectangle = _rectangle(ring, points)
    if _iou(rectangle, ring) >= _RECTANGLE and rectangle.hausdorff_distance(ring) <= _RECTANGLE_REACH * TOLERANCE:
        return paths(rectangle)[0]
    if lengths[~slanted].sum() < _SQUARE_SHARE * lengths.sum():
        return None
    walls = [
        wall for wall, dropped in zip(walls, slanted & (lengths < _SHORT_WALL * TOLERANCE), strict=True) if not dropped
    ]
    walls = _merged(walls)
    corners = [corner for index, wall in enumerate(walls) for corner in _corners(walls[index - 1], wall)]
    return np.array(corners) if len(corners) > 2 else None


def _rectangle(ring: Any, points: np.ndarray) -> Any:
    """Each side lies at the median of the outline's points that are nearest to it."""
    bounds = np.array(ring.bounds)
    coordinates = np.tile(points, 2)
    for _ in range(2):
        nearest = np.abs(coordinates - bounds).argmin(1)
        for side in np.unique(nearest):
            bounds[side] = np.median(coordinates[nearest == side, side])
    return shapely.box(*bounds)


def _walls(ring: Any, points: np.ndarray) -> list[_Wall]:
    corners = paths(ring.simplify(TOLERANCE))[0]
    starts = np.unique(np.abs(points[:, None] - corners).sum(2).argmin(0))
    walls = []
    for start, end in zip(starts, [*starts[1:], starts[0] + len(points)], strict=True):
        along = points[np.arange(start, end + 1) % len(points)]
        angle = np.arctan2(*np.abs(along[-1] - along[0])[::-1])
        walls.append(_Wall(0 if angle < _SNAP else 1 if angle > np.pi / 2 - _SNAP else -1, along))
    return walls


def _merged(walls: list[_Wall]) -> list[_Wall]:
    """Successive walls that are nearly in line become one."""
    index = 0
    while index < len(walls) > 2:
        first, second = walls[index - 1], walls[index]
        if first.axis == second.axis >= 0 and abs(first.centre - second.centre)[1 - first.axis] < 1.5 * TOLERANCE:
            walls[index - 1] = _Wall(first.axis, np.concatenate([first.points, second.points]))
            del walls[index]
        else:
            index += 1
    return walls


def _corners(first: _Wall, second: _Wall) -> list[np.ndarray]:
    """Where two successive walls meet. Those that are parallel, or meet far away, are joined by a step."""
    joint = (first.points[-1] + second.points[0]) / 2
    directions = np.column_stack([first.direction, -second.direction])
    if abs(np.linalg.det(directions)) > 0.1:
        corner = first.centre + first.direction * np.linalg.solve(directions, second.centre - first.centre)[0]
        if np.hypot(*(corner - joint)) < 2 * _SHORT_WALL * TOLERANCE:
            return [corner]
    if min(first.axis, second.axis) < 0:
        return [joint]
    return [wall.centre + wall.direction * ((joint - wall.centre) @ wall.direction) for wall in (first, second)]
