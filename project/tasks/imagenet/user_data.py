"""The labels and classes of the user's own Dataset or DataLoader."""

from typing import Any

import torch

from project.engine.user_data import UserBatches
from project.errors import UserError


def as_labels(given: Any) -> torch.Tensor:
    """Classes (N,), or multi-label booleans (N, classes)."""
    try:
        labels = torch.as_tensor(given)
    except (TypeError, ValueError):
        labels = torch.empty(0, 0)
    if labels.ndim == 2 and labels.shape[1] > 1:
        return labels > 0.5
    if labels.ndim != 1 or labels.is_floating_point():
        raise UserError(
            "A batch's label must be one whole number for each image: its class, from 0. For several classes an image, "
            "give a tensor with a 0 or 1 for each class."
        )
    return labels.long()


def all_labels(batches: UserBatches) -> torch.Tensor:
    stored = batches.dataset_attribute("targets")
    return torch.cat([as_labels(batch["label"]) for batch in batches]) if stored is None else as_labels(stored)


def find_classes(batches: UserBatches, inherited: list[str] | None) -> list[str]:
    if (named := batches.dataset_attribute("classes")) is not None:
        return list(map(str, named))
    first = as_labels(batches.first["label"])
    count = first.shape[1] if first.ndim == 2 else max(2, int(all_labels(batches).max()) + 1)
    return inherited if inherited and count <= len(inherited) else list(map(str, range(count)))
