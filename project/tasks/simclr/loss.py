"""NT-Xent, the normalised temperature-scaled cross-entropy."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


def unit(projections: torch.Tensor) -> torch.Tensor:
    """Unit vectors, in at least float32."""
    return F.normalize(projections.to(torch.promote_types(projections.dtype, torch.float32)), dim=-1)


def nt_xent(own: torch.Tensor, every: torch.Tensor, start: int, temperature: float) -> torch.Tensor:
    """The mean loss of the unit vectors `own` (2N, D), which hold N first views and then their N second views.

    They are scored against `every` (M, D), in which they stand from row `start` on. All others there are negatives.
    """
    count = len(own)
    with torch.autocast(own.device.type, enabled=False):
        logits = own @ every.T / temperature  # (2N, M)
        rows = torch.arange(count, device=own.device)
        itself = torch.arange(len(every), device=own.device) == (start + rows)[:, None]
        return F.cross_entropy(logits.masked_fill(itself, -torch.inf), start + (rows + count // 2) % count)


class GatherAcrossRanks(torch.autograd.Function):
    """Concatenates all ranks' rows. Each gets back the sum of all ranks' gradients for its own, which DDP averages."""

    @staticmethod
    def forward(context: Any, rows: torch.Tensor) -> torch.Tensor:
        parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, rows.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return gradient.chunk(dist.get_world_size())[dist.get_rank()]
