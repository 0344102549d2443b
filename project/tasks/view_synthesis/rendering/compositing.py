"""Rendering planes with a relief, on any device. A plane is sampled only in the tiles where it shows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import torch
import torch.nn.functional as F
from torch import Tensor

from project.tasks.view_synthesis.disparity.maps import Size
from project.tasks.view_synthesis.rendering.camera import Cameras

_TILE, _CELL = 16, 4  # pixels of a view's tiles, and of the cells in which a plane is known to be empty
_CPU_TILES = 512  # at once, which stay in the processor's cache
_BORDER = 64  # the blur beyond the photo's border is this fraction of the long side wide
_OPAQUE = 1e-5  # the light that may still pass a tile that is finished


class Layer(NamedTuple):
    """The part of a plane that is not empty, with empty cells around it where the photo has room."""

    texture: Tensor  # (C + 1, h, w), multiplied by its last channel, alpha, so that empty pixels do not bleed
    relief: Tensor | None  # (h, w)
    disparity: float
    span: tuple[float, float]  # of the disparity with the relief
    left: int
    top: int
    cells: Tensor  # the summed-area table of the cells that are not empty

    @classmethod
    def of(cls, plane: Tensor, disparity: float, relief: Tensor | None) -> "Layer | None":
        """`plane` is (C + 1, H, W) in 0..255, with straight alpha last. `relief` may be smaller."""
        rows, columns = (plane[-1].amax(axis).nonzero() for axis in (1, 0))
        if not len(rows):
            return None
        top, left = max(0, int(rows[0]) - _CELL), max(0, int(columns[0]) - _CELL)
        box = (slice(top, int(rows[-1]) + 2 * _CELL), slice(left, int(columns[-1]) + 2 * _CELL))
        texture = plane[:, box[0], box[1]].contiguous() / 255
        texture[:-1] *= texture[-1:]
        span = (disparity, disparity)
        if relief is not None:
            if relief.shape != plane.shape[1:]:
                relief = F.interpolate(relief[None, None].float(), plane.shape[1:], mode="bilinear")[0, 0]
            relief = relief[box].float()
            span = (disparity + float(relief.min()), disparity + float(relief.max()))
            texture, relief, left, top = _softened(texture, relief, left, top, plane.shape[1:])
        used = F.avg_pool2d(texture[-1:], _CELL, ceil_mode=True)[0] > 0
        return cls(
            texture.contiguous(), relief, disparity, span, left, top, F.pad(used.cumsum(0).cumsum(1), (1, 0, 1, 0))
        )


def _softened(
    texture: Tensor, relief: Tensor, left: int, top: int, size: Sequence[int]
) -> tuple[Tensor, Tensor, int, int]:
    """Continue a layer past the photo's border into a blur of its last pixels, which would otherwise draw streaks."""
    reach, corner = max(size) // _BORDER + 1, [top, left]
    ramp = torch.arange(1, reach + 1, device=texture.device) / reach
    ends = [
        (start == 0, start + length == side) for start, length, side in zip(corner, relief.shape, size, strict=True)
    ]

    def beyond(line: Tensor) -> Tensor:
        blurred = F.avg_pool1d(line, 2 * reach + 1, 1, reach)
        blurred = blurred / blurred[-1:].clamp(min=1e-9) * line[-1:]
        return line[..., None].lerp(blurred[..., None], ramp)

    for axis, (before, after) in enumerate(ends):
        if before or after:
            wide = texture.movedim(axis + 1, 2)
            parts = [beyond(wide[..., 0]).flip(2)] * before + [wide] + [beyond(wide[..., -1])] * after
            texture = torch.cat([part.movedim(2, axis + 1) for part in parts], axis + 1)
            corner[axis] -= reach * before
    margins = [reach * end for end in (*ends[1], *ends[0])]
    return texture, F.pad(relief[None], margins, "replicate")[0], corner[1], corner[0]


def composite(layers: Iterable[Layer], cameras: Cameras, source: Size, size: Size, channels: int = 3) -> Tensor:
    """Views (N, channels, *size) of `layers`, nearest first, whose photo has the size `source`."""
    count, device, (down, across) = len(cameras.origins), cameras.origins.device, (-(-side // _TILE) for side in size)
    start, step = _rays(cameras, source, size, down, across)
    # A tile's corners bound it, since a homography keeps lines straight.
    bounds = torch.cat([*_ranges(start), *_ranges(step), cameras.origins[:, 2].repeat_interleave(down * across)[None]])
    canvas = torch.zeros(channels + 1, *start.shape[1:], device=device)
    unfinished = torch.ones(start.shape[1], dtype=torch.bool, device=device)
    for layer in layers:
        tiles = (unfinished & _may_see(layer, bounds)).nonzero()[:, 0]
        corner = torch.tensor([layer.left, layer.top], device=device)[:, None, None]
        for part in tiles.split(_CPU_TILES if device.type == "cpu" else len(unfinished)) if len(tiles) else ():
            slope = step.index_select(1, part)
            points = start.index_select(1, part).add_(slope, alpha=layer.disparity).sub_(corner)
            sample = _remap if device.type == "cpu" and layer.relief is not None else _sample
            if layer.relief is not None:
                # One step finds where the ray meets the relief, since that is shallow.
                points.addcmul_(slope, sample(layer.relief[None], points))
            seen = canvas.index_select(1, part)
            seen.addcmul_(sample(layer.texture, points), 1 - seen[-1:])
            canvas.index_copy_(1, part, seen)
            unfinished[part] = seen[-1].amin(1) < 1 - _OPAQUE
    views = canvas[:-1].view(channels, count, down, across, _TILE, _TILE).permute(1, 0, 2, 4, 3, 5)
    return views.reshape(count, channels, down * _TILE, across * _TILE)[..., : size[0], : size[1]]


def _ranges(values: Tensor) -> tuple[Tensor, Tensor]:
    corners = values.unflatten(2, (_TILE, _TILE))[..., :: _TILE - 1, :: _TILE - 1].flatten(2)
    return corners.amin(2), corners.amax(2)


def _may_see(layer: Layer, bounds: Tensor) -> Tensor:
    """For each tile's `bounds` (9, T): its least and largest start and step, by axis, and its camera's z."""
    (far, near), (rows, columns) = layer.span, layer.cells.shape
    cells = []
    for axis, (corner, count) in enumerate(((layer.left, columns), (layer.top, rows))):
        first, last, low, high = bounds[axis:8:2]
        first, last = first + torch.minimum(far * low, near * low), last + torch.maximum(far * high, near * high) + 1
        cells.append([((end - corner) / _CELL).clamp_(0, count - 2).long() for end in (first, last)])
    (left, right), (top, bottom) = cells
    top, bottom, right, table = top * columns, (bottom + 1) * columns, right + 1, layer.cells.take
    used = table(bottom + right) - table(top + right) - table(bottom + left) + table(top + left)
    return (used > 0) & (bounds[8] * layer.disparity < 1)


def _rays(cameras: Cameras, source: Size, size: Size, down: int, across: int) -> tuple[Tensor, Tensor]:
    """The photo's column and row (2, tiles, pixels) that each ray meets at a disparity of 0, and their change to 1."""
    device = cameras.origins.device
    x = (torch.arange(across * _TILE, device=device) / size[1] - 0.5).view(across, _TILE).repeat(1, _TILE)
    y = (torch.arange(down * _TILE, device=device) / size[0] - 0.5).view(down, 1, _TILE).repeat_interleave(_TILE, 2)
    sides = torch.tensor([*source[::-1], 1], device=device)
    entries = (cameras.rays * sides[:, None]).permute(2, 1, 0)[..., None, None, None]
    rays = (entries[0] * x + entries[2]) + entries[1] * y
    start, origins = rays[:2].div_(rays[2]), (cameras.origins * sides).T[..., None, None, None]
    step = (start * -origins[2]).add_(origins[:2])
    return start.flatten(1, 3).add_(sides[:2, None, None] / 2), step.flatten(1, 3)


def _sample(texture: Tensor, points: Tensor) -> Tensor:
    """`texture` (C, h, w) at the columns and rows `points` (2, T, P), as (C, T, P)."""
    grid = (2 * points.permute(1, 2, 0) + 1) / torch.tensor(texture.shape[:0:-1], device=points.device) - 1
    batch = texture.expand(len(grid), -1, -1, -1)
    return F.grid_sample(batch, grid[:, None], "bilinear", "border", align_corners=False)[:, :, 0].transpose(0, 1)


def _remap(texture: Tensor, points: Tensor) -> Tensor:
    """As `_sample`, but faster on a CPU. OpenCV 4 rounds the points to 1/32 of a pixel."""
    (x, y), sampled = points.numpy(), torch.empty(len(texture), *points.shape[1:])
    for channel, result in zip(texture.numpy(), sampled.numpy(), strict=True):
        cv2.remap(channel, x, y, cv2.INTER_LINEAR, result, cv2.BORDER_REPLICATE)
    return sampled
