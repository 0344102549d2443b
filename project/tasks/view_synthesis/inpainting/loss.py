"""The objective of the inpainter and of its critics, in float32."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.tasks.view_synthesis.loss import Terms
from project.tasks.view_synthesis.vgg import VGG
from project.tasks.view_synthesis.warpback.inpainter import InpainterOutput, grey


@dataclass(frozen=True)
class InpaintingWeights:
    matching: float = 10.0
    edge_pixel: float = 0.0
    adversarial: float = 0.1
    perceptual: float = 0.1
    style: float = 250.0
    smooth_below: float = 0.0  # colour errors below this are squared, as in the smooth L1 loss


def inpainting_loss(
    output: InpainterOutput,
    batch: Mapping[str, Tensor],
    critics: nn.ModuleDict,
    weights: InpaintingWeights,
    vgg: VGG | None,
) -> Terms:
    """Scalars. `loss` is the generators' and the critics' together: each part's gradient reaches only its own side."""
    image, disparity, edges, hole = (batch[name] for name in ("true_image", "true_disparity", "true_edges", "hole"))
    shade, share = grey(image), hole.mean().clamp(min=0.01)
    real_edges, fake_edges = (torch.cat([shade, lines], 1) for lines in (edges, output.edges))
    edge_critic, edge_generator, matching = _adversarial_losses(critics["edge"], real_edges, fake_edges)
    colour_critic, colour_generator, _ = _adversarial_losses(critics["colour"], image, output.image)
    disparity_critic, disparity_generator, _ = _adversarial_losses(critics["disparity"], disparity, output.disparity)
    entropy = -(torch.lerp(1 - output.edges, output.edges, edges) + 1e-6).log().mean()
    colour_error = F.smooth_l1_loss(output.image, image, beta=weights.smooth_below)
    terms = {
        "edge": edge_generator + weights.matching * matching + weights.edge_pixel * entropy,
        "colour": colour_error / share + weights.adversarial * colour_generator,
        "disparity": F.l1_loss(output.disparity, disparity) / share + weights.adversarial * disparity_generator,
        "critics": edge_critic + colour_critic + disparity_critic,
    }
    if vgg is not None:
        terms["perceptual"] = weights.perceptual * vgg.content(output.image, image).mean()
        terms["style"] = weights.style * vgg.style(output.image * hole, image * hole).mean()
    return {"loss": torch.stack(list(terms.values())).sum()} | terms


def _adversarial_losses(critic: nn.Module, real: Tensor, fake: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The critic's loss, the generator's, and the distance between the critic's features of real and fake."""
    both, fake_features = critic(real, fake)
    on_real, on_fake = both[-1].float().chunk(2)
    distances = [
        F.l1_loss(features.float(), layer[: len(real)].detach().float())
        for features, layer in zip(fake_features, both, strict=True)
    ]
    critic_loss = (F.softplus(-on_real).mean() + F.softplus(on_fake).mean()) / 2
    return critic_loss, F.softplus(-fake_features[-1].float()).mean(), torch.stack(distances).sum()
