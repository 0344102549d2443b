"""Filling holes without learning, and merging a learned fill into its surroundings. Maps are (N, C, H, W)."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SAME_SURFACE = 0.05  # in disparity
KERNEL = ((0.5, 1.0, 0.5), (1.0, 1.0, 1.0), (0.5, 1.0, 0.5))
_NEIGHBOURS = ((0.0, 0.25, 0.0), (0.25, 0.0, 0.25), (0.0, 0.25, 0.0))
_LEVELS = ((3, 4), (2, 4), (1, 8))  # shrinkage and iterations


def fill_from_background(image: Tensor, disparity: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Continue the background into the pixels that are not `known`, since what a moved camera uncovers lies behind.

    A pixel looks along its row or its column, whichever crosses the steeper depth edge, and takes the farther side.
    """
    values = torch.cat([image, disparity], 1) * known
    for _ in range(2):  # the second round is for pixels whose row and column are both all hole
        (down, down_slope), (across, across_slope) = (_along(values, known, axis) for axis in (2, 3))
        values = torch.where(known, values, torch.where(down_slope > across_slope, down, across))
        known = down_slope + across_slope > 0
        if known.all():
            break
    return values[:, :3], values[:, 3:]


def _along(values: Tensor, known: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The fill along `axis`, and the slope of the disparity across the hole, which is 0 only without a known side."""
    sides = [_nearest(values, known, axis, backward) for backward in (False, True)]
    found, distance = (torch.stack(part) for part in zip(*sides, strict=True))
    distance, both = distance.clamp(min=1), distance.isfinite().all(0)
    disparity_map = torch.where(distance.isfinite(), found[:, :, 3:], torch.inf)
    weights = (disparity_map <= disparity_map.amin(0) + _SAME_SURFACE) / distance
    step = torch.where(both, (disparity_map[0] - disparity_map[1]).abs(), 0) + _SAME_SURFACE
    width = torch.where(both, distance.sum(0), 2 * distance.amin(0))
    return (weights * found).sum(0) / weights.sum(0).clamp(min=1e-20), step / width


def _nearest(values: Tensor, known: Tensor, axis: int, backward: bool) -> tuple[Tensor, Tensor]:
    """The values of the closest known pixel on one side along `axis`, and its distance: infinite if there is none."""
    side = known.shape[axis]
    positions = torch.arange(side, device=known.device).view(-1, *[1] * (3 - axis))
    if backward:
        closest = torch.where(known, positions, side).flip(axis).cummin(axis).values.flip(axis)
    else:
        closest = torch.where(known, positions, -1).cummax(axis).values
    inside = closest.clamp(0, side - 1)
    distance = torch.where(closest == inside, (closest - positions).abs().float(), torch.inf)
    return values.gather(axis, inside.expand_as(values)), distance


def merge(warped: Tensor, fill: Tensor, hole: Tensor) -> Tensor:
    """Give the holes (1 in `hole`) the gradients of `fill` and the tone of `warped`, by Poisson iteration."""
    height, width = warped.shape[2:]
    merged = fill
    for shrinkage, iterations in _LEVELS:
        size = (max(1, height // shrinkage), max(1, width // shrinkage))
        around, wanted, gap, merged = (F.interpolate(part, size) for part in (warped, fill, hole, merged))
        rim = _correlate(around * (1 - gap), KERNEL) / (_correlate(1 - gap, KERNEL) + 1e-5)
        inner = _correlate(gap, KERNEL) > sum(map(sum, KERNEL)) - 1e-3
        merged = torch.where(inner, merged, torch.lerp(around, rim, gap))
        detail = wanted - _correlate(wanted, _NEIGHBOURS)
        for _ in range(iterations):
            merged = torch.where(inner, _correlate(merged, _NEIGHBOURS) + detail, merged)
    return merged


def _correlate(maps: Tensor, kernel: tuple[tuple[float, ...], ...]) -> Tensor:
    height, width = maps.shape[2:]
    padded, total = F.pad(maps, (1, 1, 1, 1)), torch.zeros_like(maps)
    for top, line in enumerate(kernel):
        for left, weight in enumerate(line):
            if weight:
                total.add_(padded[..., top : top + height, left : left + width], alpha=weight)
    return total
