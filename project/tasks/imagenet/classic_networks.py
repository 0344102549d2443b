"""The original program's networks that timm lacks, with as much of timm's interface as the task uses."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn


class Classic(nn.Sequential):
    def get_classifier(self) -> nn.Module:
        return self[-1]


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, padding: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


def alexnet(classes: int) -> Classic:
    """For 224 pixels. It is wider than torchvision's, and its first two layers have batch norm."""
    layers = [*_normed(3, 96, 11, 4, 2), nn.MaxPool2d(3, 2), *_normed(96, 256, 5, 1, 2), nn.MaxPool2d(3, 2)]
    for inputs, outputs in ((256, 384), (384, 384), (384, 256)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
    layers += [nn.MaxPool2d(3, 2), nn.AdaptiveAvgPool2d(6), nn.Flatten()]
    for inputs in (9216, 4096):
        layers += [nn.Dropout(), nn.Linear(inputs, 4096), nn.ReLU()]
    return Classic(*layers, nn.Linear(4096, classes))


def vgg16(classes: int, cells: int, hidden: int) -> Classic:
    """With batch norm and without convolution biases. The last map has `cells` x `cells` places."""
    layers: list[nn.Module] = []
    inputs = 3
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(depth):
            layers += _normed(inputs, width, 3)
            inputs = width
        layers.append(nn.MaxPool2d(2))
    layers += [nn.AdaptiveAvgPool2d(cells), nn.Flatten()]
    for inputs in (512 * cells**2, hidden):
        layers += [nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout()]
    return Classic(*layers, nn.Linear(hidden, classes))


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.norm = nn.BatchNorm2d(inputs)
        self.branch = nn.Sequential(
            *_normed(inputs, outputs, 3, stride), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        )
        self.projection = nn.Sequential(*_normed(inputs, outputs, 1, stride, 0)[:2]) if stride > 1 else None

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        activated = F.relu(self.norm(features))
        return self.branch(activated) + (features if self.projection is None else self.projection(activated))


def preact_resnet(classes: int, blocks: int) -> Classic:
    """For 32 pixels: three stages of `blocks` blocks."""
    widths = [width for width in (16, 32, 64) for _ in range(blocks)]
    network = Classic(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        *map(PreActivationBlock, [16, *widths], widths),
        *(nn.BatchNorm2d(64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes)),
    )
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return network


CLASSIC: dict[str, Callable[[int], Classic]] = {
    "alexnet": alexnet,
    "vgg16_original": partial(vgg16, cells=7, hidden=4096),
    "vgg16_cifar": partial(vgg16, cells=1, hidden=512),
    "preact_resnet20": partial(preact_resnet, blocks=3),
    "preact_resnet56": partial(preact_resnet, blocks=9),
}
