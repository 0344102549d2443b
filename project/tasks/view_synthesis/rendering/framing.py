"""Aiming and cropping moved cameras, so that the subject holds still and the photo's border never shows."""

from typing import NamedTuple

import numpy as np
import torch

from project.errors import UserError
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering.camera import FOCAL, Cameras, Motion, make_pose
from project.tasks.view_synthesis.rendering.photo3d import Photo3D

_STRIP = 12  # things within this fraction of a side from the border decide how far the border moves


class Subject(NamedTuple):
    disparity: float
    centre: np.ndarray  # x and y, in sides from the photo's centre


def find_subject(surface: np.ndarray) -> Subject:
    """The subject is near the middle, and stands out from what lies beside it, as the ground does not."""
    every = max(1, max(surface.shape) // 128)
    small = surface[::every, ::every]
    y, x = np.meshgrid(*((np.arange(side) + 0.5) / side - 0.5 for side in small.shape), indexing="ij")
    standing_out = small - np.quantile(small, 0.1, axis=1, keepdims=True)
    weights = np.exp(-(x * x + y * y) / (2 * 0.2**2)) * (standing_out.clip(0) + 0.01)
    disparity = np.quantile(small.ravel(), 0.5, weights=weights.ravel(), method="inverted_cdf")
    return Subject(float(disparity), np.array([np.average(axis, weights=weights) for axis in (x, y)]))


def cropped_size(size: tuple[int, ...], aspect: float | None) -> maps.Size:
    """The largest size within `size` whose width is `aspect` times its height."""
    height, width = size[:2]
    if aspect is None:
        return height, width
    return max(1, min(height, round(width / aspect))), max(1, min(width, round(height * aspect)))


def framed(
    photo: Photo3D,
    translations: torch.Tensor,
    focus: float | None = None,
    aspect: float | None = None,
    motion: Motion = "swing",
) -> Cameras:
    """Cameras for `translations` (N, 3) that keep what lies at the disparity `focus` in place, and share one crop.

    The lens shifts and zooms to do so, which keeps upright lines upright. In an orbit the camera turns instead, and
    in a zoom the subject grows.
    """
    subject = find_subject(photo.surface)
    focus = subject.disparity if focus is None else focus
    rays, origins = (part.double() for part in Cameras.of(translations.cpu()))
    if motion == "orbit":
        turns = torch.stack([-origins[:, 1], origins[:, 0], torch.zeros(len(rays))], 1) * (focus / FOCAL)
        rays = Cameras.of(make_pose(turns.float(), torch.zeros(len(rays), 3))).rays.double()
    elif motion != "zoom":
        rays[:, :2, 2], rays[:, 2, 2] = -focus * origins[:, :2], 1 - focus * origins[:, 2]
    low, high = _safe_area(photo, Cameras(rays, origins))
    wanted = np.divide(cropped_size(photo.size, aspect), photo.size)[::-1]
    extent = wanted * min(1, *((high - low) / wanted))
    if extent[0] <= 0:
        raise UserError("The camera moves so far that no part of the photo stays in view. Lower --strength.")
    centre = np.clip(subject.centre * (wanted < 1), low + extent / 2, high - extent / 2)
    crop = torch.tensor([[extent[0], 0, centre[0]], [0, extent[1], centre[1]], [0, 0, 1]])
    return Cameras((rays @ crop).float(), origins.float())


def _safe_area(photo: Photo3D, cameras: Cameras) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the rectangle that the photo's border enters in no view."""
    to_view, origins, limits = np.linalg.inv(cameras.rays.numpy()), cameras.origins.numpy(), np.zeros((2, 2))
    for axis, surface in enumerate((photo.surface.T, photo.surface)):
        width = len(surface) // _STRIP + 1
        for end, strip in enumerate((surface[:width], surface[-width:])):
            points = np.full((4, 2), end - 0.5)
            points[:, 1 - axis] = -0.5, 0.5, -0.5, 0.5
            disparity = np.repeat([strip.min(), strip.max()], 2)[:, None]
            directions = np.append(points, np.ones((4, 1)), 1) - disparity * origins[:, None]
            seen = directions @ to_view.transpose(0, 2, 1)
            limits[end, axis] = (np.min if end else np.max)(seen[..., axis] / seen[..., 2])
    return limits[0], limits[1]
