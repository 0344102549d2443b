"""The objectives of both stages, in float32. View synthesis's terms are per image, (N,)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.tasks.view_synthesis.inpainters import Guess, grey
from project.tasks.view_synthesis.metrics import masked_mean, ssim_map, without_border
from project.tasks.view_synthesis.network import Prediction
from project.tasks.view_synthesis.render import FARTHEST, NEAREST, View, blend, render
from project.tasks.view_synthesis.vgg import VGG

Terms = dict[str, Tensor]


@dataclass(frozen=True)
class Weights:
    """Of the full-size terms. Each coarser scale adds its own first five terms, unweighted."""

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


@dataclass(frozen=True)
class InpaintingWeights:
    matching: float = 10.0
    edge_pixel: float = 0.0
    adversarial: float = 0.1
    perceptual: float = 0.1
    style: float = 250.0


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


def rank(places: Tensor) -> Tensor:
    """Keeps the planes' disparities (N, S) in order and in range."""
    return places.diff().relu().mean(1) + ((FARTHEST - places).relu() + (places - NEAREST).relu()).mean(1)


def assignment(masks: Tensor, places: Tensor, disparity: Tensor) -> Tensor:
    """Has each pixel belong to a plane near its own disparity."""
    return _mean(masks * (disparity - places[..., None, None]).abs())


def synthesis_loss(
    prediction: Prediction, pair: Mapping[str, Tensor], weights: Weights, vgg: VGG | None, crop: bool = False
) -> tuple[Terms, View]:
    """The weighted `loss` with its unweighted terms, and the rendered target. `crop` leaves the border out."""
    cut: Callable[[Tensor], Tensor] = without_border if crop else lambda maps: maps
    with torch.autocast(pair["source"].device.type, enabled=False):
        (terms, view, nearness), *coarser = (
            _at_scale(prediction, level, pair, cut) for level in range(len(prediction.scales))
        )
        places, source, target = prediction.scales[0].disparity, cut(pair["source"]), cut(pair["target"])
        terms["smoothness"] = smoothness(cut(nearness), source) + smoothness(cut(view.disparity), target)
        terms["rank"] = rank(places)
        terms["assignment"] = assignment(prediction.masks, places, pair["source_disparity"])
        terms["imitation"] = (places - pair["imitation"]).abs().mean(1)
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


def inpainting_loss(
    guess: Guess, batch: Mapping[str, Tensor], critics: nn.ModuleDict, weights: InpaintingWeights, vgg: VGG | None
) -> Terms:
    """Scalars. `loss` is the generators' and the critics' together: each part's gradient reaches only its own side."""
    image, disparity, edges, hole = (batch[name] for name in ("true_image", "true_disparity", "true_edges", "hole"))
    shade, share = grey(image), hole.mean().clamp(min=0.01)
    real_edges, fake_edges = (torch.cat([shade, lines], 1) for lines in (edges, guess.edges))
    edge_critic, edge_fooled, matching = _contest(critics["edge"], real_edges, fake_edges)
    colour_critic, colour_fooled, _ = _contest(critics["colour"], image, guess.image)
    disparity_critic, disparity_fooled, _ = _contest(critics["disparity"], disparity, guess.disparity)
    entropy = -(torch.lerp(1 - guess.edges, guess.edges, edges) + 1e-6).log().mean()
    terms = {
        "edge": edge_fooled + weights.matching * matching + weights.edge_pixel * entropy,
        "colour": F.l1_loss(guess.image, image) / share + weights.adversarial * colour_fooled,
        "disparity": F.l1_loss(guess.disparity, disparity) / share + weights.adversarial * disparity_fooled,
        "critics": edge_critic + colour_critic + disparity_critic,
    }
    if vgg is not None:
        terms["perceptual"] = weights.perceptual * vgg.content(guess.image, image).mean()
        terms["style"] = weights.style * vgg.style(guess.image * hole, image * hole).mean()
    return {"loss": torch.stack(list(terms.values())).sum()} | terms


def _contest(critic: nn.Module, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The critic's loss, the generator's, and the distance between the critic's features of real and fake."""
    both, judged = critic(real, fake)
    on_real, on_fake = both[-1].float().chunk(2)
    distances = [
        F.l1_loss(own.float(), layer[: len(real)].detach().float()) for own, layer in zip(judged, both, strict=True)
    ]
    critic_loss = (F.softplus(-on_real).mean() + F.softplus(on_fake).mean()) / 2
    return critic_loss, F.softplus(-judged[-1].float()).mean(), torch.stack(distances).sum()


def _mean(maps: Tensor) -> Tensor:
    return maps.mean((1, 2, 3))
