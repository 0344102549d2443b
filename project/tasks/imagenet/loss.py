"""Cross-entropy and binary cross-entropy on smoothed, mixed targets."""

import torch
import torch.nn.functional as F


def targets(labels: torch.Tensor, own_share: torch.Tensor, classes: int, smoothing: float) -> torch.Tensor:
    """Soft targets (N, classes) for images that are `own_share` themselves, and otherwise the image before."""
    hot = (labels[:, None] == torch.arange(classes, device=labels.device)).float()
    return torch.lerp(hot.roll(1, 0), hot, own_share) * (1 - smoothing) + smoothing / classes


def classification_loss(logits: torch.Tensor, soft: torch.Tensor, binary: bool) -> torch.Tensor:
    return F.binary_cross_entropy_with_logits(logits, soft) if binary else F.cross_entropy(logits, soft)
