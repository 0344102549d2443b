"""A classifier around any backbone, with an optional running average of its weights."""

import copy
import re
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import nn

from project.engine.backbones import Normalise


class Classifier(nn.Module):
    """Maps images (N, 3, H, W), uint8 or in 0..1, to logits (N, classes). In evaluation the average answers."""

    def __init__(self, normalise: Normalise, backbone: Any, frozen: bool, averaged: bool, mirrored: bool) -> None:
        super().__init__()
        self.normalise, self.backbone, self.frozen, self.mirrored = normalise, backbone, frozen, mirrored
        if frozen:
            backbone.requires_grad_(False)
            for layer in head_layers(backbone).values():
                layer.requires_grad_(True)
        self.average = copy.deepcopy(backbone).requires_grad_(False) if averaged else None

    @property
    def final(self) -> Any:
        return self.backbone if self.average is None else self.average

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = self.normalise(images)
        if self.training:
            return self.backbone(images).float()
        logits = self.final(images).float()
        return (logits + self.final(images.flip(-1)).float()) / 2 if self.mirrored else logits

    @torch.no_grad()
    def update_average(self, decay: float) -> None:
        pairs = zip(self.final.state_dict().values(), self.backbone.state_dict().values(), strict=True)
        averages, latest = zip(*(pair for pair in pairs if pair[0].is_floating_point()), strict=True)
        torch._foreach_lerp_(averages, latest, 1 - decay)


def head_layers(backbone: Any) -> dict[str, nn.Module]:
    """The layers with a row per class, by name. A distilled network has two."""
    head = backbone.get_classifier()
    layers = head if isinstance(head, tuple | list) else [head]
    return {name: module for name, module in backbone.named_modules() if any(module is layer for layer in layers)}


def with_head_for(
    backbone: Any, classes: list[str], tensors: Mapping[str, torch.Tensor], known: list[str]
) -> dict[str, torch.Tensor]:
    """`tensors`, whose head is for the `known` classes, with a head for `classes`: by name, and fresh for new ones."""
    places = {name: place for place, name in enumerate(known)}
    rows = [row for row, name in enumerate(classes) if name in places]
    result, heads = dict(tensors), tuple(f"{name}." for name in head_layers(backbone))
    for key, fresh in backbone.state_dict().items():
        if key.startswith(heads) and fresh.shape[:1] == (len(classes),):
            result[key] = fresh.clone()
            if rows and key in tensors and fresh.shape[1:] == tensors[key].shape[1:]:
                result[key][rows] = tensors[key][[places[classes[row]] for row in rows]]
    return result


def from_original(tensors: Mapping[str, torch.Tensor]) -> tuple[str, dict[str, torch.Tensor]]:
    """The timm name and tensor names of the original's ResNet-18 or -34, which numbers its blocks straight through."""
    deep = any(name.startswith("layers.8.") for name in tensors)
    depths = (3, 4, 6, 3) if deep else (2, 2, 2, 2)
    blocks = {
        f"layers.{n}.": name
        for n, name in enumerate(f"layer{s}.{b}." for s, d in enumerate(depths, 1) for b in range(d))
    }

    def renamed(name: str) -> str:
        name = re.sub(r"^layers\.\d+\.", lambda match: blocks.get(match[0], match[0]), name)
        return name.replace("skip_conv", "downsample.0").replace("skip_bn", "downsample.1")

    return "resnet34" if deep else "resnet18", {renamed(name): tensor for name, tensor in tensors.items()}
