"""Joining the shapes of overlapping tiles into one map, a row of tiles at a time.

Each tile answers for its cell, which ends at the seams in the middle of its overlaps. Two pieces are the same building
if they cover the same ground where their tiles overlap. Neighbours that only touch do not, and so stay apart.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from project.tasks.polygon.shapes import Geometry, as_shapes, extent, indexed_parts, parts, paths
from project.tasks.polygon.tokens import Detections

_SAME = 0.3  # the IoU, within an overlap, of two views of one building
_WHOLE = 0.8  # the share of the joined pieces that one tile's view must cover to stand for them


@dataclass(eq=False)
class _Piece:
    """A shape as one tile saw it. `in_cell` is its part in that tile's cell. If `uncut`, it is clear of the edge."""

    shape: Any
    in_cell: Any
    extent: float  # the area or length of `in_cell`
    bounds: list[float]  # of `shape`, if it is a polygon
    uncut: bool
    confidence: float
    grid_position: tuple[int, int]  # column, row
    group: list["_Piece"] = field(default_factory=list)


class Stitcher:
    """Tiles of `size` start at `xs` and `ys`. `step` is the pixels between two coordinates that can be predicted."""

    def __init__(
        self,
        xs: Sequence[int],
        ys: Sequence[int],
        size: int,
        step: float,
        geometry: Geometry,
        min_area: float,
        reach: float | None = None,
    ) -> None:
        self.starts, self.size, self.step, self.geometry, self.min_area = (xs, ys), size, step, geometry, min_area
        self.seams = [
            [a[0] - size, *((p + q + size) / 2 for p, q in itertools.pairwise(a)), a[-1] + 2 * size] for a in (xs, ys)
        ]
        self._on_seam = list(map(set, self.seams))
        # How far two tiles may disagree on where an edge meets a seam.
        self.reach = reach or max(size / 20, 2 * step)

    def stitch(self, tiles: Iterable[tuple[int, int, Detections]]) -> Iterator[tuple[Any, float]]:
        """From (x, y, shapes in the tile's pixels), row by row, to (shape, confidence) as each is complete."""
        columns, rows = ({start: index for index, start in enumerate(starts)} for starts in self.starts)
        above: dict[tuple[int, int], list[_Piece]] = {}
        for y, line in itertools.groupby(tiles, lambda tile: tile[1]):
            row, current = rows[y], {}
            for x, _, found in line:
                column = columns[x]
                current[column, row] = pieces = self._pieces(found, (column, row))
                self._link(current.get((column - 1, row), []), pieces, 0)
                self._link(above.get((column, row - 1), []), pieces, 1)
            yield from self._finish(above, row)
            above = current
        yield from self._finish(above, None)

    def _corner(self, grid_position: tuple[int, int]) -> np.ndarray:
        return np.array([starts[index] for starts, index in zip(self.starts, grid_position, strict=True)])

    def _pieces(self, found: Detections, grid_position: tuple[int, int]) -> list[_Piece]:
        if not len(found.shapes):
            return []
        (left, right), (top, bottom) = (seams[i : i + 2] for seams, i in zip(self.seams, grid_position, strict=True))
        corner, bounds = self._corner(grid_position), shapely.bounds(found.shapes)
        uncut = ((bounds > self.step) & (bounds < self.size - self.step)).all(1)
        shapes, bounds = shapely.transform(found.shapes, lambda points: points + corner), bounds + np.tile(corner, 2)
        cell, sources = shapely.box(left, top, right, bottom), np.arange(len(shapes))
        if self.geometry == "lines":
            in_cell, sources = indexed_parts(
                shapely.line_merge(shapely.intersection(shapes, cell), directed=True), "lines"
            )
            shapes = in_cell
        else:
            # A shape that is clear of the seams is joined to no other and needs no clipping.
            low, high = np.array([(left, top), (right, bottom)])
            inside = ((bounds[:, :2] > low + self.step) & (bounds[:, 2:] < high - self.step)).all(1)
            in_cell = shapes.copy()
            in_cell[~inside] = shapely.intersection(shapes[~inside], cell)
        numbers = extent(in_cell, self.geometry), bounds[sources], uncut[sources], found.confidence[sources]
        extents, boxes, uncuts, confidences = (values.tolist() for values in numbers)
        pieces = list(
            map(_Piece, shapes, in_cell, extents, boxes, uncuts, confidences, itertools.repeat(grid_position))
        )
        for piece in pieces:
            piece.group.append(piece)
        return pieces

    def _link(self, earlier: list[_Piece], later: list[_Piece], axis: int) -> None:
        """Join the groups of the pieces that go on across the seam between two tiles."""
        if not earlier or not later:
            return
        seam = self.seams[axis][later[0].grid_position[axis]]
        pairs = (self._meeting_ends if self.geometry == "lines" else self._same_ground)(earlier, later, axis, seam)
        for first, second in pairs:
            if first.group is not second.group:
                small, large = sorted((first.group, second.group), key=len)
                large += small
                for piece in small:
                    piece.group = large

    def _same_ground(self, earlier: list[_Piece], later: list[_Piece], axis: int, seam: float) -> list[list[_Piece]]:
        low, high = seam - self.step, seam + self.step
        earlier, later = (
            [piece for piece in pieces if piece.bounds[axis] <= high and piece.bounds[axis + 2] >= low]
            for pieces in (earlier, later)
        )
        if not earlier or not later:
            return []
        overlap = shapely.box(
            *self._corner(later[0].grid_position), *self._corner(earlier[0].grid_position) + self.size
        )
        # Part by part, because the arms of one building can be apart in one tile and joined in the next.
        pieces = earlier + later
        shapes, sources = indexed_parts(shapely.intersection(as_shapes(p.shape for p in pieces), overlap), "polygons")
        bounds = shapely.bounds(shapes)
        kept = (bounds[:, axis] <= high) & (bounds[:, axis + 2] >= low)
        shapes, sources = shapes[kept], sources[kept]
        split = np.searchsorted(sources, len(earlier))
        areas, shared = shapely.area(shapes), shapely.area(shapely.intersection(shapes[:split, None], shapes[split:]))
        iou = shared / (areas[:split, None] + areas[split:] - shared)
        return [[pieces[sources[i]], pieces[sources[split + j]]] for i, j in _best_pairs(iou - _SAME)]

    def _meeting_ends(self, earlier: list[_Piece], later: list[_Piece], axis: int, seam: float) -> list[list[_Piece]]:
        """Pair the ends that lie close together on the seam, and move each pair to its middle."""
        ours, theirs = (
            [(p, end) for p in pieces for end in (0, -1) if abs(p.shape.coords[end][axis] - seam) < 1e-6]
            for pieces in (earlier, later)
        )
        a, b = (np.reshape([piece.shape.coords[end] for piece, end in ends], (-1, 2)) for ends in (ours, theirs))
        pairs = _best_pairs(self.reach - np.linalg.norm(a[:, None] - b, axis=2))
        for i, j in pairs:
            for piece, end in (ours[i], theirs[j]):
                points = shapely.get_coordinates(piece.shape)
                points[end] = (a[i] + b[j]) / 2
                piece.shape = shapely.LineString(points)
        return [[ours[i][0], theirs[j][0]] for i, j in pairs]

    def _finish(self, tiles: dict[tuple[int, int], list[_Piece]], open_row: int | None) -> Iterator[tuple[Any, float]]:
        groups = {id(piece.group): piece.group for pieces in tiles.values() for piece in pieces}
        for group in groups.values():
            if all(piece.grid_position[1] != open_row for piece in group):
                yield from self._joined(group)
                group.clear()  # its pieces point back at it, so it would otherwise wait for the collector

    def _joined(self, group: list[_Piece]) -> Iterator[tuple[Any, float]]:
        weights = [piece.extent for piece in group]
        if not sum(weights):
            return
        confidence = sum(piece.confidence * weight for piece, weight in zip(group, weights, strict=True)) / sum(weights)
        if self.geometry == "lines":
            joined = shapely.line_merge(shapely.MultiLineString([piece.shape for piece in group]))
            shapes = list(parts(joined.simplify(self.step) if len(group) > 1 else joined, "lines"))
        else:
            shapes = [shape for shape in self._polygons(group, weights) if shape.area > self.min_area]
        yield from ((shape, confidence) for shape in shapes)

    def _polygons(self, group: list[_Piece], areas: list[float]) -> Iterable[Any]:
        if len(group) == 1:  # no other tile saw its like, so it counts if most of it is this tile's
            return [group[0].shape] * (2 * areas[0] >= group[0].shape.area)
        in_cell = as_shapes(piece.in_cell for piece in group)
        for _, piece in sorted(zip(areas, group, strict=True), key=lambda pair: -pair[0]):
            if piece.uncut and shapely.area(shapely.intersection(in_cell, piece.shape)).sum() >= _WHOLE * sum(areas):
                return [piece.shape]
        union = shapely.union_all(parts(in_cell, "polygons"))
        rings = ([self._without_jogs(ring) for ring in paths(part)] for part in parts(union, "polygons"))
        smooth = parts([shapely.Polygon(exterior, holes) for exterior, *holes in rings], "polygons")
        return shapely.simplify(smooth, self.step * 0.75)

    def _without_jogs(self, ring: np.ndarray) -> np.ndarray:
        """Where an edge crosses a seam, the two tiles leave a short step along it. Its ends move to its middle."""
        following = np.roll(ring, -1, 0)
        on_seam = np.array([(x in self._on_seam[0], y in self._on_seam[1]) for x, y in ring.tolist()])
        jogs = np.flatnonzero((on_seam & (ring == following)).any(1) & (np.hypot(*(following - ring).T) < self.reach))
        ring = ring.copy()
        ring[jogs] = ring[(jogs + 1) % len(ring)] = (ring[jogs] + following[jogs]) / 2
        return ring


def _best_pairs(merit: np.ndarray) -> list[tuple[int, int]]:
    """Pair rows with columns, best first, while the merit is above 0."""
    merit, pairs = merit.copy(), []
    while merit.size and merit.max() > 0:
        i, j = divmod(int(merit.argmax()), merit.shape[1])
        pairs.append((i, j))
        merit[i], merit[:, j] = 0, 0
    return pairs
