"""The objective of view synthesis, in float32. Its terms are per image, (N,)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from project.tasks.view_synthesis.metrics import masked_mean, ssim_map, without_border
from project.tasks.view_synthesis.network import Prediction
from project.tasks.view_synthesis.rendering.planes import FARTHEST, NEAREST, View, blend, render
from project.tasks.view_synthesis.vgg import VGG

Terms = dict[str, Tensor]


@dataclass(frozen=True)
class LossWeights:
    """Weights of the full-size terms. Each coarser scale adds its own first five terms, unweighted."""

    l1: float = 1.0
    ssim: float = 1.0
    disparity: float = 1.0
    occlusion: float = 5.0
    frequency: float = 10.0
    smoothness: float = 0.01
    perceptual: float = 0.1
    rank: float = 100.0
    assignment: float = 10.0
    imitation: float = 10.0


def focal_frequency(image: Tensor, truth: Tensor) -> Tensor:
    """The error's spectrum, weighted towards its strongest frequencies (Jiang et al., 2021)."""
    # The transform is written as real matrix products, which compile where complex numbers do not.
    error = image - truth
    (cos_y, sin_y), (cos_x, sin_x) = (_fourier(side, error.device) for side in error.shape[2:])
    even, odd = error @ cos_x, error @ sin_x
    power = (cos_y @ even - sin_y @ odd) ** 2 + (sin_y @ even + cos_y @ odd) ** 2
    weights = (power.detach() / power.detach().amax((2, 3), keepdim=True).clamp(min=1e-30)) ** 1.5
    return _mean(weights * power)


def _fourier(side: int, device: torch.device) -> tuple[Tensor, Tensor]:
    steps = torch.arange(side, device=device)
    angles = (steps[:, None] * steps % side) * (2 * math.pi / side)
    return angles.cos() * side**-0.5, angles.sin() * side**-0.5


def smoothness(disparity: Tensor, image: Tensor) -> Tensor:
    """Changes in disparity cost less where the image changes too."""
    relative = disparity / (disparity.mean((2, 3), keepdim=True) + 1e-7)
    down, across = (
        _mean(relative.diff(dim=axis).abs() * (-image.diff(dim=axis).abs().mean(1, keepdim=True)).exp())
        for axis in (2, 3)
    )
    return down + across


def rank(disparities: Tensor) -> Tensor:
    """Keeps the planes' disparities (N, S) in order and in range."""
    return disparities.diff().relu().mean(1) + ((FARTHEST - disparities).relu() + (disparities - NEAREST).relu()).mean(
        1
    )


def assignment(masks: Tensor, disparities: Tensor, disparity: Tensor) -> Tensor:
    """Has each pixel belong to a plane near its own disparity."""
    return _mean(masks * (disparity - disparities[..., None, None]).abs())


def synthesis_loss(
    prediction: Prediction, pair: Mapping[str, Tensor], weights: LossWeights, vgg: VGG | None, crop: bool = False
) -> tuple[Terms, View]:
    """The weighted `loss` with its unweighted terms, and the rendered target. `crop` leaves the border out."""
    cut: Callable[[Tensor], Tensor] = without_border if crop else lambda maps: maps
    with torch.autocast(pair["source"].device.type, enabled=False):
        (terms, view, disparity_map), *coarser = (
            _at_scale(prediction, level, pair, cut) for level in range(len(prediction.scales))
        )
        disparities, source, target = prediction.scales[0].disparity, cut(pair["source"]), cut(pair["target"])
        terms["smoothness"] = smoothness(cut(disparity_map), source) + smoothness(cut(view.disparity), target)
        terms["rank"] = rank(disparities)
        terms["assignment"] = assignment(prediction.masks, disparities, pair["source_disparity"])
        terms["imitation"] = (disparities - pair["imitation"]).abs().mean(1)
    if vgg is not None:
        terms["perceptual"] = vgg.perceptual(cut(view.image), target)
    parts = [getattr(weights, name) * term for name, term in terms.items()]
    parts += [term for others, _, _ in coarser for term in others.values()]
    return {"loss": torch.stack(parts).sum(0)} | terms, view


def _at_scale(
    prediction: Prediction, level: int, pair: Mapping[str, Tensor], cut: Callable[[Tensor], Tensor]
) -> tuple[Terms, View, Tensor]:
    source, *truths = (
        pair[name][..., :: 2**level, :: 2**level] for name in ("source", "target", "target_disparity", "occlusion")
    )
    planes, source_disparity = blend(prediction.scales[level], source)
    view = render(planes, pair["pose"])
    image, disparity, valid, target, target_disparity, occlusion = (cut(maps) for maps in (*view, *truths))
    errors = {
        "l1": valid * (image - target).abs(),
        "ssim": 1 - ssim_map(image, target),
        "disparity": valid * (disparity - target_disparity).abs(),
    }
    terms = {name: _mean(error) for name, error in errors.items()}
    terms["occlusion"] = torch.stack([masked_mean(error, occlusion) for error in errors.values()]).sum(0)
    terms["frequency"] = focal_frequency(image, target)
    return terms, view, source_disparity


def _mean(maps: Tensor) -> Tensor:
    return maps.mean((1, 2, 3))
