"""Cutting a batch of windows out of images of different sizes in one kernel. `windows.cut` is the plain version.

The images lie in one flat uint8 buffer. A layout is four integers per window: where its image starts, and the
strides of a row, a column and a channel. Interleaved and planar images can therefore share a buffer.
"""

import numpy as np
import torch

from project.data.windows import BOX_SIZE, BOX_START, CORNER, FLIP, RESIZED


def tap_counts(shrinkage: np.ndarray) -> np.ndarray:
    """Filter taps per axis that antialias this much shrinking; even, so that few kernels are compiled."""
    return 2 * np.ceil(shrinkage).clip(min=1).astype(np.int64)


def crop(buffer: torch.Tensor, table: torch.Tensor, pixels: torch.Tensor, taps: int) -> torch.Tensor:
    """The uint8 views (N, size, size, 3) for a `table` whose rows are a window followed by its layout.

    `pixels` is `arange(size)`. As a tensor's length, the size can vary without compiling again.
    """
    return _resample(buffer, *_filters(table[:, :-4], table[:, -4:], pixels, taps))


def _filters(windows: torch.Tensor, layouts: torch.Tensor, pixels: torch.Tensor, taps: int) -> list[torch.Tensor]:
    """Buffer offsets and weights of the triangle filter, each (N, 2 axes, size, taps), and channel offsets (N, 3)."""
    start, length, resized, corner = (windows[:, part, None, None] for part in (BOX_START, BOX_SIZE, RESIZED, CORNER))
    size = pixels.shape[0]
    steps = pixels.expand(windows.shape[0], size)
    mirrored = torch.where(windows[:, FLIP, None] > 0, size - 1 - steps, steps)
    scale = length / resized
    radius = scale.clamp(min=1)
    centre = (corner + torch.stack([steps, mirrored], 1)[..., None] + 0.5) * scale
    pixel = (centre - radius + 0.5).floor().clamp(min=0).long() + torch.arange(taps, device=windows.device)
    weights = (1 - (pixel + 0.5 - centre).abs() / radius).clamp(min=0) * (pixel < length)
    offsets = (start + pixel.minimum(length - 1)) * layouts[:, 1:3, None, None]
    channels = layouts[:, :1] + torch.arange(3, device=windows.device) * layouts[:, 3:]
    return [offsets, weights / weights.sum(-1, keepdim=True), channels]


def _resample(
    buffer: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor, channels: torch.Tensor
) -> torch.Tensor:
    """Apply `_filters` to the buffer, giving uint8 views (N, size, size, 3)."""
    taps = range(offsets.shape[-1])
    views = torch.full((), 0.5, device=buffer.device)  # so that the cast below rounds
    for i in taps:
        line = offsets[:, 0, :, i, None, None] + channels[:, None, None]  # (N, size, 1, 3)
        row = sum(buffer[line + offsets[:, 1, None, :, j, None]] * weights[:, 1, None, :, j, None] for j in taps)
        views = views + row * weights[:, 0, :, i, None, None]
    return views.to(torch.uint8)
