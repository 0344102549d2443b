"""COCO's mask rasterisation and its AP and AR, which give pycocotools' numbers without needing it.

torchmetrics' `MeanAveragePrecision` needs pycocotools, which the core install lacks. It also sizes a truth by its
mask unless told otherwise, and keeps every mask until the end.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FINE = 5  # COCO walks an outline on a grid this many times finer
_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_SIZES = {"": (0, np.inf), "_small": (0, 32**2), "_medium": (32**2, 96**2), "_large": (96**2, np.inf)}
_MAX_DETECTIONS = 100  # detections per tile


def rasterise(ring: np.ndarray, size: int) -> np.ndarray:
    """The pixels (size, size) inside a ring of (x, y)."""
    start = (_FINE * ring + 0.5).astype(np.int64)
    end = np.roll(start, -1, 0)
    span = np.abs(end - start)
    major, steps = (span[:, 1] > span[:, 0]).astype(int), span.max(1)
    edges = np.arange(len(ring))
    backward = start[edges, major] > end[edges, major]
    origin = np.where(backward[:, None], end, start)
    slope = (np.where(backward[:, None], start, end) - origin) / np.maximum(steps, 1)[:, None]
    edge = np.repeat(edges, steps + 1)
    along = np.arange(len(edge)) - (np.cumsum(steps + 1) - steps - 1)[edge]
    along = np.where(backward[edge], steps[edge] - along, along)
    u, v = (origin[edge] + slope[edge] * along[:, None] + 0.5).astype(np.int64).T
    # Wherever the outline passes a column's centre, all pixels below change sides.
    column, offset = np.divmod(np.where(u[1:] < u[:-1], u[1:], u[1:] - 1), _FINE)
    passes = (u[1:] != u[:-1]) & (offset == _FINE // 2) & (column >= 0) & (column < size)
    row = np.ceil(((np.minimum(v[1:], v[:-1]) + 0.5) / _FINE - 0.5).clip(0, size)).astype(np.int64)
    changes = np.zeros((size + 1, size), bool)
    np.logical_xor.at(changes, (row[passes], column[passes]), True)
    if passes.any():
        crossed = changes[row[passes].min() : row[passes].max() + 1, column[passes].min() : column[passes].max() + 1]
        np.logical_xor.accumulate(crossed, out=crossed)
    return changes[:size]


class Matches(NamedTuple):
    """Detections, each tile's best first. Several tiles' matches are joined along each field's first axis."""

    confidence: np.ndarray
    rank: np.ndarray  # within the tile
    outcome: np.ndarray  # (detections, sizes, thresholds): 1 hit, 0 miss, -1 ignored
    truths: np.ndarray  # (tiles, sizes)


def match(found: np.ndarray, confidence: np.ndarray, truth: np.ndarray, sizes: np.ndarray) -> Matches:
    """Match masks (count, size, size) greedily, at each threshold and for each class of the truths' `sizes`."""
    order = np.argsort(-confidence, kind="stable")[:_MAX_DETECTIONS]
    packed, true_packed = (np.packbits(masks, axis=-1) for masks in (found[order], truth))
    areas, true_areas = (np.bitwise_count(masks).sum((1, 2)) for masks in (packed, true_packed))
    low, high = np.array(list(_SIZES.values())).T[..., None]
    counts = (sizes >= low) & (sizes <= high)  # (sizes, truths)
    outcome = np.where((areas >= low) & (areas <= high), 0, -1).astype(np.int8)[:, None].repeat(len(_THRESHOLDS), 1)
    free = np.ones((len(_SIZES), len(_THRESHOLDS), len(truth)), bool)
    for index, mask in enumerate(packed if len(truth) else ()):
        rows = mask.any(1)
        shared = np.bitwise_count(mask[rows] & true_packed[:, rows]).sum((1, 2))
        iou = shared / np.maximum(areas[index] + true_areas - shared, 1)
        # A truth of the right size comes before any other, and of equals the last one wins.
        merit = (free & (iou >= _THRESHOLDS[:, None])) * (iou + counts[:, None])
        size, threshold = np.nonzero(merit.any(2))
        best = len(truth) - 1 - merit[size, threshold, ::-1].argmax(1)
        free[size, threshold, best] = False
        outcome[size, threshold, index] = np.where(counts[size, best], 1, -1)
    return Matches(confidence[order], np.arange(len(order)), outcome.transpose(2, 0, 1), counts.sum(1)[None])


def summarise(tiles: Sequence[Matches]) -> dict[str, float]:
    """COCO's twelve figures, less those of a size that no truth has."""
    matches = Matches(*map(np.concatenate, zip(*tiles, strict=True)))
    order = np.argsort(-matches.confidence, kind="stable")
    outcomes, ranks = matches.outcome[order].transpose(1, 2, 0), matches.rank[order]
    scores: dict[str, float] = {}
    for size, outcome, truths in zip(_SIZES, outcomes, matches.truths.sum(0), strict=True):
        if not truths:
            continue
        precision = [_average_precision(row[row >= 0], truths) for row in outcome]
        scores |= {f"ap{size}": float(np.mean(precision)), f"ar{size}": (outcome == 1).sum(1).mean() / truths}
        if not size:
            scores |= {"ap50": precision[0], "ap75": precision[5]}
            scores |= {f"ar{most}": (outcome[:, ranks < most] == 1).sum(1).mean() / truths for most in (1, 10)}
    return scores


def _average_precision(hits: np.ndarray, truths: int) -> float:
    found = np.cumsum(hits)
    precision = np.maximum.accumulate((found / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return np.append(precision, 0)[np.searchsorted(found / truths, _RECALLS)].mean()
