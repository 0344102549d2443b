"""LBYL-Net. Levels are listed coarse first, and the image's side is a multiple of 32."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from project.engine.backbones import Normalise, UserBackbone, create_backbone, freeze_unused
from project.errors import UserError
from project.tasks.grounding.network.anchors import PER_LEVEL, STRIDES, Anchors
from project.tasks.grounding.network.context import ContextName, create_context
from project.tasks.grounding.network.darknet import YOLOv3
from project.tasks.grounding.network.text import TextEncoder

Levels = list[torch.Tensor]

_COORDINATES = 8


def coordinates(maps: torch.Tensor) -> torch.Tensor:
    """For square `maps`, (1, 8, G, G): each cell's near corner, far corner and centre in -1..1, and 1 / G twice."""
    side = maps.shape[2]
    steps = torch.arange(side, device=maps.device, dtype=torch.promote_types(maps.dtype, torch.float32))
    corner = torch.stack(torch.meshgrid(steps, steps, indexing="ij")) * (2 / side) - 1
    return torch.cat([corner, corner + 2 / side, corner + 1 / side, torch.full_like(corner, 1 / side)])[None]


def instance_norm(maps: torch.Tensor) -> torch.Tensor:
    """In float32 at least. Unlike PyTorch's own, this keeps the channels last."""
    maps = maps.to(torch.promote_types(maps.dtype, torch.float32))
    centred = maps - maps.mean((2, 3), keepdim=True)
    return centred * (centred.square().mean((2, 3), keepdim=True) + 1e-5).rsqrt()


def _joined(*maps: torch.Tensor) -> torch.Tensor:
    """Concatenate channels, spreading the later maps over the first one's batch and cells."""
    count, _, height, width = maps[0].shape
    return torch.cat([part.expand(count, -1, height, width).movedim(1, 3) for part in maps], 3).movedim(3, 1)


def _projection(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, width, 1), nn.BatchNorm2d(width), nn.ReLU())


class FiLM(nn.Module):
    """The phrase scales and shifts each level. The levels then meet at stride 16, where they gain context."""

    def __init__(self, channels: list[int], width: int, context: ContextName) -> None:
        super().__init__()
        self.projections = nn.ModuleList(_projection(inputs, width) for inputs in channels)
        self.scales = nn.ModuleList(nn.Linear(width, width + _COORDINATES) for _ in channels)
        self.shifts = nn.ModuleList(nn.Linear(width, width + _COORDINATES) for _ in channels)
        self.joins = nn.ModuleList(_projection(width + _COORDINATES, width) for _ in channels)
        self.refine = _projection(width, width)
        self.context = create_context(context, width, width // 2)

    def project(self, levels: Levels) -> Levels:
        return [
            _joined(instance_norm(project(maps)), instance_norm(coordinates(maps)))
            for project, maps in zip(self.projections, levels, strict=True)
        ]

    def forward(self, levels: Levels, phrases: torch.Tensor) -> Levels:
        coarse, middle, fine = (
            join((scale(phrases).tanh()[..., None, None] * maps + shift(phrases).tanh()[..., None, None]).relu())
            for maps, scale, shift, join in zip(levels, self.scales, self.shifts, self.joins, strict=True)
        )
        merged = (F.interpolate(coarse, scale_factor=2.0) + middle + F.max_pool2d(fine, 2)) / 3
        context = self.context(self.refine(merged))
        return [coarse + F.max_pool2d(context, 2), middle + context, fine + F.interpolate(context, scale_factor=2.0)]


class Concatenation(nn.Module):
    """The paper's baseline: each cell sees the phrase and its own coordinates, and no other cell."""

    def __init__(self, channels: list[int], width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(_projection(inputs, width) for inputs in channels)
        self.joins = nn.ModuleList(_projection(2 * width + _COORDINATES, width) for _ in channels)

    def project(self, levels: Levels) -> Levels:
        return [project(instance_norm(maps)) for project, maps in zip(self.projections, levels, strict=True)]

    def forward(self, levels: Levels, phrases: torch.Tensor) -> Levels:
        tile = F.normalize(phrases)[..., None, None]
        return [join(_joined(maps, tile, coordinates(maps))) for join, maps in zip(self.joins, levels, strict=True)]


class LBYLNet(nn.Module):
    """`encode_image` takes only the image and `text` only the phrase, so each runs once however they are paired.

    `backbone` is `YOLOv3`, `UserFeatures` or a timm model made with `features_only`. Without a `context`, this is the
    baseline.
    """

    candidates_per_box = 50  # neighbouring candidates mark the same object

    def __init__(
        self,
        normalise: Normalise,
        backbone: Any,
        text: TextEncoder,
        anchors: Anchors,
        width: int,
        context: ContextName | None,
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.normalise, self.backbone, self.text, self.anchors, self.bgr = normalise, backbone, text, anchors, bgr
        self.taps, channels = taps_of(backbone)
        self.mapping = nn.Sequential(
            *(nn.Linear(text.width, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.1)),
            *(nn.Linear(width, width), nn.BatchNorm1d(width), nn.ReLU()),
        )
        self.fusion = FiLM(channels, width, context) if context else Concatenation(channels, width)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 5 * PER_LEVEL, 1))
            for _ in STRIDES
        )

    def encode_image(self, images: torch.Tensor) -> Levels:
        """Take letterboxed RGB images (N, 3, S, S), uint8 or in 0..1."""
        images = self.normalise(images)
        found, levels = feature_levels(self.backbone, images.flip(1) if self.bgr else images, self.taps), []
        for maps, stride in zip(found, STRIDES, strict=True):
            side = images.shape[2] // stride
            # A plain ViT has one stride only, and unpadded convolutions lose a cell or two.
            levels.append(maps if maps.shape[2] == side else F.interpolate(maps, (side, side), mode="bilinear"))
        return self.fusion.project(levels)

    def score_candidates(self, levels: Levels, sentences: torch.Tensor) -> torch.Tensor:
        """The outputs (N, K, 5) for N pairs of an encoded image and an encoded phrase."""
        fused = self.fusion(levels, self.mapping(sentences))
        maps = [head(level).unflatten(1, (PER_LEVEL, 5)) for head, level in zip(self.heads, fused, strict=True)]
        return torch.cat([level.movedim(2, 4).flatten(1, 3) for level in maps], 1)

    def find(self, levels: Levels, sentences: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
        """For N pairs, the likeliest boxes (N, count, 4) in input pixels, and their probabilities."""
        return self.anchors.decode(self.score_candidates(levels, sentences), count)

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each pair's likeliest box (N, 4), as xyxy in input pixels, and its probability (N,)."""
        boxes, scores = self.find(self.encode_image(images), self.text(tokens), 1)
        return boxes[:, 0], scores[:, 0]


class UserFeatures(UserBackbone):
    """The user's module as a source of feature maps (N, C, H, W): one, or a list or dict of them, finest first."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__(model)
        maps = self._as_list(self.example_output(size))
        self.strides, self.channels = [size / level.shape[2] for level in maps], [level.shape[1] for level in maps]

    def forward(self, images: torch.Tensor) -> Levels:
        return self._as_list(super().forward(images))

    def _as_list(self, output: Any) -> Levels:
        output = list(output.values()) if isinstance(output, Mapping) else output
        maps = list(output) if isinstance(output, list | tuple) else [output]
        if not maps or not all(isinstance(level, torch.Tensor) and level.ndim == 4 for level in maps):
            raise UserError("The backbone must return feature maps (N, C, H, W): one, or a list or dict of them.")
        return [level.movedim(3, 1) for level in maps] if getattr(self.model, "output_fmt", "") == "NHWC" else maps


def create_feature_backbone(name: str | nn.Module, pretrained: bool, size: int, arguments: dict[str, Any]) -> Any:
    if isinstance(name, nn.Module):
        return UserFeatures(name, size)
    if name == "yolov3" and pretrained:
        raise UserError(
            "model.backbone=yolov3 needs its weights as a file. Download yolov3.weights from Darknet's site, and add "
            "model.weights=yolov3.weights."
        )
    try:
        if name == "yolov3":
            return YOLOv3(**arguments)
        trunk = create_backbone(name, pretrained, size, features_only=True, **arguments)

        def tapped_maps() -> Levels:
            maps = trunk(torch.zeros(1, 3, size, size))
            return [maps[tap] for tap in taps_of(trunk)[0]]

        # HRNet has layers that only feed maps which are not tapped, and PiT keeps a final norm that it never runs.
        freeze_unused(trunk, tapped_maps)
        return trunk
    except (TypeError, RuntimeError) as error:
        raise UserError(f"model.backbone={name} gives no feature maps with these settings: {error}") from error


def feature_levels(backbone: Any, images: torch.Tensor, taps: list[int]) -> Levels:
    """The backbone's chosen maps, as (N, C, H, W)."""
    found = backbone(images)
    return [found[tap].movedim(3, 1) if getattr(backbone, "output_fmt", "") == "NHWC" else found[tap] for tap in taps]


def taps_of(backbone: Any) -> tuple[list[int], list[int]]:
    """Which of the backbone's maps serve as the levels, and their widths: the last, then the nearest in stride."""
    if isinstance(backbone, YOLOv3):
        return [2, 1, 0], backbone.channels[::-1]
    if isinstance(backbone, UserFeatures):
        strides, channels = backbone.strides, backbone.channels
    else:
        strides, channels = backbone.feature_info.reduction(), backbone.feature_info.channels()
    deepest_first = range(len(strides) - 1, -1, -1)
    taps = [min(deepest_first, key=lambda tap: abs(math.log(strides[tap] / stride))) for stride in STRIDES]
    taps[0] = deepest_first[0]
    return taps, [channels[tap] for tap in taps]
