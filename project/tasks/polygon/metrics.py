"""Scores of predicted shapes against true ones, as torchmetrics metrics.

`preds` and `target` are lists of `Instances`, one for each tile. Each metric gives a dictionary, from which a score
with nothing to measure is absent.
"""

import math
from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict

import cv2
import numpy as np
import shapely
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.functional.classification import binary_stat_scores
from torchmetrics.utilities import dim_zero_cat

from project.data.samples import stack
from project.data.threads import stream_map
from project.tasks.polygon import coco
from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, parts, paths, vertex_count
from project.tasks.polygon.tokens import Detections

_THICKNESS = 5
_PIECE = 2.0  # pixels of outline per tangent


class Instances(TypedDict):
    """One tile's K shapes, in the form of torchmetrics' detection metrics, and as geometries."""

    masks: Tensor  # bool (K, S, S)
    boxes: Tensor  # xyxy (K, 4)
    labels: Tensor  # zeros (K,)
    scores: NotRequired[Tensor]  # (K,), in predictions
    shapes: Shapes
    vertices: int
    measured: NotRequired[dict[str, Any]]  # in predictions: see `tile_rows`


def instances(shapes: Shapes, size: int, geometry: Geometry, confidence: np.ndarray | None = None) -> Instances:
    if geometry == "polygons":
        masks = filled(shapes, size)
    else:
        masks = np.array([stroked(as_shapes([line]), size, size) for line in shapes], bool).reshape(-1, size, size)
    result = Instances(
        masks=torch.from_numpy(masks),
        boxes=torch.from_numpy(shapely.bounds(shapes)).float(),
        labels=torch.zeros(len(shapes), dtype=torch.long),
        shapes=shapes,
        vertices=vertex_count(shapes),
    )
    if confidence is not None:
        result["scores"] = torch.from_numpy(confidence)
    return result


def union(tile: Instances) -> np.ndarray:
    return tile["masks"].cpu().numpy().max(0, initial=False)


def mask_scores(found: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """torchmetrics counts the pixels. Its own ratios are float32, which would change the scores that runs record."""
    counts = binary_stat_scores(torch.from_numpy(found)[None], torch.from_numpy(truth)[None], validate_args=False)
    shared, false_positives, _, false_negatives, _ = counts.tolist()
    wrong = false_positives + false_negatives
    return {
        "iou": shared / (shared + wrong) if shared + wrong else 1.0,
        "f1": 2 * shared / (2 * shared + wrong) if shared + wrong else 1.0,
        "accuracy": 1 - wrong / found.size,
    }


def tile_scores(found: Instances, truth: Instances) -> dict[str, float]:
    """The mask scores, and C-IoU: the IoU reduced by the relative difference in vertex counts."""
    scores, count, true_count = mask_scores(union(found), union(truth)), found["vertices"], truth["vertices"]
    return scores | {"ciou": scores["iou"] * (1 - abs(count - true_count) / (count + true_count + 1e-9))}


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
    rings, errors = shapely.get_parts(true.boundary), []
    for region in parts(shapely.union_all(found), "polygons"):
        if region.intersection(true).area > region.area / 2:
            # No point of the region is further from the nearest ring than this, so further rings do not matter.
            gaps, diagonal = shapely.distance(region.envelope, rings), math.dist(region.bounds[:2], region.bounds[2:])
            outline = shapely.multilinestrings(rings[gaps <= gaps.min() + diagonal])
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


class TileMean(Metric):
    """The mean of each of `names` over the values that `measure` gives for each tile."""

    names: tuple[str, ...]
    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in self.names:
            self.add_state(name, [], "cat")

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        raise NotImplementedError

    def update(self, preds: Sequence[Instances], target: Sequence[Instances]) -> None:
        tiles = [_measured(self, *pair) for pair in zip(preds, target, strict=True)]
        for name in self.names:
            values = [value for tile in tiles for value in tile.get(name, ())]
            getattr(self, name).append(torch.tensor(values, dtype=torch.float64, device=self.device))

    def compute(self) -> dict[str, Tensor]:
        columns = {name: dim_zero_cat(getattr(self, name)).cpu().numpy() for name in self.names}
        return {name: torch.tensor(values.mean()) for name, values in columns.items() if len(values)}


class IoU(TileMean):
    """IoU, C-IoU, F1 and accuracy of the masks, by tile as published. torchmetrics' `JaccardIndex` pools all pixels."""

    names = ("iou", "ciou", "f1", "accuracy")

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        return {name: [value] for name, value in tile_scores(found, truth).items()}


class BaselineIoU(TileMean):
    """The IoU of marking either everything or nothing, whichever is better."""

    names = ("everything", "nothing")

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        covered = union(truth).mean()
        return {"everything": [covered], "nothing": [float(covered == 0)]}

    def compute(self) -> dict[str, Tensor]:
        return {"baseline_iou": torch.maximum(*super().compute().values())}


class VertexRatio(TileMean):
    names = ("n_ratio",)

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        return {"n_ratio": [found["vertices"] / truth["vertices"]]} if truth["vertices"] else {}


class OutlineIoU(TileMean):
    """The mask scores of the drawn outlines."""

    names = ("topo_iou", "topo_f1", "topo_accuracy")

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        size = truth["masks"].shape[-1]
        scores = mask_scores(stroked(found["shapes"], size, size), stroked(truth["shapes"], size, size))
        return {f"topo_{name}": [value] for name, value in scores.items()}


class PoLiS(TileMean):
    """With `published`, closing points count, and tiles at distance 0 are left out."""

    names = ("polis",)

    def __init__(self, published: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.published = published

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        distance = polis(found["shapes"], truth["shapes"], self.published)
        return {} if distance is None or (self.published and distance == 0) else {"polis": [distance]}


class MaxTangentAngle(TileMean):
    names = ("mta",)

    def measure(self, found: Instances, truth: Instances) -> dict[str, list[float]]:
        return {"mta": tangent_errors(found["shapes"], truth["shapes"])}


class MaskAP(Metric):
    """COCO's AP and AR. `coco` says why this is not torchmetrics' `MeanAveragePrecision`."""

    full_state_update = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in coco.Matches._fields:
            self.add_state(name, [], "cat")

    def measure(self, found: Instances, truth: Instances) -> dict[str, np.ndarray]:
        masks, confidence, true_masks = (t.cpu().numpy() for t in (found["masks"], found["scores"], truth["masks"]))
        return coco.match(masks, confidence, true_masks, shapely.area(truth["shapes"]))._asdict()

    def update(self, preds: Sequence[Instances], target: Sequence[Instances]) -> None:
        for found, truth in zip(preds, target, strict=True):
            for name, values in _measured(self, found, truth).items():
                getattr(self, name).append(torch.from_numpy(values).to(self.device))

    def compute(self) -> dict[str, Tensor]:
        matches = coco.Matches(*(dim_zero_cat(getattr(self, name)).cpu().numpy() for name in coco.Matches._fields))
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in coco.summarise([matches]).items()}


def tile_metrics(geometry: Geometry) -> MetricCollection:
    metrics: list[Any] = [IoU(), BaselineIoU(), VertexRatio()]
    if geometry == "polygons":
        metrics += [PoLiS(), OutlineIoU(), MaxTangentAngle(), MaskAP()]
    return MetricCollection(metrics, compute_groups=False)


def tile_rows(found: Sequence[Detections], truth: Sequence[Shapes], size: int, geometry: Geometry) -> dict[str, Any]:
    """A batch's rows. Every rank updates the metrics with every tile, so their geometry is done here, only once."""
    metrics = list(tile_metrics(geometry).values())

    def row(pair: tuple[Detections, Shapes]) -> dict[str, Any]:
        preds, target = (
            instances(pair[0].shapes, size, geometry, pair[0].confidence),
            instances(pair[1], size, geometry),
        )
        preds["measured"] = {type(metric).__name__: _measured(metric, preds, target) for metric in metrics}
        ours, theirs = union(preds), union(target)
        result = {"preds": preds, "target": target, "found": pair[0], "scores": tile_scores(preds, target)}
        return result | {
            "labelled": theirs.any(),
            "areas": np.array([(ours & theirs).sum(), (ours | theirs).sum(), size**2]),
        }

    return stack(list(stream_map(row, zip(found, truth, strict=True))))


def _measured(metric: Any, found: Instances, truth: Instances) -> dict[str, Any]:
    known = found.get("measured", {})
    return known[type(metric).__name__] if type(metric).__name__ in known else metric.measure(found, truth)


class PublishedScores(MetricCollection):
    """The original's scores of polygons, for comparison with its figures.

    They leave out tiles without a prediction, count closing points (two in a prediction, one in the truth), and take
    holes for buildings.
    """

    def __init__(self) -> None:
        metrics: list[Any] = [IoU(), VertexRatio(), PoLiS(published=True), OutlineIoU(), MaxTangentAngle(), MaskAP()]
        super().__init__(metrics, compute_groups=False)

    def update(self, preds: Sequence[Instances], target: Sequence[Instances]) -> None:  # type: ignore[override]
        pairs = [self._as_published(found, truth) for found, truth in zip(preds, target, strict=True)]
        for metric in self.values():
            kept = [pair for pair in pairs if len(pair[0]["shapes"]) or isinstance(metric, MaskAP)]
            metric.update([found for found, _ in kept], [truth for _, truth in kept])

    @staticmethod
    def _as_published(found: Instances, truth: Instances) -> tuple[Instances, Instances]:
        size, truth = truth["masks"].shape[-1], truth.copy()
        rings = as_shapes(shapely.Polygon(ring) for shape in found["shapes"] for ring in paths(shape))
        found = instances(rings, size, "polygons", np.ones(len(rings)))
        found["vertices"] += 2 * len(rings)
        truth["masks"] = torch.from_numpy(filled(truth["shapes"], size, holes=False))
        truth["vertices"] = sum(len(shape.exterior.coords) for shape in truth["shapes"])
        return found, truth
