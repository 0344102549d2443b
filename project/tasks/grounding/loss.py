"""The two models' losses: a softmax over all candidates, and the error of the boxes at the positive ones."""

import torch
import torch.nn.functional as F

from project.tasks.grounding.network.anchors import Anchors, offsets
from project.tasks.grounding.network.frozen import centrality, overlap_and_union


def grounding_loss(
    outputs: torch.Tensor, boxes: torch.Tensor, anchors: Anchors, box_weight: float
) -> dict[str, torch.Tensor]:
    """Batch means, in float32, for outputs (N, K, 5) and xyxy boxes (N, 4) in input pixels."""
    outputs = outputs.float()
    positive, targets = anchors.assign(boxes)
    predicted = offsets(outputs.gather(1, positive[:, None, None].expand(-1, 1, 4))[:, 0])
    score = F.cross_entropy(outputs[..., 4], positive)
    box = box_weight * (predicted - targets).square().sum(1).mean()
    return {"loss": score + box, "score": score, "box": box}


def cell_loss(
    logits: torch.Tensor, proposed: torch.Tensor, cells: torch.Tensor, boxes: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Batch means, for logits (N, P, C), the cells' boxes (N, C, 4) and centres (C, 2), and true boxes (N, P, 4).

    The cells near a box's centre should be picked, and should propose that box, as GIoU and L1 measure it.
    """
    weights = (3 * centrality(cells, boxes, 0.01)).softmax(2)
    proposed, boxes = proposed[:, None], boxes[:, :, None]
    overlap, union = overlap_and_union(proposed, boxes)
    width, height = (proposed.maximum(boxes)[..., 2:] - proposed.minimum(boxes)[..., :2]).unbind(3)
    errors = 2 - overlap / union - union / (width * height + 1e-9) + (proposed - boxes).abs().sum(3)
    score, box = -(weights * logits.log_softmax(2)).sum(2).mean(), 2 * (weights * errors).sum(2).mean()
    return {"loss": score + box, "score": score, "box": box}
