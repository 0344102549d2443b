"""Differentiable volume rendering of a multiplane image (MPI). Pixel centres are integers here. All is float32."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from project.tasks.view_synthesis.rendering.camera import FOCAL, invert, rays, rotate

FARTHEST, NEAREST = 0.001, 1.0  # disparities
_LAST_GAP = 1000.0


class Planes(NamedTuple):
    """S planes that face the camera, nearest first."""

    colour: Tensor  # (N, S, 3, H, W) in 0..1
    density: Tensor  # (N, S, H, W)
    disparity: Tensor  # (N, S); rendering clamps it

    @property
    def depth(self) -> Tensor:
        """(N, S, 1, 1)."""
        return 1 / self.disparity.clamp(FARTHEST, NEAREST)[..., None, None]

    def opacity(self) -> Tensor:
        """The share of light (N, S, H, W) that each plane stops, seen from the source camera."""
        x, y = rays(self.density.shape[2], self.density.shape[3], self.density.device)
        return _opacity(self.density, self.depth.diff(dim=1).abs() * (x * x + y * y + 1).sqrt())


class View(NamedTuple):
    image: Tensor  # (N, 3, H, W)
    disparity: Tensor  # (N, 1, H, W)
    valid: Tensor  # (N, 1, H, W): 1 where the ray meets at least two planes inside their borders


def transmittance(opacity: Tensor) -> Tensor:
    """The share of light that reaches each plane."""
    # A sum of logarithms, because the backward pass of a running product reads from the device.
    passed = (1 - opacity[:, :-1] + 1e-6).log().cumsum(1)
    return F.pad(passed, (0, 0, 0, 0, 1, 0)).exp()


def blend(planes: Planes, source: Tensor) -> tuple[Planes, Tensor]:
    """Give the planes the photo's colours where the source camera sees them. Also return that view's disparity."""
    opacity = planes.opacity()
    reaching = transmittance(opacity)
    colour = torch.lerp(planes.colour, source[:, None], reaching[:, :, None])
    return planes._replace(colour=colour), _disparity(reaching * opacity, planes.depth)


def render(planes: Planes, pose: Tensor) -> View:
    """The view from the camera that `pose` maps source coordinates to."""
    count, layers, height, width = planes.density.shape
    depth = planes.depth
    column, row = _crossings(pose, 1 / depth.detach(), height, width)
    inside = (column > -1) & (column < width) & (row > -1) & (row < height)
    column, row = column.clamp(0, width - 1), row.clamp(0, height - 1)

    grid = torch.stack([(2 * column + 1) / width - 1, (2 * row + 1) / height - 1], -1)
    texture = torch.cat([planes.colour, planes.density[:, :, None]], 2)
    sampled = F.grid_sample(texture.flatten(0, 1), grid.flatten(0, 1), padding_mode="border", align_corners=False)
    colour, density = sampled.view(count, layers, 4, height, width).split([3, 1], 2)

    # Distances do not change with the pose, so they are taken between the points in the source's frame.
    x, y = (column / width - 0.5) / FOCAL * depth, (row / height - 0.5) / FOCAL * depth
    gaps = (x.diff(dim=1) ** 2 + y.diff(dim=1) ** 2 + depth.diff(dim=1) ** 2 + 1e-20).sqrt()
    forward = pose[:, 2, :, None, None, None]
    z = forward[:, 0] * x + forward[:, 1] * y + (forward[:, 2] * depth + forward[:, 3])
    opacity = _opacity(density.squeeze(2) * (z >= 0), gaps)
    weights = transmittance(opacity) * opacity
    valid = (inside.sum(1, keepdim=True) >= 2).float()
    return View((weights[:, :, None] * colour).sum(1), _disparity(weights, z), valid)


def _crossings(pose: Tensor, disparity: Tensor, height: int, width: int) -> tuple[Tensor, Tensor]:
    """The source column and row (N, S, H, W) where each target ray crosses each plane: the inverse homography."""
    back = invert(pose)
    x, y, z = rotate(back, *rays(height, width, pose.device), 1.0)
    origin = back[:, :3, 3, None, None, None] * disparity[:, None]
    reach = 1 - origin[:, 2]
    return (
        (x / z) * (reach * FOCAL * width) + (origin[:, 0] * FOCAL + 0.5) * width,
        (y / z) * (reach * FOCAL * height) + (origin[:, 1] * FOCAL + 0.5) * height,
    )


def _opacity(density: Tensor, gaps: Tensor) -> Tensor:
    return 1 - (-density * F.pad(gaps, (0, 0, 0, 0, 0, 1), value=_LAST_GAP)).exp()


def _disparity(weights: Tensor, depth: Tensor) -> Tensor:
    return (weights.sum(1, keepdim=True) + 1e-5) / (weights * depth).sum(1, keepdim=True).clamp(min=1e-12)
