"""Scores of predicted shapes against true ones, tile by tile.

`published` scoring is the original's, for comparison with its figures. It leaves out tiles without a prediction,
counts closing points (two in a prediction, one in the truth), and takes holes for buildings.
"""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import shapely

from project.tasks.polygon import coco
from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, parts, paths, vertex_count
from project.tasks.polygon.tokens import Found

Measures = dict[str, Any]

_THICKNESS = 5
_PIECE = 2.0  # pixels of outline per tangent
_MEANS = ("ciou", "n_ratio", "polis", "f1", "accuracy", "topo_iou", "topo_f1", "topo_accuracy")


def mask_scores(found: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    shared, total = np.count_nonzero(found & truth), np.count_nonzero(found) + np.count_nonzero(truth)
    return {
        "iou": shared / (total - shared) if total else 1.0,
        "f1": 2 * shared / total if total else 1.0,
        "accuracy": 1 - (total - 2 * shared) / found.size,
    }


def stroked(shapes: Shapes, height: int, width: int) -> np.ndarray:
    """The mask of outlines or lines, five pixels thick."""
    canvas = np.zeros((height, width), np.uint8)
    for shape in shapes:
        closed = isinstance(shape, shapely.Polygon)
        points = [(path.round() if closed else path).astype(np.int32) for path in paths(shape)]
        cv2.polylines(canvas, points, closed, 1, _THICKNESS)
    return canvas > 0


def filled(polygons: Shapes, size: int, holes: bool = True) -> np.ndarray:
    """A mask per polygon, (count, size, size)."""
    masks = np.zeros((len(polygons), size, size), bool)
    for mask, (exterior, *inner) in zip(masks, map(paths, polygons), strict=True):
        mask[:] = coco.rasterise(exterior, size)
        for ring in inner if holes else ():
            mask &= ~coco.rasterise(ring, size)
    return masks


def polis(found: Shapes, truth: Shapes, published: bool = False) -> float | None:
    """The mean distance between the exteriors of each truth and the prediction whose box fits it best."""
    boxes, distances = shapely.envelope(found), []
    for true in truth if len(found) else ():
        shared = shapely.area(shapely.intersection(boxes, true.envelope))
        iou = shared / (shapely.area(boxes) + true.envelope.area - shared)
        if iou.max() > 0.5:
            ours, theirs = found[iou.argmax()].exterior, true.exterior
            distances.append(_one_way(theirs, ours, int(published)) + _one_way(ours, theirs, 2 * published))
    return float(np.mean(distances)) if distances else None


def _one_way(ring: Any, other: Any, closings: int) -> float:
    points = shapely.get_coordinates(ring)[: None if closings == 2 else -1]
    return shapely.distance(shapely.points(points), other).sum() / (2 * (len(points) + bool(closings)))


def tangent_errors(found: Shapes, truth: Shapes) -> list[float]:
    """For each predicted region that lies mostly on the truth, its largest tangent angle error in degrees."""
    if not len(found) or not len(truth):
        return []
    true = shapely.union_all(truth).buffer(1e-4)
    outline, errors = true.boundary, []
    for region in parts(shapely.union_all(found), "polygons"):
        if region.intersection(true).area > region.area / 2:
            cosines = np.concatenate([_cosines(ring, outline) for ring in paths(region)])
            if len(cosines):
                errors.append(float(np.degrees(np.arccos(min(cosines.min(), 1)))))
    return errors


def _cosines(ring: np.ndarray, outline: Any) -> np.ndarray:
    edges = np.roll(ring, -1, 0) - ring
    counts = np.maximum(np.rint(np.hypot(*edges.T) / _PIECE), 1).astype(int)
    edge = np.repeat(np.arange(len(ring)), counts)
    along = (np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]) / counts[edge]
    points = ring[edge] + edges[edge] * along[:, None]
    nearest = shapely.get_coordinates(shapely.shortest_line(shapely.points(points), outline))[1::2]
    pieces, projections = np.roll(points, -1, 0) - points, np.roll(nearest, -1, 0) - nearest
    lengths, projected = np.hypot(*pieces.T), np.hypot(*projections.T)
    kept = (projected > lengths / 2) & (projected < 2 * lengths)
    return np.abs((pieces * projections).sum(1))[kept] / (lengths * projected)[kept]


def measure_tile(found: Found, truth: Shapes, size: int, geometry: Geometry, published: bool = False) -> Measures:
    """One tile's part in each score. A score that the tile has no say in is absent."""
    shapes, confidence = found
    count, true_count = vertex_count(shapes), vertex_count(truth)
    if published:
        shapes = as_shapes(shapely.Polygon(ring) for shape in shapes for ring in paths(shape))
        confidence = np.ones(len(shapes))
        count, true_count = count + 2 * len(shapes), sum(len(true.exterior.coords) for true in truth)
    mask, true_mask = stroked(shapes, size, size), stroked(truth, size, size)
    measures: Measures = {}
    always: Measures = {}
    if geometry == "polygons":
        measures = {f"topo_{name}": value for name, value in mask_scores(mask, true_mask).items()}
        masks, true_masks = filled(shapes, size), filled(truth, size, not published)
        mask, true_mask = masks.max(0, initial=False), true_masks.max(0, initial=False)
        always = {
            "angles": tangent_errors(shapes, truth),
            "matches": coco.match(masks, confidence, true_masks, shapely.area(truth)),
        }
        distance = polis(shapes, truth, published)
        if distance or (distance == 0 and not published):
            measures["polis"] = distance
    measures |= mask_scores(mask, true_mask)
    measures["ciou"] = measures["iou"] * (1 - abs(count - true_count) / (count + true_count + 1e-9))
    if true_count:
        measures["n_ratio"] = count / true_count
    return always | {"covered": true_mask.mean()} | ({} if published and not len(shapes) else measures)


def summarise(tiles: Sequence[Measures]) -> dict[str, float]:
    """The scores of a split. `baseline_iou` is that of marking either everything or nothing, whichever is better."""

    def means(*names: str) -> dict[str, float]:
        columns = {name: [tile[name] for tile in tiles if name in tile] for name in names}
        return {name: float(np.mean(values)) for name, values in columns.items() if values}

    covered = np.array([tile["covered"] for tile in tiles])
    scores = means("iou") | {"baseline_iou": max(covered.mean(), (covered == 0).mean())} | means(*_MEANS)
    if angles := [angle for tile in tiles for angle in tile.get("angles", ())]:
        scores["mta"] = float(np.mean(angles))
    return scores | (coco.summarise([tile["matches"] for tile in tiles]) if "matches" in tiles[0] else {})
