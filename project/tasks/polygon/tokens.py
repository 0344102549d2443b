"""From a tile's shapes to tokens and successors, and back.

A sequence is BOS y0 x0 y1 x1 ... EOS PAD ..., 2 * slots + 2 long. Slot k holds vertex k, and its successor is the next
vertex of its ring. A line is a ring whose last vertex links back to its first. An unused slot is its own successor.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import shapely

from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, indexed_parts, paths

_INSIDE = 0.9  # the share of a hole that must lie in its exterior


class Detections(NamedTuple):
    """Shapes, and the mean confidence of each one's vertices."""

    shapes: Shapes
    confidence: np.ndarray


@dataclass(frozen=True)
class Vocabulary:
    """`bins` coordinate tokens span a tile of `size` pixels, from edge to edge."""

    size: int
    bins: int
    slots: int

    @property
    def bos(self) -> int:
        return self.bins

    @property
    def eos(self) -> int:
        return self.bins + 1

    @property
    def pad(self) -> int:
        return self.bins + 2

    @property
    def step(self) -> float:
        """Pixels from one bin to the next."""
        return self.size / (self.bins - 1)

    def quantise(self, points: np.ndarray) -> np.ndarray:
        return np.rint(points / self.size * (self.bins - 1)).clip(0, self.bins - 1).astype(np.int64)

    def vertices(self, tokens: np.ndarray) -> np.ndarray:
        """The (x, y) before the first EOS."""
        return tokens[1 : np.argmax(tokens == self.eos)].reshape(-1, 2)[:, ::-1] * self.step

    def encode(self, shapes: Shapes, sort: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and successors. A shape that does not fit the slots that are left is dropped whole.

        With `sort`, exteriors run anticlockwise on screen and holes clockwise, each from its top-left corner. Shapes
        are listed from the top, and neighbouring vertices that share a bin become one.
        """
        closed = bool(len(shapes)) and isinstance(shapes[0], shapely.Polygon)
        if sort and closed:
            shapes = shapely.orient_polygons(shapes, exterior_cw=True)
        listed = [[self.quantise(path)[:, ::-1].tolist() for path in paths(shape)] for shape in shapes]
        if sort:
            tidied = ([_from_top_left(ring, closed) for ring in rings] for rings in listed)
            listed = sorted([rings[0], *sorted(filter(None, rings[1:]))] for rings in tidied if rings[0])
        points: list[list[int]] = []
        successors = np.arange(self.slots)
        for rings in listed:
            if len(points) + sum(map(len, rings)) <= self.slots:
                for ring in rings:
                    start = len(points)
                    points += ring
                    successors[start : len(points)] += 1
                    successors[len(points) - 1] = start
        tokens = np.full(2 * self.slots + 2, self.pad)
        tokens[: 2 * len(points) + 2] = [self.bos, *(token for point in points for token in point), self.eos]
        return tokens, successors

    def shuffled(
        self, tokens: np.ndarray, successors: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The same rings, with their vertices in random slots."""
        count = len(self.vertices(tokens))
        order = np.concatenate([rng.permutation(count), np.arange(count, self.slots)])
        pairs = tokens[1:-1].reshape(-1, 2)[order]
        return np.concatenate([tokens[:1], pairs.ravel(), tokens[-1:]]), np.argsort(order)[successors[order]]

    def assemble(
        self, tokens: np.ndarray, successors: np.ndarray, confidence: np.ndarray, geometry: Geometry
    ) -> Detections:
        """The valid shapes that a tile's tokens and successors describe. `confidence` is by slot."""
        points = self.vertices(tokens)
        rings = cycles(successors, len(points))
        if geometry == "lines":
            # Training lists a line in order, so the link that closes it is the one that jumps furthest back.
            rings = [np.roll(ring, -1 - np.argmax(ring - np.roll(ring, -1))) for ring in rings if len(ring) > 1]
            assembled = [(shapely.LineString(points[ring]), ring) for ring in rings]
        else:
            rings = [ring for ring in rings if len(ring) > 2]
            assembled = [(shape, rings[index]) for index, shape in nest([points[ring] for ring in rings], True).items()]
        shapes, sources = indexed_parts([shape for shape, _ in assembled], geometry)
        return Detections(
            shapes, np.array([confidence[ring].sum() / len(ring) for _, ring in assembled], float)[sources]
        )


def _from_top_left(ring: list[list[int]], closed: bool) -> list[list[int]]:
    """Drop repeated points and choose the start. What has shrunk to nothing gives an empty list."""
    before = [ring[-1] if closed else None, *ring]
    ring = [point for point, previous in zip(ring, before, strict=False) if point != previous]
    if len(ring) < 2 + closed:
        return []
    ranks = [(y + x, y) for y, x in ring]
    if not closed:
        return ring if ranks[0] <= ranks[-1] else ring[::-1]
    start = ranks.index(min(ranks))
    return ring[start:] + ring[:start]


def cycles(successors: np.ndarray, used: int) -> list[np.ndarray]:
    """A permutation's cycles, each from its lowest slot, without self-links and without the slots from `used` on."""
    following, seen, found = successors.tolist(), set(), []
    for slot in range(used):
        cycle = []
        while slot not in seen:
            seen.add(slot)
            cycle.append(slot)
            slot = following[slot]
        if len(cycle) > 1:
            found.append(np.array([slot for slot in cycle if slot < used]))
    return found


def nest(rings: list[np.ndarray], by_direction: bool) -> dict[int, shapely.Geometry]:
    """Subtract holes from their exteriors, and return the results by the exterior's index in `rings`.

    A hole lies inside a larger ring and, if `by_direction`, runs the other way round.
    """
    outlines = as_shapes(map(shapely.linearrings, rings))
    filled = shapely.polygons(outlines) if rings else outlines
    broken = ~shapely.is_valid(filled)
    filled[broken] = shapely.make_valid(filled[broken], method="structure", keep_collapsed=False)
    areas, directions = shapely.area(filled), shapely.is_ccw(outlines)
    exteriors: dict[int, shapely.Geometry] = {}
    for index in np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)].tolist():
        for outer, shape in exteriors.items():
            opposed = directions[outer] != directions[index] or not by_direction
            smaller = areas[index] < _INSIDE * areas[outer]
            if opposed and smaller and shape.intersection(filled[index]).area >= _INSIDE * areas[index]:
                exteriors[outer] = shape.difference(filled[index])
                break
        else:
            exteriors[index] = filled[index]
    return dict(sorted(exteriors.items()))
