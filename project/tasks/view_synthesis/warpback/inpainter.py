"""The networks that fill holes, after EdgeConnect (Nazeri et al., 2019)."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.data.threads import start_map


def grey(image: Tensor) -> Tensor:
    return 0.2989 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]


def canny(shade: Tensor, known: Tensor, threads: int = 1) -> Tensor:
    """The edges, as 0 or 1, among the `known` pixels of grey images (N, 1, H, W). They are traced on the host."""
    from skimage import feature

    def trace(pair: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        return feature.canny(pair[0], sigma=2, low_threshold=0.1, high_threshold=0.2, mask=pair[1])

    pairs = list(zip(shade[:, 0].cpu().numpy(), known[:, 0].cpu().numpy(), strict=True))
    return torch.from_numpy(np.stack(start_map(trace, pairs, threads)()))[:, None].to(shade)


class ConvWeights(nn.Module):
    """A convolution's weights, divided by their spectral norm if `spectral`. Transposed ones are (in, out, k, k)."""

    u: Tensor
    v: Tensor

    def __init__(
        self, inputs: int, outputs: int, size: int, spectral: bool, bias: bool = True, transposed: bool = False
    ) -> None:
        super().__init__()
        self.spectral, self.transposed = spectral, transposed
        channels = (inputs, outputs) if transposed else (outputs, inputs)
        self.weight = nn.Parameter(0.02 * torch.randn(*channels, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        if spectral:
            self.register_buffer("u", F.normalize(torch.randn(outputs), dim=0))
            self.register_buffer("v", F.normalize(self.u @ self.matrix().detach(), dim=0))

    def matrix(self) -> Tensor:
        return (self.weight.transpose(0, 1) if self.transposed else self.weight).flatten(1)

    def forward(self) -> Tensor:
        """The weights to use. In training mode each call is one more step of the power iteration."""
        if not self.spectral:
            return self.weight
        matrix, u, v = self.matrix(), self.u, self.v
        if self.training:
            with torch.no_grad():
                v = F.normalize((u[:, None] * matrix).sum(0), dim=0)
                u = F.normalize((matrix * v).sum(1), dim=0)
                self.u.copy_(u)
                self.v.copy_(v)
        return self.weight / (u[:, None] * matrix * v).sum()


class Generator(nn.Module):
    """Maps (N, inputs, H, W), with sides that 4 divides, to logits (N, outputs, H, W)."""

    def __init__(self, inputs: int, outputs: int, width: int, blocks: int, spectral: bool = False) -> None:
        super().__init__()
        steps = [(width, 2 * width), (2 * width, 4 * width)]
        self.first = ConvWeights(inputs, width, 7, spectral)
        self.down = nn.ModuleList(ConvWeights(narrow, wide, 4, spectral) for narrow, wide in steps)
        self.dilated, self.plain = (
            nn.ModuleList(ConvWeights(4 * width, 4 * width, 3, spectral, not spectral) for _ in range(blocks))
            for _ in range(2)
        )
        self.up = nn.ModuleList(
            ConvWeights(wide, narrow, 4, spectral, transposed=True) for narrow, wide in reversed(steps)
        )
        self.last = ConvWeights(width, outputs, 7, spectral=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _normed(_reflected(x.contiguous(memory_format=torch.channels_last), self.first)).relu()
        kernel: Any
        for kernel in self.down:
            x = _normed(F.conv2d(x, kernel(), kernel.bias, 2, 1)).relu()
        for dilated, plain in zip(self.dilated, self.plain, strict=True):
            x = x + _normed(_reflected(_normed(_reflected(x, dilated, 2)).relu(), plain))
        for kernel in self.up:
            x = _normed(F.conv_transpose2d(x, kernel(), kernel.bias, 2, 1)).relu()
        return _reflected(x, self.last).float()


def _reflected(x: Tensor, kernel: Any, dilation: int = 1) -> Tensor:
    weight = kernel()
    margin = dilation * (weight.shape[-1] // 2)
    return F.conv2d(F.pad(x, [margin] * 4, mode="reflect"), weight, kernel.bias, dilation=dilation)


def _normed(x: Tensor) -> Tensor:
    """Instance norm, in the form that keeps a channels-last layout."""
    return F.group_norm(x.float(), x.shape[1]).to(x.dtype)


class InpainterOutput(NamedTuple):
    """The generators' output over the whole image, in 0..1."""

    image: Tensor
    disparity: Tensor
    edges: Tensor


class Inpainter(nn.Module):
    """Continues the edges into the holes, and then colour and disparity along them.

    With `refine`, the generators correct a fill that the holes already have, where otherwise they paint from nothing.
    That learns far sooner, because instance norm hides from them which colour the surroundings have.
    """

    def __init__(self, width: int = 64, blocks: int = 8, refine: bool = False) -> None:
        super().__init__()
        self.refine = refine
        self.edge = Generator(3, 1, width, blocks, spectral=True)
        self.colour, self.disparity = Generator(4, 3, width, blocks), Generator(2, 1, width, blocks)
        for generator in (self.colour, self.disparity) if refine else ():
            nn.init.zeros_(generator.last.weight)

    def forward(self, image: Tensor, disparity: Tensor, edges: Tensor, hole: Tensor) -> InpainterOutput:
        """Takes maps (N, C, H, W) of any size. `hole` is 1 where they are unknown, and `edges` is from `canny`."""
        height, width = image.shape[2:]
        below, right = (max(12 - side, -side % 4) for side in (height, width))
        padded = F.pad(torch.cat([image, disparity, edges, hole], 1), (0, right, 0, below), mode="replicate")
        image, disparity, edges, hole = padded.split([3, 1, 1, 1], 1)
        edges = self.edge(torch.cat([grey(image) * (1 - hole), edges * (1 - hole), hole], 1)).sigmoid()
        image = self._paint(self.colour, image, edges.detach(), hole)
        disparity = self._paint(self.disparity, disparity, edges.detach(), hole)
        return InpainterOutput(*(part[..., :height, :width] for part in (image, disparity, edges)))

    def _paint(self, generator: Generator, given: Tensor, edges: Tensor, hole: Tensor) -> Tensor:
        if self.refine:
            return (given + hole * generator(torch.cat([given + hole, edges], 1)).tanh()).clamp(0, 1)
        return (generator(torch.cat([given * (1 - hole) + hole, edges], 1)).tanh() + 1) / 2
