"""The encoder, its projection head, and the linear probe that watches it."""

import torch
from torch import nn

from project.engine.backbones import Normalise, feature_width


def projection_head(features: int, width: int, projection: int, norm: bool) -> nn.Sequential:
    """Two layers: with batch norm after each as in the paper, or without as in the original program."""
    if not norm:
        return nn.Sequential(nn.Linear(features, width), nn.ReLU(), nn.Linear(width, projection, bias=False))
    return nn.Sequential(
        nn.Linear(features, width, bias=False),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, projection, bias=False),
        nn.BatchNorm1d(projection),
    )


class Encoder(nn.Module):
    """Maps images (N, 3, H, W), uint8 or in 0..1, to the backbone's pooled features (N, D)."""

    def __init__(self, normalise: Normalise, backbone: nn.Module, head: nn.Module, classes: int) -> None:
        super().__init__()
        self.normalise, self.backbone, self.head = normalise, backbone, head
        # Made last and set to zero, so that having labels changes nothing else about a run.
        self.probe = nn.Linear(feature_width(backbone), classes) if classes else None
        for parameter in self.probe.parameters() if self.probe else ():
            nn.init.zeros_(parameter)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.backbone(self.normalise(images))
