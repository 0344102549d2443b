"""A U-Net on any trunk, with three maps as its output, and its loss."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.engine.backbones import UserBackbone, freeze_unused
from project.errors import UserError

MAPS = ("interior", "boundary", "distance")


def _convolution(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(maps, tuple(size), mode="bilinear")


class DenseNet(nn.Module):
    """From images (B, bands, H, W), uint8 or in 0..1, to the logits of `MAPS` (B, 3, H, W).

    backbone: returns a feature map, or a list of them from fine to coarse.
    size: a side of the images in training. With `fixed_size`, the backbone takes no other.
    """

    def __init__(
        self, normalise: nn.Module, backbone: Any, bands: int, width: int, size: int, fixed_size: bool = False
    ) -> None:
        super().__init__()
        self.normalise, self.backbone = normalise, backbone
        self.bands, self.size, self.fixed_size = bands, size, fixed_size
        channels = self._probe()
        self.lateral = nn.ModuleList(_convolution(count, width, 1) for count in channels)
        self.merge = nn.ModuleList(_convolution(width, width) for _ in channels)
        # Most trunks begin at a quarter of the resolution or less, which is too coarse for the wall between two roofs.
        self.detail = _convolution(bands, width // 2, stride=2)
        self.narrow = nn.Conv2d(width, width // 2, 1)
        self.output = nn.Sequential(_convolution(width // 2, width // 2), nn.Conv2d(width // 2, len(MAPS), 1))

    def forward(self, images: Tensor) -> Tensor:
        images, merged = self.normalise(images), None
        for features, lateral, merge in reversed(
            list(zip(self._features(images), self.lateral, self.merge, strict=True))
        ):
            features = lateral(features)
            merged = merge(features if merged is None else features + _resized(merged, features.shape[2:]))
        detail = self.detail(images)
        logits = self.output(detail + _resized(self.narrow(merged), detail.shape[2:]))
        return _resized(logits.to(torch.promote_types(logits.dtype, torch.float32)), images.shape[2:])

    def _features(self, images: Tensor) -> list[Tensor]:
        output = self.backbone(images)
        maps = list(output) if isinstance(output, list | tuple) else [output]
        if not all(isinstance(features, Tensor) and features.ndim == 4 for features in maps):
            raise UserError(
                "For the dense head, the backbone must return a feature map (N, D, H, W) or a list of them."
            )
        channels_last = getattr(self.backbone, "output_fmt", None) == "NHWC"
        return [features.permute(0, 3, 1, 2) for features in maps] if channels_last else maps

    def _probe(self) -> list[int]:
        """The channels of each feature map. Parameters that none depends on are taken out of training."""
        if isinstance(self.backbone, UserBackbone):
            self.backbone.example_output(self.size, self.bands)
        like = next(self.backbone.parameters(), torch.empty(0))
        images = like.new_zeros(1, self.bands, self.size, self.size)
        freeze_unused(self.backbone, lambda: self._features(images))
        training = self.backbone.training
        with torch.no_grad():
            self.backbone.eval()
            maps = self._features(images)
        self.backbone.train(training)
        return [features.shape[1] for features in maps]


def map_losses(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """`targets` is uint8 (B, 3, H, W). Dice is by image."""
    maps = (targets / 255).to(logits.dtype)
    entropy = F.binary_cross_entropy_with_logits(logits, maps, reduction="none").mean((0, 2, 3))
    found, true = logits[:, :2].sigmoid(), maps[:, :2]
    # The constant keeps a crop with next to nothing in it from counting as much as a full one.
    smooth = 0.01 * logits.shape[2] * logits.shape[3]
    dice = 1 - ((2 * (found * true).sum((2, 3)) + smooth) / ((found + true).sum((2, 3)) + smooth)).mean(0)
    interior, boundary, distance = entropy[0] + dice[0], entropy[1] + dice[1], 2 * entropy[2]
    return {"loss": interior + boundary + distance, "interior": interior, "boundary": boundary, "distance": distance}
