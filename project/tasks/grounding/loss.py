"""One softmax over all candidates, and a squared error at the positive one."""

import torch
import torch.nn.functional as F

from project.tasks.grounding.network.anchors import Anchors, offsets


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
