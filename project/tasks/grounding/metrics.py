"""Scores of predicted boxes. Boxes are xyxy, (N, 4), and a box's width is x2 - x1."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torchmetrics import Metric
from torchmetrics.functional.detection import intersection_over_union
from torchmetrics.utilities import dim_zero_cat

from project.engine.intervals import Interval, share_interval

PERCENTS = range(50, 95, 5)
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
