"""The predictor's building blocks. Per-plane networks fold the planes into the batch, image by image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def channel_multiple(device: torch.device) -> int:
    """Tensor cores take channels in eights. cuDNN makes padded copies of other counts; a compiled pad is free."""
    return 8 if device.type == "cuda" else 1


def convolve(x: Tensor, conv: nn.Conv2d) -> Tensor:
    """`conv(x)`, with its channels filled up with zeros to the device's multiple."""
    more_out, more_in = (-count % channel_multiple(x.device) for count in conv.weight.shape[:2])
    if not more_out and not more_in:
        return conv(x)
    assert conv.bias is not None
    weight, bias = F.pad(conv.weight, (0, 0, 0, 0, 0, more_in, 0, more_out)), F.pad(conv.bias, (0, more_out))
    return F.conv2d(F.pad(x, (0, 0, 0, 0, 0, more_in)), weight, bias, conv.stride, conv.padding)[:, : conv.out_channels]


def fold(planes: Tensor) -> Tensor:
    """Turn (N, S, H, W, C) into channels-last (N * S, C, H, W) without a copy."""
    return planes.flatten(0, 1).permute(0, 3, 1, 2)


def per_plane(shared: Tensor) -> Tensor:
    """View (N, C, H, W) as (N, 1, H, W, C)."""
    return shared.permute(0, 2, 3, 1)[:, None]


def doubled(x: Tensor) -> Tensor:
    """Bilinear upsampling by two, with aligned corners."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True).to(x.dtype)
    # As two matrix products, whose backward pass needs none of the atomic additions that make the usual one slow.
    count, channels, height, width = x.shape
    wide = _doubling(width, x) @ x.permute(0, 2, 3, 1).reshape(count * height, width, channels)
    tall = _doubling(height, x) @ wide.reshape(count, height, 2 * width * channels)
    return tall.reshape(count, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def _doubling(side: int, like: Tensor) -> Tensor:
    positions = torch.linspace(0, side - 1, 2 * side, device=like.device)[:, None]
    return (1 - (positions - torch.arange(side, device=like.device)).abs()).clamp(min=0).to(like.dtype)


class Gated(nn.Module):
    """features * sigmoid(gate). One convolution gives both, the features first."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, 2 * outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return F.glu(convolve(F.pad(x, (1, 1, 1, 1), mode="reflect"), self.conv), 1)


class GatedBlock(Gated):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.elu(self.norm(super().forward(x).contiguous(memory_format=torch.channels_last)))


class Plain(nn.Module):
    """Convolution, batch norm, ReLU."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(convolve(x, self.conv)).relu()

    def over_planes(self, shared: Tensor, constants: Tensor) -> Tensor:
        """The result for `shared` (N, C, H, W) with each of `constants` (N, S) as one more, constant, channel."""
        common = F.conv2d(shared, self.conv.weight[:, :-1], self.conv.bias, padding=1)
        unit = F.conv2d(torch.ones_like(shared[:1, :1]), self.conv.weight[:, -1:], padding=1)
        summed = per_plane(common) + per_plane(unit) * constants[:, :, None, None, None]
        return self.norm(fold(summed.to(common.dtype))).relu()


class Shrinking(nn.Module):
    """A residual block that halves the size."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.inner, self.norm = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        self.outer, self.shortcut = nn.Conv2d(outputs, outputs, 3, padding=1), nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = (self.shortcut(x) + self.outer(self.norm(self.inner(x).relu()))).relu()
        return F.avg_pool2d(x, (min(2, x.shape[2]), min(2, x.shape[3])))
