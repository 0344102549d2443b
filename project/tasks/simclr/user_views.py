"""Two random views of each image of the user's own batch, made on its device."""

import numpy as np
import torch
from torchvision.ops import roi_align

from project.data import windows
from project.data.transforms import colour
from project.tasks.simclr.samples import GREY_CHANCE, JITTER_CHANCE

DRAWS = windows.RANDOM_DRAWS + colour.DRAWS
_BLUR_CHANCE = 0.5


def random_views(images: torch.Tensor, draws: np.ndarray) -> torch.Tensor:
    """SimCLR's default augmentation of (N, 3, H, W) by `draws` (2N, DRAWS): all first views, then all second ones."""
    images = images if images.is_floating_point() else images / 255
    count, (height, width) = len(draws), images.shape[2:]
    crop_draws, colour_draws = np.split(draws, [windows.RANDOM_DRAWS], axis=1)
    chosen = windows.random_windows(np.full(count, height), np.full(count, width), height, crop_draws)
    start, size = chosen[:, windows.BOX_START], chosen[:, windows.BOX_SIZE]
    boxes = np.column_stack([np.arange(count) % len(images), start[:, ::-1], (start + size)[:, ::-1]])
    with torch.autocast(images.device.type, enabled=False):
        views = roi_align(images, torch.from_numpy(boxes).to(images), (height, width), aligned=True)
        flipped = torch.from_numpy(chosen[:, windows.FLIP] > 0).to(images.device)[:, None, None, None]
        views = (torch.where(flipped, views.flip(3), views) * 255).round().clamp(0, 255).byte()
        distortions = colour.random_distortions(colour_draws, 1.0, JITTER_CHANCE, GREY_CHANCE, _BLUR_CHANCE)
        return colour.distort(views, distortions.to(images.device), colour.blur_taps(min(height, width)))
