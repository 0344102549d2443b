"""The context modules, which tell each cell of a map (N, C, H, W) what lies around it."""

import functools
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn

ContextName = Literal["p1", "p2", "p2x", "p4", "p4x", "p8", "dilated", "nonlocal"]
Step = tuple[int, int]  # rows, columns

_UP, _DOWN, _LEFT, _RIGHT = (-1, 0), (1, 0), (0, -1), (0, 1)

# A pool takes the maximum over all cells that any numbers of its steps lead to.
POOLS: dict[str, tuple[Step, ...]] = {
    "all": (_UP, _DOWN, _LEFT, _RIGHT),
    "T": (_UP, _LEFT, _RIGHT),
    "B": (_DOWN, _LEFT, _RIGHT),
    "L": (_LEFT, _UP, _DOWN),
    "R": (_RIGHT, _UP, _DOWN),
    "TL": (_LEFT, _UP),
    "TR": (_RIGHT, _UP),
    "BL": (_LEFT, _DOWN),
    "BR": (_RIGHT, _DOWN),
    "O1": (_RIGHT, (-1, 1)),
    "O2": ((-1, 1), _UP),
    "O3": ((-1, -1), _UP),
    "O4": (_LEFT, (-1, -1)),
    "O5": ((1, -1), _DOWN),
    "O6": (_LEFT, (1, -1)),
    "O7": ((1, 1), _DOWN),
    "O8": (_RIGHT, (1, 1)),
}

# The pools of each branch. A branch with two takes the larger.
BRANCHES: dict[str, list[tuple[str, ...]]] = {
    "p1": [("all",)],
    "p2": [("T",), ("B",)],
    "p2x": [("R",), ("L",)],
    "p4": [("TR",), ("TL",), ("BL",), ("BR",)],
    "p4x": [("O1", "O8"), ("O2", "O3"), ("O4", "O5"), ("O6", "O7")],
    "p8": [(f"O{number}",) for number in range(1, 9)],
}


def pool(maps: torch.Tensor, name: str) -> torch.Tensor:
    """Apply one of `POOLS`.

    The reach doubles with each shifted maximum. Unlike `cummax`, these follow diagonals, fuse when compiled, and
    exist in ONNX.
    """
    height, width = maps.shape[2:]
    for down, right in POOLS[name]:
        while abs(down) < height and abs(right) < width:
            ahead = maps[..., max(down, 0) : height + min(down, 0), max(right, 0) : width + min(right, 0)]
            margins = max(-right, 0), max(right, 0), max(-down, 0), max(down, 0)
            maps = torch.maximum(maps, F.pad(ahead, margins, value=-torch.inf))
            down, right = 2 * down, 2 * right
    return maps


def _normed(inputs: int, outputs: int, kernel: int = 3, dilation: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=dilation * (kernel // 2), dilation=dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Landmarks(nn.Module):
    """Branches of `branch_width` channels, each pooled over its own region. One convolution computes them all."""

    def __init__(self, width: int, branch_width: int, pools: Sequence[Sequence[str]], dilation: int = 1) -> None:
        super().__init__()
        self.pools = pools
        self.branches = _normed(width, len(pools) * branch_width)
        self.merge = _normed(len(pools) * branch_width, width, dilation=dilation)
        self.skip = _normed(width, width, kernel=1)
        self.close = _normed(width, width)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        branches = self.branches(maps).relu().chunk(len(self.pools), 1)
        pooled = [
            functools.reduce(torch.maximum, [pool(branch, name) for name in names]) if names else branch
            for branch, names in zip(branches, self.pools, strict=True)
        ]
        return self.close((self.merge(torch.cat(pooled, 1)) + self.skip(maps)).relu()).relu()


class Nonlocal(nn.Module):
    """Unscaled attention over all cells."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.open = _normed(width, width)
        self.branches = nn.Conv2d(width, 3 * width, 3, padding=1)  # query, key and value
        self.merge = nn.Conv2d(width, width, 1)
        self.close = _normed(width, width)
        for parameter in self.merge.parameters():
            nn.init.zeros_(parameter)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        cells = self.branches(self.open(maps).relu()).flatten(2).mT[:, None]  # (N, 1, HW, 3C)
        query, key, value = cells.contiguous().chunk(3, -1)
        attended = F.scaled_dot_product_attention(query, key, value, scale=1.0)
        return self.close(maps + self.merge(attended[:, 0].mT.reshape(maps.shape))).relu()


def create_context(name: ContextName, width: int, branch_width: int) -> nn.Module:
    if name == "nonlocal":
        return Nonlocal(width)
    if name == "dilated":
        return Landmarks(width, width, [()], dilation=3)
    return Landmarks(width, branch_width, BRANCHES[name])
