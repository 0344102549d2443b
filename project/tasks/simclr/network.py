"""The encoder, its projection head, and the linear probe that watches it."""

from typing import Self

import torch
from torch import nn

from project.engine.backbones import (
    BackboneSpec,
    Normalise,
    PooledBackbone,
    create_backbone,
    feature_width,
    published_settings,
)
from project.engine.optim.layers import FineTuning
from project.tasks.simclr.methods import Method, MomentumMethod


def create_trunk(spec: BackboneSpec, size: int, pretrained: bool, any_size: bool = False) -> nn.Module:
    """A backbone that gives pooled features."""
    name, arguments = spec.backbone, {"num_classes": 0} | (spec.backbone_args or {})
    if isinstance(name, nn.Module):
        return PooledBackbone(name, size)
    if any_size and published_settings(str(name)).fixed_input_size:
        arguments = {"dynamic_img_size": True, "dynamic_img_pad": True} | arguments
    return create_backbone(str(name), pretrained, size, bool(spec.small_stem), **arguments)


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

    def __init__(
        self,
        normalise: Normalise,
        backbone: nn.Module,
        head: nn.Module,
        method: Method,
        tuning: FineTuning,
        classes: int,
    ) -> None:
        super().__init__()
        self.normalise, self.backbone, self.head, self.method, self.tuning = normalise, backbone, head, method, tuning
        tuning.freeze(backbone)
        # Made last and set to zero, so that having labels changes nothing else about a run.
        self.probe = nn.Linear(feature_width(backbone), classes) if classes else None
        for parameter in self.probe.parameters() if self.probe else ():
            nn.init.zeros_(parameter)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tuning.set_norm_modes(self.backbone)
        if isinstance(self.method, MomentumMethod):
            for own, copied in zip(self.backbone.modules(), self.method.target[0].modules(), strict=True):
                copied.training = own.training
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.backbone(self.normalise(images))
