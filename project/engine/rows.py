"""Per-sample results, gathered from all devices so that each sample counts exactly once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

# One entry per sample under each key: a tensor's first axis, or a list.
Rows = dict[str, Any]


def from_all_ranks(value: Any) -> list[Any]:
    if not (dist.is_available() and dist.is_initialized()):
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def gather_rows(parts: Sequence[Rows]) -> Rows:
    """Join every device's parts on the host, ordered by their `index` and without the repeats that pad a split."""
    rows = _joined(from_all_ranks(_joined(parts)))
    _, first = np.unique(rows["index"].numpy(), return_index=True)
    return {
        key: column[torch.from_numpy(first)] if isinstance(column, torch.Tensor) else [column[i] for i in first]
        for key, column in rows.items()
    }


def _joined(parts: Sequence[Rows]) -> Rows:
    return {
        key: torch.cat([part[key] for part in parts]).cpu()
        if isinstance(parts[0][key], torch.Tensor)
        else [entry for part in parts for entry in part[key]]
        for key in parts[0]
    }
