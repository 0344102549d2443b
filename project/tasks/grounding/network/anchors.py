"""Anchors: the published sets, fitting them, and the mapping between boxes and the heads' outputs.

Boxes are xyxy in the network's input pixels. Outputs are (N, K, 5): x, y, w, h and score of each of K candidates,
ordered by level, anchor, row and column.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

STRIDES = (32, 16, 8)
PER_LEVEL = 3
PUBLISHED_AT = 416  # pixels
PUBLISHED = {
    "coco": [(373, 326), (156, 198), (116, 90), (59, 119), (62, 45), (30, 61), (33, 23), (16, 30), (10, 13)],
    "referit": [(329, 285), (381, 163), (156, 207), (331, 93), (82, 148), (149, 79), (48, 86), (78, 46), (30, 36)],
    "flickr": [(352, 294), (369, 169), (209, 263), (204, 132), (124, 205), (82, 121), (137, 71), (55, 58), (29, 26)],
}
_MARGIN = 1e-4  # keeps a centre's offset away from 0 and 1
_MIN_CELLS = 3  # a box suits the coarsest level on which it is this many cells across
_GOOD_FIT = 0.7  # a mean IoU
_ROUNDS, _MAX_FITTED_BOXES = 30, 20_000


def is_input_size(side: int) -> bool:
    """Whether the coarsest level has a whole number of cells a side, and at least two."""
    return side % STRIDES[0] == 0 and side >= 2 * STRIDES[0]


def shape_iou(sizes: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    """The IoU (N, A) of boxes with the same centre, from widths and heights (N, 2) and (A, 2)."""
    overlap = torch.minimum(sizes[:, None], anchors).prod(2)
    return overlap / (sizes.prod(1)[:, None] + anchors.prod(1) - overlap)


def fit_anchors(sizes: np.ndarray) -> list[list[float]]:
    """Nine anchors for boxes of these widths and heights (N, 2), found without randomness.

    Clustering all boxes into nine would hand small objects to the coarse level, and make the scores of near-equal
    anchors compete, whenever a set's objects are of one size. So each level gets the boxes that suit its stride.
    """
    ordered = torch.from_numpy(sizes[np.lexsort((sizes[:, 0], sizes.prod(1)))]).clamp(min=1)
    ordered, anchors = ordered[:: 1 + len(ordered) // _MAX_FITTED_BOXES], []
    for stride in STRIDES:
        suited = (ordered.prod(1).sqrt() >= _MIN_CELLS * stride) | (stride == STRIDES[-1])
        centres = _cluster(ordered[suited]) if suited.any() else [[(_MIN_CELLS + 1.0) * stride] * 2]
        anchors += (centres + centres[-1:] * PER_LEVEL)[:PER_LEVEL]  # of equal anchors, only the first is ever positive
        ordered = ordered[~suited]
    return anchors


def _cluster(ordered: torch.Tensor) -> list[list[float]]:
    """k-means by IoU on sizes in order of area, with as few centres as fit them well. The largest comes first."""
    for count in range(1, PER_LEVEL + 1):
        centres = ordered[((torch.arange(count) + 0.5) * len(ordered) / count).long()]
        for _ in range(_ROUNDS):
            fits, nearest = shape_iou(ordered, centres).max(1)
            for centre in nearest.unique():
                centres[centre] = ordered[nearest == centre].log().mean(0).exp()
        if fits.mean() >= _GOOD_FIT:
            break
    return centres[centres.prod(1).argsort(descending=True, stable=True)].round(decimals=2).tolist()


def offsets(outputs: torch.Tensor) -> torch.Tensor:
    """The predicted centre within its cell and the log of the size over the anchor's, (..., 4)."""
    return torch.cat([outputs[..., :2].sigmoid().clamp(_MARGIN, 1 - _MARGIN), outputs[..., 2:4]], -1)


class Anchors(nn.Module):
    """Nine widths and heights, three to a level, on an input of `image_size` pixels a side."""

    sizes: torch.Tensor
    layout: torch.Tensor  # per anchor: stride, cells a side, first candidate
    candidates: torch.Tensor  # per candidate: column, row, stride, width, height

    def __init__(self, sizes: Sequence[Sequence[float]], image_size: int) -> None:
        super().__init__()
        layout, candidates = [], []  # type: ignore[var-annotated]
        for number, size in enumerate(sizes):
            stride = STRIDES[number // PER_LEVEL]
            side = image_size // stride
            layout.append((stride, side, len(candidates)))
            candidates += [(column, row, stride, *size) for row in range(side) for column in range(side)]
        self.register_buffer("sizes", torch.tensor(sizes, dtype=torch.float32), persistent=False)
        self.register_buffer("layout", torch.tensor(layout), persistent=False)
        self.register_buffer("candidates", torch.tensor(candidates, dtype=torch.float32), persistent=False)

    def assign(self, boxes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each box's one positive candidate (N,), and the `offsets` (N, 4) that it should predict."""
        sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
        anchor = shape_iou(sizes, self.sizes).argmax(1)
        stride, side, first = self.layout[anchor].split(1, 1)
        centre = (boxes[:, :2] + boxes[:, 2:]) / (2 * stride)
        cell = centre.long().minimum(side - 1)
        positive = first + side * cell[:, 1:] + cell[:, :1]
        return positive[:, 0], torch.cat([centre - cell, (sizes / self.sizes[anchor]).log()], 1)

    def decode(self, outputs: torch.Tensor, count: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """The `count` likeliest boxes (N, count, 4), unclipped, and their probabilities (N, count)."""
        outputs = outputs.float()
        scores, best = outputs[..., 4].softmax(1).topk(min(count, outputs.shape[1]))
        predicted, chosen = offsets(outputs.gather(1, best[..., None].expand(-1, -1, 4))), self.candidates[best]
        centre = (chosen[..., :2] + predicted[..., :2]) * chosen[..., 2:3]
        half = chosen[..., 3:] * predicted[..., 2:].exp() / 2
        return torch.cat([centre - half, centre + half], -1), scores
