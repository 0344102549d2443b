"""Darknet-53 with YOLOv3's neck, and the file of its COCO weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from project.errors import UserError

_HEADER_BYTES = 20
_DETECTIONS = 255  # channels of each YOLO output: 3 anchors of 85


class Unit(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        super().__init__(conv, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1, inplace=True))


class Residual(nn.Sequential):
    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return maps + super().forward(maps)


class YOLOv3(nn.Module):
    """Maps normalised images to three maps of `channels`, at strides 8, 16 and 32. It has no detection layers."""

    pretrained_cfg = {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}  # Darknet trains on RGB in 0..1

    def __init__(self, width: int = 32, blocks: Sequence[int] = (1, 2, 8, 8, 4)) -> None:
        super().__init__()
        self.stem = Unit(3, width, 3)
        self.stages = nn.ModuleList()
        for count in blocks:
            residuals = (Residual(Unit(2 * width, width, 1), Unit(width, 2 * width, 3)) for _ in range(count))
            self.stages.append(nn.Sequential(Unit(width, 2 * width, 3, stride=2), *residuals))
            width *= 2
        halves = (width // 2, width // 4, width // 8)
        self.parts = nn.ModuleList(
            nn.Sequential(Unit(inputs, n, 1), Unit(n, 2 * n, 3), Unit(2 * n, n, 1), Unit(n, 2 * n, 3))
            for n, inputs in zip(halves, (width, 3 * halves[1], 3 * halves[2]), strict=True)
        )
        self.bridges = nn.ModuleList(nn.Sequential(Unit(2 * n, n, 1), Unit(n, n // 2, 1)) for n in halves[:2])
        self.channels = [2 * n for n in reversed(halves)]

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        stages = [self.stem(images)]
        for stage in self.stages:
            stages.append(stage(stages[-1]))
        levels = [self.parts[0](stages[-1])]
        for level, bridge in enumerate(self.bridges, 1):
            raised = F.interpolate(bridge(levels[-1]), scale_factor=2.0)
            levels.append(self.parts[level](torch.cat([raised, stages[-1 - level]], 1)))
        return levels[::-1]

    def layers(self) -> Iterator[Unit | int]:
        """YOLOv3's convolutions in the order of its files. One that is left out is given as its count of floats."""
        yield from (module for module in (self.stem, *self.stages.modules()) if isinstance(module, Unit))
        for level, part in enumerate(self.parts):
            n = self.channels[-1 - level] // 2
            yield from part  # type: ignore[misc]
            yield self.bridges[level][0] if level < 2 else 4 * n + 2 * n * n  # type: ignore[index]
            yield 8 * n + 18 * n * n
            yield _DETECTIONS * (1 + 2 * n)
            if level < 2:
                yield self.bridges[level][1]  # type: ignore[index]


def load_darknet(trunk: YOLOv3, path: Path) -> None:
    """Fill `trunk` from `yolov3.weights`."""
    slots: list[torch.Tensor] = []
    for layer in trunk.layers():
        if isinstance(layer, int):
            slots.append(torch.empty(layer))
        else:
            state = layer.state_dict()
            slots += [state[name] for name in ("1.bias", "1.weight", "1.running_mean", "1.running_var", "0.weight")]
    counts = [slot.numel() for slot in slots]
    if not path.is_file():
        raise UserError(f"model.weights: the file {path} does not exist.")
    if (size := path.stat().st_size) != (expected := _HEADER_BYTES + 4 * sum(counts)):
        raise UserError(
            f"model.weights: {path} has {size:,} bytes, and YOLOv3's weights have {expected:,}. "
            "Download yolov3.weights again; the tiny and SPP versions are other networks."
        )
    values = torch.from_numpy(np.fromfile(path, "<f4", offset=_HEADER_BYTES))
    for slot, part in zip(slots, values.split(counts), strict=True):
        slot.copy_(part.view(slot.shape))
