"""Gathering across ranks inside a training step."""

from typing import Any

import torch
import torch.distributed as dist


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
