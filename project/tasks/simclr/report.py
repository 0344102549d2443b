"""The picture that a validation leaves."""

import numpy as np
import torch

from project.data import pictures
from project.engine.datamodule import DataModule
from project.engine.scoring import Rows
from project.tasks.simclr.loss import unit


def panel(rows: Rows, data: DataModule) -> np.ndarray:
    """A row per image: itself, its two views, and its nearest neighbours in the split."""
    features = unit(rows["features"])
    chosen = torch.linspace(0, len(features) - 1, min(6, len(features))).long()
    nearest = (features[chosen] @ features.T).scatter(1, chosen[:, None], 2).topk(min(6, len(features))).indices
    lines = []
    for members in nearest:
        batch = data.fetch(data.validation, rows["index"][members].numpy())
        images, views = pictures.from_tensor(batch["image"]), pictures.from_tensor(batch["views"][:: len(members)])
        names = ["image", "view 1", "view 2", *(f"neighbour {number}" for number in range(1, len(images)))]
        line = zip([images[0], *views, *images[1:]], names, strict=True)
        lines.append([pictures.captioned(pictures.fitted(image), name) for image, name in line])
    return pictures.grid(lines)
