"""A classifier around any backbone, with an optional running average of its weights."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch
from timm.utils import ModelEmaV3
from torch import nn

from project.data.windows import Size
from project.engine.backbones import BackboneSpec, Normalise, PooledBackbone, create_backbone, published_settings
from project.engine.checkpoint.migrations import ENTRY
from project.engine.optim.layers import FineTuning
from project.errors import UserError
from project.tasks.imagenet.classic_networks import CLASSIC
from project.tasks.imagenet.wordnet import imagenet_ids, published_ids


class Classifier(nn.Module):
    """Maps images (N, 3, H, W), uint8 or in 0..1, to logits (N, classes). In evaluation the average answers."""

    class_weights: torch.Tensor | None

    def __init__(
        self, normalise: Normalise, backbone: Any, tuning: FineTuning, frozen: bool, averaged: bool, mirrored: bool
    ) -> None:
        super().__init__()
        self.tuning = tuning
        self.register_buffer("class_weights", None, persistent=False)
        tuning.freeze(backbone, head_layers(backbone).values())
        self.normalise, self.backbone, self.frozen, self.mirrored = normalise, backbone, frozen, mirrored
        if frozen:
            backbone.requires_grad_(False)
            for layer in head_layers(backbone).values():
                layer.requires_grad_(True)
        # In a list, so that the average's tensors are named `average.*` alone.
        self._ema = [ModelEmaV3(backbone)] if averaged else []
        self.average = self._ema[0].module.requires_grad_(False) if averaged else None
        self.register_load_state_dict_pre_hook(_fit_average)

    @property
    def final(self) -> Any:
        return self.backbone if self.average is None else self.average

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        self.tuning.set_norm_modes(self.backbone)
        return self

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = self.normalise(images)
        if self.training:
            return self.backbone(images).float()
        logits = self.final(images).float()
        return (logits + self.final(images.flip(-1)).float()) / 2 if self.mirrored else logits

    def head_inputs(self, backbone: Any, images: torch.Tensor) -> list[torch.Tensor]:
        """The features (N, D) that each of `backbone`'s last layers takes."""
        inputs: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for layer in head_layers(backbone).values():
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0])))
            backbone(self.normalise(images))
        return [features.mean((2, 3)) if features.ndim == 4 else features for features in inputs]

    def update_average(self, decay: float) -> None:
        self._ema[0].decay = decay
        self._ema[0].update(self.backbone)


def _fit_average(net: Classifier, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    """Let weights load into a model with another `ema` setting, and give the same answers."""
    average, backbone = f"{prefix}average.", f"{prefix}backbone."
    stored = [name for name in state if name.startswith(average)]
    if net.average is None:
        state.update({backbone + name.removeprefix(average): state.pop(name) for name in stored})
    elif not stored:
        state.update(
            {average + name.removeprefix(backbone): state[name] for name in state if name.startswith(backbone)}
        )


class UserClassifier(PooledBackbone):
    """The user's module, followed by a new layer unless it has one output for each class."""

    def __init__(self, model: nn.Module, size: Size, classes: int) -> None:
        super().__init__(model, size)
        self.head = nn.Identity() if self.num_features == classes else nn.Linear(self.num_features, classes)

    def get_classifier(self) -> nn.Module:
        return [layer for layer in self.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(super().forward(images))


def create_classifier(spec: BackboneSpec, classes: list[str], size: Size, resizes: bool, pretrained: bool) -> nn.Module:
    """A backbone with an output for each of `classes`. If it `resizes`, it is also run at other sizes than `size`."""
    name, arguments = spec.backbone, dict(spec.backbone_args or {})
    if not isinstance(name, str) or name in CLASSIC:
        if pretrained or arguments or spec.small_stem:
            shown = name if isinstance(name, str) else "Your own module"
            raise UserError(f"{shown} has no pretrained weights, model.backbone_args or model.small_stem.")
        return (
            UserClassifier(name, size, len(classes))
            if isinstance(name, nn.Module)
            else CLASSIC[name or ""](len(classes))
        )
    if resizes and published_settings(name).fixed_input_size:
        arguments["dynamic_img_size"] = True
    backbone = create_backbone(name, False, size, bool(spec.small_stem), **arguments, num_classes=len(classes))
    if pretrained:
        tensors = create_backbone(name, True, size, bool(spec.small_stem), **arguments).state_dict()
        backbone.load_state_dict(with_head_for(backbone, classes, tensors, published_ids(name)), strict=False)
    return backbone


def head_layers(backbone: Any) -> dict[str, Any]:
    """The layers with a row per class, by name. A distilled network has two."""
    head = backbone.get_classifier()
    layers = head if isinstance(head, tuple | list) else [head]
    return {name: module for name, module in backbone.named_modules() if any(module is layer for layer in layers)}


def head_classes(source: dict[str, Any]) -> list[str]:
    """The classes of a timm file's head: those that it names, or ImageNet's if it has a thousand."""
    if source[ENTRY]["task"] != "timm":
        return []
    last = [
        tensor for name, tensor in source["state_dict"].items() if re.search(r"(head|fc|classifier)\.weight$", name)
    ]
    return source[ENTRY]["facts"].get("classes") or (imagenet_ids() if last and len(last[-1]) == 1000 else [])


def with_head_for(
    backbone: Any, classes: list[str], tensors: Mapping[str, torch.Tensor], known: list[str]
) -> dict[str, torch.Tensor]:
    """`tensors`, whose head is for the `known` classes, with a head for `classes`: by name, and fresh for new ones."""
    known_rows = {name: row for row, name in enumerate(known)}
    rows = [row for row, name in enumerate(classes) if name in known_rows]
    result, heads = dict(tensors), tuple(f"{name}." for name in head_layers(backbone))
    for key, fresh in backbone.state_dict().items():
        if key.startswith(heads) and fresh.shape[:1] == (len(classes),):
            result[key] = fresh.clone()
            if rows and key in tensors and tensors[key].shape == (len(known), *fresh.shape[1:]):
                result[key][rows] = tensors[key][[known_rows[classes[row]] for row in rows]]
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
