"""The camera that all views share, and its poses.

x points right, y down and z forward. The focal length is `FOCAL` times the image's side on each axis, and the
principal point is its centre. A pose (N, 4, 4) maps a point X to RX + t. A disparity is 1 / z.

Products are written out, because a matrix multiplication may run in bfloat16 or TF32, which moves pixels.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

FOCAL = 0.58

Motion = Literal["swing", "circle", "zoom", "vertical", "dolly", "orbit"]
Triple = tuple[float, float, float]


def rays(height: int, width: int, device: torch.device, centre: float = 0.0) -> tuple[Tensor, Tensor]:
    """x (W,) and y (H, 1) of each pixel's ray at z = 1. `centre` is the coordinate of the first pixel's centre."""
    x, y = ((torch.arange(side, device=device) + (centre - side / 2)) / (FOCAL * side) for side in (width, height))
    return x, y[:, None]


def rotate(pose: Tensor, x: Tensor, y: Tensor, z: Tensor | float) -> list[Tensor]:
    """The three coordinates of R (x, y, z), for arguments that broadcast with (N, 1, 1, 1)."""
    entries = pose[..., None, None, None]
    return [entries[:, row, 0] * x + entries[:, row, 1] * y + entries[:, row, 2] * z for row in range(3)]


def make_pose(axis_angle: Tensor, translation: Tensor) -> Tensor:
    """Poses from rotation vectors (N, 3), in radians, and translations (N, 3)."""
    angle = axis_angle.norm(dim=1, keepdim=True)
    axis = axis_angle / (angle + 1e-7)
    identity = torch.eye(3, device=axis.device).expand(len(axis), 3, 3)
    cross = torch.linalg.cross(identity, axis[:, None].expand(-1, 3, 3))
    cos, sin = angle.cos()[..., None], angle.sin()[..., None]
    return _joined(cos * identity + sin * cross + (1 - cos) * axis[:, :, None] * axis[:, None], translation)


def invert(pose: Tensor) -> Tensor:
    rotation = pose[:, :3, :3].mT
    return _joined(rotation, -(rotation * pose[:, None, :3, 3]).sum(2))


def _joined(rotation: Tensor, translation: Tensor) -> Tensor:
    last = torch.eye(4, device=rotation.device)[3:].expand(len(rotation), 1, 4)
    return torch.cat([torch.cat([rotation, translation[..., None]], 2), last], 1)


class Cameras(NamedTuple):
    """N views of a photo. Here x and y are in sides of a picture, from its centre: `FOCAL` times those of space.

    A ray meets the disparity d at the photo's point a + d (origin_xy - a origin_z), where a is its x / z and y / z.
    """

    rays: Tensor  # (N, 3, 3): from a view's (x, y, 1) to the direction of its ray
    origins: Tensor  # (N, 3)

    @classmethod
    def of(cls, poses: Tensor) -> "Cameras":
        """From poses (N, 4, 4), or translations (N, 3)."""
        poses = poses.float()
        back = invert(make_pose(torch.zeros_like(poses), poses) if poses.ndim == 2 else poses)
        units = torch.tensor([FOCAL, FOCAL, 1], device=poses.device)
        return cls(back[:, :3, :3] * (units[:, None] / units), back[:, :3, 3] * units)

    def to(self, device: torch.device) -> "Cameras":
        return Cameras(self.rays.to(device), self.origins.to(device))

    def split(self, count: int) -> list["Cameras"]:
        return list(map(Cameras, self.rays.split(count), self.origins.split(count)))


@dataclass(frozen=True)
class PoseSampler:
    """Random poses. Each component is half to all of its range, with its sign: 1, -1, or 0 for either."""

    ranges: tuple[float, ...]  # the translation's three, then the rotation's
    signs: tuple[int, ...]

    def draw(self, uniform: np.ndarray) -> Tensor:
        """Poses from draws (N, 12) in [0, 1)."""
        signs = np.where(self.signs, self.signs, np.where(uniform[:, 6:] < 0.5, -1, 1))
        components = torch.from_numpy(signs * np.array(self.ranges) * (1 + uniform[:, :6]) / 2).float()
        return make_pose(components[:, 3:], components[:, :3])


def camera_path(motion: Motion, frames: int, strength: float = 1.0, aspect: float = 1.0) -> Tensor:
    """A closed loop of translations (frames, 3). `aspect`, width over height, keeps a circle round on screen."""
    angle = torch.linspace(0, 2 * math.pi, frames)
    sin, cos, zero = angle.sin(), angle.cos(), torch.zeros(frames)
    radius = 0.08 * min(1, 1 / aspect)
    paths = {
        "swing": (0.14 * sin, zero, 0.1 * (cos - 1)),
        "circle": (radius * cos, radius * aspect * sin, zero),
        "zoom": (zero, zero, 0.15 * (cos - 1)),
        "vertical": (zero, radius * aspect * sin, zero),
        "dolly": (zero, zero, 0.12 * (cos - 1)),
        "orbit": (radius * sin, radius * aspect * cos / 2, zero),
    }
    return strength * torch.stack(paths[motion], 1)
