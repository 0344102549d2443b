"""NT-Xent, the normalised temperature-scaled cross-entropy."""

import torch
import torch.nn.functional as F


def unit(projections: torch.Tensor) -> torch.Tensor:
    """Unit vectors, in at least float32."""
    return F.normalize(projections.to(torch.promote_types(projections.dtype, torch.float32)), dim=-1)


def nt_xent(anchors: torch.Tensor, candidates: torch.Tensor, start: int, temperature: float) -> torch.Tensor:
    """The mean loss of the unit vectors `anchors` (2N, D), which hold N first views and then their N second views.

    They are scored against `candidates` (M, D), in which they stand from row `start` on. All others are negatives.
    """
    count = len(anchors)
    with torch.autocast(anchors.device.type, enabled=False):
        logits = anchors @ candidates.T / temperature  # (2N, M)
        rows = torch.arange(count, device=anchors.device)
        itself = torch.arange(len(candidates), device=anchors.device) == (start + rows)[:, None]
        return F.cross_entropy(logits.masked_fill(itself, -torch.inf), start + (rows + count // 2) % count)
