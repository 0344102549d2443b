"""Two random views of each image of the user's own batch, made on its device unless the batch has its own."""

import numpy as np
import torch
from torchvision.ops import roi_align

from project.data import windows
from project.data.samples import Batch
from project.data.transforms import colour
from project.engine.user_data import require_parts
from project.tasks.simclr.samples import GREY_CHANCE, JITTER_CHANCE, LOCAL_AREAS, local_size

DRAWS = windows.RANDOM_DRAWS + colour.DRAWS
_BLUR_CHANCE = 0.5


def random_views(images: torch.Tensor, draws: np.ndarray, local: bool = False) -> torch.Tensor:
    """SimCLR's default augmentation of (N, 3, H, W) by `draws` (views x N, DRAWS): all first views, then all second."""
    images = images if images.is_floating_point() else images / 255
    count, (height, width) = len(draws), images.shape[2:]
    crop_draws, colour_draws = np.split(draws, [windows.RANDOM_DRAWS], axis=1)
    areas = {"min_area": LOCAL_AREAS[0], "max_area": LOCAL_AREAS[1]} if local else {}
    chosen = windows.random_windows(np.full(count, height), np.full(count, width), height, crop_draws, **areas)  # type: ignore[arg-type]
    height, width = (local_size(height), local_size(width)) if local else (height, width)
    start, size = chosen[:, windows.BOX_START], chosen[:, windows.BOX_SIZE]
    boxes = np.column_stack([np.arange(count) % len(images), start[:, ::-1], (start + size)[:, ::-1]])
    with torch.autocast(images.device.type, enabled=False):
        views = roi_align(images, torch.from_numpy(boxes).to(images), (height, width), aligned=True)
        flipped = torch.from_numpy(chosen[:, windows.FLIP] > 0).to(images.device)[:, None, None, None]
        views = (torch.where(flipped, views.flip(3), views) * 255).round().clamp(0, 255).byte()
        distortions = colour.random_distortions(colour_draws, 1.0, JITTER_CHANCE, GREY_CHANCE, _BLUR_CHANCE)
        return colour.distort(views, distortions.to(images.device), colour.blur_taps(min(height, width)))


def fresh_views(images: torch.Tensor, count: int, local: bool = False) -> torch.Tensor:
    return random_views(images, torch.rand(count * len(images), DRAWS).double().numpy(), local)


def has_labels(batch: Batch) -> bool:
    return isinstance(batch.get("label"), torch.Tensor) and batch["label"].ndim == 1


def given_views(batch: Batch) -> list[torch.Tensor]:
    """The images of the user's own batch: one tensor, or the two views that its transform made."""
    require_parts(batch, "image")
    images = batch["image"]
    if isinstance(images, torch.Tensor):
        second = batch.get("label")
        return [images, second] if isinstance(second, torch.Tensor) and second.shape == images.shape else [images]
    if len(images) == 2 and isinstance(images[0], torch.Tensor) and images[0].ndim == 4:  # a DataLoader's collation
        return list(images)
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in images):
        return [torch.stack(views) for views in zip(*images, strict=True)]
    return [images]
