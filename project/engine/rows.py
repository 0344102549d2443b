"""Per-sample results, gathered from all devices so that each sample counts exactly once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from project.engine.distributed import from_all_ranks

# One entry per sample under each key: a tensor's first axis, or a list.
Rows = dict[str, Any]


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
