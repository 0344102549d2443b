"""Warping a photo to another view as a triangle mesh, with a z-buffer. It runs on any device, without gradients."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from project.tasks.view_synthesis.rendering.camera import FOCAL, rays, rotate

_CANDIDATES = 2**22  # pixels of bounding boxes that are tested at once, which bounds the memory
_ON_EDGE = -1e-5  # a barycentric weight that still counts as inside
_LOW_BITS = 2**32 - 1
_TORN = 0.02  # the spread of disparities behind a pixel above which it lies in a tear


class Warp(NamedTuple):
    """What a moved camera sees of the mesh, as (N, C, H, W). All is 0 where no triangle covers a pixel."""

    image: Tensor
    disparity: Tensor
    visibility: Tensor  # in 0..1; it falls to 0 within a pixel of a depth edge, on either side
    intact: Tensor  # bool: the pixel shows one surface, and not the skin stretched between two

    @property
    def known(self) -> Tensor:
        return self.visibility >= 0.5


def visibility(disparity: Tensor) -> Tensor:
    """1 for the vertices (N, 1, H, W) that are not at a depth edge, else 0."""
    padded = F.pad(disparity, (1, 1, 1, 1), mode="replicate")
    across, down = padded[..., 2:] - padded[..., :-2], padded[..., 2:, :] - padded[..., :-2, :]
    gx = across[..., :-2, :] + 2 * across[..., 1:-1, :] + across[..., 2:, :]
    gy = down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]
    return ((-10 * gx.hypot(gy)).exp() > 0.3).float()


def triangles(height: int, width: int, device: torch.device) -> Tensor:
    """The row-major vertex numbers (3, T) of each cell's lower triangle, and then of each cell's upper one."""
    corner = torch.arange(height * width, device=device).view(height, width)[:-1, :-1].flatten()
    opposite = corner + width + 1
    return torch.cat([torch.stack([corner, corner + width, opposite]), torch.stack([opposite, corner + 1, corner])], 1)


def project(disparity: Tensor, pose: Tensor) -> Tensor:
    """Each vertex's column, row and z in the other view, (N, 3, H, W). Pixel centres are at whole columns and rows."""
    height, width = disparity.shape[2:]
    x, y = rays(height, width, disparity.device, 0.5)
    inverse_depth = disparity + 1e-4
    moved = [
        part + pose[:, axis, 3, None, None, None] * inverse_depth for axis, part in enumerate(rotate(pose, x, y, 1.0))
    ]
    # As displacements, so that an axis along which nothing moves keeps its exact whole numbers.
    column = torch.arange(width, device=x.device) + (moved[0] / moved[2] - x) * (FOCAL * width)
    row = torch.arange(height, device=x.device)[:, None] + (moved[1] / moved[2] - y) * (FOCAL * height)
    return torch.cat([column, row, moved[2] / inverse_depth], 1)


def warp(image: Tensor, disparity: Tensor, pose: Tensor, visible: Tensor | None = None) -> Warp:
    """Render photos (N, 3, H, W) with their disparities (N, 1, H, W) from `pose`. `visible` replaces `visibility`."""
    vertices = project(disparity, pose)
    visible = visibility(disparity) if visible is None else visible
    values, covered = rasterise(vertices, torch.cat([image, vertices[:, 2:], visible, disparity, disparity**2], 1))
    colour, z, seen, mean, square = values.split([3, 1, 1, 1, 1], 1)
    return Warp(colour, covered / (z + 1e-4), seen.clamp(0, 1), covered & (square - mean**2 < _TORN**2))


def rasterise(vertices: Tensor, attributes: Tensor) -> tuple[Tensor, Tensor]:
    """Interpolate `attributes` (N, C, H, W) over each pixel's nearest triangle. Also return which pixels have one.

    How many pixels the triangles span is read back from the device, so this belongs beside the step, not in it.
    """
    count, _, height, width = vertices.shape
    device, area = vertices.device, height * width
    starts = torch.arange(count, device=device) * area
    faces = (triangles(height, width, device)[:, None] + starts[:, None]).flatten(1)
    if not faces.numel():
        return torch.zeros_like(attributes), torch.zeros_like(vertices[:, :1], dtype=torch.bool)
    x, y, z = (_take(part.flatten(), faces) for part in vertices.unbind(1))  # each (3 corners, triangles)
    inverse_depth = 1 / z

    # A positive float's bits sort as it does, so one integer maximum finds the nearest triangle, and of ties the first.
    buffer = torch.zeros(count * area, dtype=torch.int64, device=device)
    for face, column, row in _boxes(x, y, z.amin(0) > 2e-4, height, width):
        weights = _barycentric(_take(x, face) - column, _take(y, face) - row)
        bits = (weights * _take(inverse_depth, face)).sum(0).view(torch.int32).long()
        keys = torch.where(weights.amin(0) >= _ON_EDGE, bits << 32 | (_LOW_BITS - face), 0)
        buffer.scatter_reduce_(0, face // (faces.shape[1] // count) * area + row * width + column, keys, "amax")

    covered = buffer > 0
    face = torch.where(covered, _LOW_BITS - (buffer & _LOW_BITS), 0)
    pixel = torch.arange(area, device=device).repeat(count)
    weights = _barycentric(_take(x, face) - pixel % width, _take(y, face) - pixel // width).clamp(min=0)
    corners = attributes.movedim(1, -1).flatten(0, 2).index_select(0, _take(faces, face).flatten())
    values = (corners.unflatten(0, (3, -1)) * (weights / weights.sum(0))[..., None]).sum(0)
    values = torch.where(covered[:, None], values, 0).view(count, height, width, -1)
    return values.movedim(-1, 1), covered.view(count, 1, height, width)


def _boxes(x: Tensor, y: Tensor, usable: Tensor, height: int, width: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield (triangle, column, row) for every pixel in the bounding box of every usable triangle."""

    def span(corners: Tensor, side: int) -> tuple[Tensor, Tensor]:
        first = (corners.amin(0) - 1e-3).ceil().clamp(0, side)
        length = ((corners.amax(0) + 1e-3).floor().clamp(max=side - 1) - first + 1).clamp(min=0)
        return first.long(), torch.where(usable, length, 0).long()

    (left, columns), (top, rows) = span(x, width), span(y, height)
    sizes = columns * rows
    ends = sizes.cumsum(0)
    total = int(ends[-1])
    for start in range(0, total, _CANDIDATES):
        stop = min(start + _CANDIDATES, total)
        share = ends.clamp(start, stop) - (ends - sizes).clamp(start, stop)
        face = torch.repeat_interleave(share, output_size=stop - start)
        offset = torch.arange(start, stop, device=x.device) - _take(ends - sizes, face)
        across = _take(columns, face)
        down = offset // across
        yield face, _take(left, face) + offset - down * across, _take(top, face) + down


def _barycentric(x: Tensor, y: Tensor) -> Tensor:
    """The origin's weights (3, M) in triangles with corners (3, M). A triangle without area gives NaN or infinities."""
    areas = torch.stack([x[1] * y[2] - x[2] * y[1], x[2] * y[0] - x[0] * y[2], x[0] * y[1] - x[1] * y[0]])
    return areas / areas.sum(0)


def _take(values: Tensor, indices: Tensor) -> Tensor:
    """`values[..., indices]`, by the faster `gather`."""
    picked = values.gather(-1, indices.flatten().expand(*values.shape[:-1], -1))
    return picked.unflatten(-1, indices.shape)
