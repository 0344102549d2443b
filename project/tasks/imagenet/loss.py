"""Cross-entropy and binary cross-entropy on smoothed, mixed targets, with a weight for each class."""

import torch
import torch.nn.functional as F


def targets(labels: torch.Tensor, own_share: torch.Tensor, classes: int, smoothing: float) -> torch.Tensor:
    """Soft targets (N, classes) for images that are `own_share` themselves, and otherwise the image before.

    `labels` are classes (N,), or multi-label flags (N, classes), each of which is smoothed as a choice of two.
    """
    hot = (labels[:, None] == torch.arange(classes, device=labels.device) if labels.ndim == 1 else labels).float()
    return torch.lerp(hot.roll(1, 0), hot, own_share) * (1 - smoothing) + smoothing / (
        classes if labels.ndim == 1 else 2
    )


def classification_loss(
    logits: torch.Tensor, soft: torch.Tensor, binary: bool, weights: torch.Tensor | None = None
) -> torch.Tensor:
    if binary:
        return F.binary_cross_entropy_with_logits(logits, soft, pos_weight=weights)
    return F.cross_entropy(logits, soft, weights)


def balancing_weights(labels: torch.Tensor, classes: int) -> list[float]:
    """Weights under which all classes count the same; for multi-label data, each class's positives as its negatives."""
    if labels.ndim == 2:
        counts = labels.sum(0).double()
        return ((len(labels) - counts).clamp(min=1) / counts.clamp(min=1)).tolist()
    counts = labels.bincount(minlength=classes).double()
    return torch.where(counts > 0, len(labels) / counts.count_nonzero() / counts, 1).tolist()
