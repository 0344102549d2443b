"""What ranks tell each other: tensors inside a compiled step, and small values between the hosts."""

import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

_exchanges = itertools.count()


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over ranks, without a gradient. Unlike `dist.all_reduce` it changes nothing in place, so it compiles."""
    return functional.wait_tensor(
        torch.ops._c10d_functional.all_reduce(tensor.contiguous(), "sum", dist.group.WORLD.group_name)  # type: ignore[union-attr]
    )


class _SumAcrossRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: torch.Tensor) -> torch.Tensor:
        return all_reduce_sum(tensor)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return all_reduce_sum(gradient)


def gather_across_ranks(rows: torch.Tensor) -> torch.Tensor:
    """Concatenate all ranks' rows. Each gets back the sum of all ranks' gradients for its own, which DDP averages."""
    rank, zeros = dist.get_rank(), torch.zeros_like(rows)
    return _SumAcrossRanks.apply(torch.cat([zeros] * rank + [rows] + [zeros] * (dist.get_world_size() - rank - 1)))


def broadcast_buffers(module: torch.nn.Module) -> None:
    for buffer in module.buffers() if world_size() > 1 else ():
        dist.broadcast(buffer, 0)


def from_all_ranks(value: Any) -> list[Any]:
    """Each rank's `value`, which may be large. On a GPU this waits for the device."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def exchange(text: str) -> list[str]:
    """Each rank's short `text`, without waiting for a device.

    It goes through the store at which the ranks met. A second, gloo, process group would have to find the other
    hosts by their names, which on many clusters resolve to loopback.
    """
    if world_size() == 1:
        return [text]
    store, number, rank = dist.group.WORLD.get_group_store(), next(_exchanges), dist.get_rank()  # type: ignore[union-attr]
    store.set(f"quintet/{number}/{rank}", text)
    texts = store.multi_get([f"quintet/{number}/{other}" for other in range(dist.get_world_size())])
    store.delete_key(f"quintet/{number - 1}/{rank}")  # every rank has read it by now
    return [text.decode() for text in texts]
