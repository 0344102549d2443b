"""A video's frames for each photo in `images/`, whose map is in `disparity/`. Rendering has no ONNX form."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.prediction.images import files
from benchmarks.prediction.workload import Method, Workload
from project.tasks.view_synthesis.rendering.camera import Cameras
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.rendering.writers import video_cameras

_FRAMES = 90


def _maps(photos: Sequence[Path]) -> Path:
    return photos[0].parent.with_name("disparity")


def plain_views(photo: Photo3D, cameras: Cameras) -> Iterator[np.ndarray]:
    """The usual renderer of a multiplane image, which warps every plane whole for every view."""
    (height, width), planes = photo.size, photo.planes / 255
    planes[:, :3] *= planes[:, 3:]
    disparities, device = planes.new_tensor(photo.disparities)[:, None, None, None], planes.device
    y, x = torch.meshgrid(*(torch.arange(side, device=device) / side - 0.5 for side in photo.size), indexing="ij")
    pixels, centre = torch.stack([x, y, torch.ones_like(x)], 2), 1 / planes.new_tensor([width, height])

    def sample(values: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(values, 2 * points + centre, padding_mode="border", align_corners=False)

    for matrix, origin in zip(cameras.rays.to(device), cameras.origins.to(device), strict=True):
        rays = pixels @ matrix.T
        start = rays[..., :2] / rays[..., 2:]
        step = origin[:2] - start * origin[2]
        points = start + step * disparities
        if photo.relief is not None:
            points += step * sample(photo.relief[:, None].float(), points).permute(0, 2, 3, 1)
        view = planes.new_zeros(4, height, width)
        for plane in sample(planes, points):
            view.addcmul_(plane, 1 - view[3:])
        yield (255 * view[:3]).round().byte().permute(1, 2, 0).cpu().numpy()


def _method(views: Callable[[Photo3D, Cameras], Iterable[np.ndarray]]) -> Callable[[Any, Path], Method]:
    def frames(photo: Photo3D) -> np.ndarray:
        return np.stack(list(views(photo, video_cameras(photo, "swing", _FRAMES, 1.0, None, None))))[::10].ravel()

    def create(model: Any, scratch: Path) -> Method:
        return lambda photos: np.concatenate(list(map(frames, model.predict(photos, disparity=_maps(photos)))))

    return create


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"mean difference {np.abs(ours.astype(np.int16) - theirs).mean():.2f} grey levels"


WORKLOAD = Workload(
    lambda folder: files(folder / "images"),
    {"Quintet": _method(Photo3D.views), "plain loop": _method(plain_views)},
    agreement,
    lambda photos, scratch: [*photos, "--disparity", _maps(photos), "--format", "mp4", "--output", scratch / "videos"],
)
