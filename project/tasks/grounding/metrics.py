"""Scores of predicted boxes. Boxes are xyxy, (N, 4), and a box's width is x2 - x1."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.functional.detection import intersection_over_union
from torchmetrics.utilities import dim_zero_cat

from project.engine.intervals import Interval, share_interval

PERCENTS = range(50, 95, 5)
_GRID = 20  # steps along each side, for the fixed box
_MAX_FITTED_BOXES = 1000
_CHUNK = 64  # pairs; torchmetrics compares every box with every other

Detections = Sequence[Mapping[str, torch.Tensor]]


def paired_iou(first: np.ndarray | torch.Tensor, second: np.ndarray | torch.Tensor) -> np.ndarray:
    """The IoU of each box with its counterpart, in float64. That of two empty boxes is 0."""
    chunks = (torch.as_tensor(boxes).cpu().double().split(_CHUNK) for boxes in (first, second))
    ious = [intersection_over_union(a, b, aggregate=False).diagonal() for a, b in zip(*chunks, strict=True)]
    return torch.cat(ious).nan_to_num().abs().numpy()


def precisions(ious: np.ndarray) -> dict[str, float]:
    """The mean IoU, and the share of IoUs strictly above each threshold: `pr50` to `pr90`."""
    shares = {f"pr{percent}": float((ious > percent / 100).mean()) for percent in PERCENTS}
    return {"pr50": shares["pr50"], "mean_iou": float(ious.mean())} | shares


def fixed_box_precision(boxes: np.ndarray) -> float:
    """Pr@0.5 of the one box on a grid that suits these best. All are in shares of their image's sides."""
    distinct, counts = np.unique(boxes, axis=0, return_counts=True)
    step = 1 + len(distinct) // _MAX_FITTED_BOXES
    fitted, weights = distinct[::step].astype(np.float32), counts[::step].astype(np.float32)
    spans = np.array(list(itertools.combinations(np.linspace(0, 1, _GRID + 1), 2)), np.float32)
    across, down = (
        (np.minimum(spans[:, 1:], fitted[:, axis + 2]) - np.maximum(spans[:, :1], fitted[:, axis])).clip(0)
        for axis in (0, 1)
    )
    lengths, areas = spans[:, 1] - spans[:, 0], (fitted[:, 2:] - fitted[:, :2]).prod(1)
    # An IoU is above a half where the overlap is more than a third of both areas together.
    hits = [
        (3 * overlap * down > width * lengths[:, None] + areas) @ weights
        for overlap, width in zip(across, lengths, strict=True)
    ]
    x, y = np.unravel_index(np.argmax(hits), (len(spans), len(spans)))
    best = np.column_stack([spans[x], spans[y]]).ravel()
    return float((paired_iou(np.tile(best, (len(distinct), 1)), distinct) > 0.5) @ counts / len(boxes))


def breakdown(hits: np.ndarray, boxes: np.ndarray, words: np.ndarray) -> dict[str, float]:
    """Pr@0.5 by the true box's share of its image and by the phrase's length. A group without phrases is left out."""
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    groups = {
        "small": areas < 0.05,
        "medium": (areas >= 0.05) & (areas < 0.2),
        "large": areas >= 0.2,
        "1_to_2_words": words <= 2,
        "3_to_5_words": (words > 2) & (words <= 5),
        "over_5_words": words > 5,
    }
    return {f"pr50_{name}": float(hits[members].mean()) for name, members in groups.items() if members.any()}


def hits_interval(hits: Sequence[np.ndarray]) -> Interval:
    """The interval of a share of phrases, from each image's booleans.

    An image's phrases tend to fail together, so they count as the number of independent ones that would vary as much.
    """
    found, asked = np.array([(image.sum(), len(image)) for image in hits], np.float64).T
    share = found.sum() / asked.sum()
    variance = np.square(found - share * asked).sum() / asked.sum() ** 2
    count = min(share * (1 - share) / variance, asked.sum()) if variance else len(hits)
    return share_interval(share, max(1, round(count)))


def detections(boxes: np.ndarray) -> dict[str, torch.Tensor]:
    """One image's boxes (P, 4), or (P, 5) with scores, for a detection metric. A label is the phrase's number."""
    values = torch.tensor(boxes)
    scores = {"scores": values[:, 4]} if values.shape[1] == 5 else {}
    return {"boxes": values[:, :4], **scores, "labels": torch.arange(len(values))}


class PrecisionAtIoU(Metric):
    """`precisions` over all phrases. It takes a dict per image, whose `boxes` (P, 4) are paired in order.

    torchmetrics' `IntersectionOverUnion` has no such shares, and gives its mean in float32.
    """

    higher_is_better = True
    full_state_update = False
    ious: list[torch.Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("ious", [], dist_reduce_fx="cat")

    def update(self, preds: Detections, target: Detections) -> None:
        predicted, true = (torch.cat([image["boxes"] for image in images]) for images in (preds, target))
        self.ious.append(torch.from_numpy(paired_iou(predicted, true)).to(self.device))

    def compute(self) -> dict[str, torch.Tensor]:
        scores = precisions(dim_zero_cat(self.ious).cpu().numpy())
        return {name: torch.tensor(score, dtype=torch.float64) for name, score in scores.items()}
