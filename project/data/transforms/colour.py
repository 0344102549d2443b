"""Colour jitter, greyscale and blur on batches (N, 3, H, W) in 0..1, with parameters per image.

There is no branch on the data, so a batch compiles into a few kernels. Results match torchvision's.
"""

import numpy as np
import torch
import torch.nn.functional as F

DRAWS = 12
_BLENDS = 3  # brightness, contrast and saturation, which may each come before or after the hue shift
_HUE, _GREY, _SIGMA = 18, 19, 20
_MAX_TAPS = 17  # for sigma up to 2, the taps beyond hold under 3e-5 of the kernel


def grey(images: torch.Tensor) -> torch.Tensor:
    return 0.2989 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def blend(images: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Mix each image with its grey version and its mean grey level, by `weights` of shape (N, 3)."""
    of_image, of_grey, of_mean = weights[..., None, None, None].unbind(1)
    greys = grey(images)
    return torch.addcmul(of_grey * greys + of_mean * greys.mean((2, 3), keepdim=True), of_image, images).clamp(0, 1)


def shift_hue(images: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
    red, green, blue = images.split(1, dim=1)
    high = red.maximum(green).maximum(blue)
    chroma = high - red.minimum(green).minimum(blue)
    hue = torch.where(
        high == red, green - blue, torch.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = hue / chroma.clamp(min=1e-12) + 6 * turns[:, None, None, None]  # in sixths of a turn
    phase = hue - 2 * torch.arange(3, device=images.device)[:, None, None]  # from each channel's own hue
    distance = (phase - 6 * (phase / 6).round()).abs()
    return high - chroma * (distance - 1).clamp(0, 1)


def blur(images: torch.Tensor, sigma: torch.Tensor, taps: int) -> torch.Tensor:
    """A separable Gaussian with reflected borders. A sigma of 0 leaves the image as it is."""
    reach = taps // 2
    offsets = torch.arange(-reach, reach + 1, device=images.device)
    kernel = (-0.5 * (offsets / sigma[:, None].clamp(min=1e-3)) ** 2).softmax(1)
    # Denormal weights would slow a CPU down many times over.
    kernel = (kernel * (kernel > 1e-9))[..., None, None, None]
    height, width = images.shape[2:]
    padded = F.pad(images, (reach,) * 4, mode="reflect")
    for axis, length in ((2, height), (3, width)):
        total = kernel[:, 0] * padded.narrow(axis, 0, length)
        for tap in range(1, taps):
            total = total.addcmul_(kernel[:, tap], padded.narrow(axis, tap, length))
        padded = total
    return padded


def blur_taps(size: int) -> int:
    """The odd kernel size near a tenth of the image."""
    return min(_MAX_TAPS, max(3, size // 10 | 1))


def distortions(factors: np.ndarray, order: np.ndarray, greyed: np.ndarray, sigma: np.ndarray) -> torch.Tensor:
    """Encode what `distort` should do to each image.

    `factors` (N, 4) holds the brightness, contrast and saturation factors and the hue shift in turns, and `order`
    (N, 4) the place of each of those in the sequence.
    """
    count = len(factors)
    blends = np.zeros((count, 2 * _BLENDS, 3))
    blends[..., 0] = 1
    for operation, other in enumerate((None, 2, 1)):  # what the image is mixed with: black, its mean, its grey
        slot = order[:, operation] + (_BLENDS - 1) * (order[:, operation] > order[:, 3])
        blends[np.arange(count), slot, 0] = factors[:, operation]
        if other is not None:
            blends[np.arange(count), slot, other] = 1 - factors[:, operation]
    return torch.from_numpy(np.column_stack([blends.reshape(count, -1), factors[:, 3], greyed, sigma])).float()


def random_distortions(
    draws: np.ndarray, strength: float, jitter_chance: float, grey_chance: float, blur_chance: float
) -> torch.Tensor:
    """SimCLR's distortions, from `DRAWS` uniform draws per image."""
    low, high = max(0.0, 1 - 0.8 * strength), 1 + 0.8 * strength
    factors = np.column_stack([low + (high - low) * draws[:, :3], min(0.5, 0.2 * strength) * (2 * draws[:, 3] - 1)])
    factors[draws[:, 8] >= jitter_chance] = 1, 1, 1, 0
    sigma = (0.1 + 1.9 * draws[:, 11]) * (draws[:, 10] < blur_chance)
    return distortions(factors, draws[:, 4:8].argsort(1), draws[:, 9] < grey_chance, sigma)


def distort(images: torch.Tensor, parameters: torch.Tensor, taps: int) -> torch.Tensor:
    """Apply `distortions` to uint8 images, giving floats in 0..1. With no `taps`, nothing is blurred."""
    images = images / 255
    for slot in range(2 * _BLENDS):
        if slot == _BLENDS:
            images = shift_hue(images, parameters[:, _HUE])
        images = blend(images, parameters[:, 3 * slot : 3 * slot + 3])
    images = torch.lerp(images, grey(images), parameters[:, _GREY, None, None, None])
    return blur(images, parameters[:, _SIGMA], taps) if taps else images
