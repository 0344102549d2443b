"""Warp-back: making two views, or realistic holes, out of one photo and its disparity."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from project.tasks.view_synthesis.disparity.clusters import imitation_target
from project.tasks.view_synthesis.rendering.camera import invert
from project.tasks.view_synthesis.rendering.mesh import Warp, visibility, warp
from project.tasks.view_synthesis.slicing.photos import untrained_views
from project.tasks.view_synthesis.warpback.fill import fill_from_background, merge
from project.tasks.view_synthesis.warpback.inpainter import Inpainter, canny, grey


def background_filled(view: Warp) -> tuple[Tensor, Tensor]:
    """A warp's image and disparity, with its tears filled from the background."""
    return fill_from_background(view.image, view.disparity.clamp(max=1), view.intact)


def inpainted(view: Warp, inpainter: Inpainter, poisson: bool = True, threads: int = 1) -> tuple[Tensor, Tensor]:
    """A warp's image and disparity, with its holes filled by `inpainter`."""
    known = view.known
    image, disparity, hole = view.image * known, view.disparity.clamp(max=1) * known, (~known).float()
    given = fill_from_background(image, disparity, known) if inpainter.refine else (image, disparity)
    with _fast_precision(image.device):
        output = inpainter(*given, canny(grey(image), known, threads), hole)
    image = merge(image, output.image, hole).clamp(0, 1) if poisson else torch.where(known, image, output.image)
    return image, torch.where(known, disparity, output.disparity)


def _fast_precision(device: torch.device) -> AbstractContextManager[Any]:
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16)
    return torch.autocast("cpu", enabled=False)


def make_holes(image: Tensor, disparity: Tensor, pose: Tensor, threads: int = 1) -> dict[str, Tensor]:
    """Stage 1. What is lost on the way to `pose` and back is a hole whose true content the photo has.

    The inputs' holes hold the fill from the background.
    """
    there = warp(image, disparity, pose)
    known = warp(there.image, there.disparity, invert(pose), visibility(there.disparity) * there.known).known
    shade = grey(image)
    # The input's edges are traced without the holes, so that they give nothing away.
    edges = canny(torch.cat([shade * known, shade]), torch.cat([known, torch.ones_like(known)]), threads)
    given, true = edges.chunk(2)
    filled, filled_disparity = fill_from_background(image, disparity, known)
    inputs = {"image": filled, "disparity": filled_disparity, "edges": given, "hole": (~known).float()}
    return _one_layout(inputs | {"true_image": image, "true_disparity": disparity, "true_edges": true})


@dataclass
class PairMaker:
    """Stage 2. The photo is the target, so that the network learns from real pixels, and the source is made up."""

    inpainter: Inpainter | None = None
    poisson: bool = True
    planes: int = 32
    refine: bool = False

    def __call__(self, image: Tensor, disparity: Tensor, pose: Tensor, threads: int = 1) -> dict[str, Tensor]:
        """`pose` leads from the photo to the source. The one in the result leads back."""
        there, back = warp(image, disparity, pose), invert(pose)
        if self.inpainter is None:
            source, source_disparity = background_filled(there)
        else:
            source, source_disparity = inpainted(there, self.inpainter.to(image.device), self.poisson, threads)
        pair = {"source": source, "source_disparity": source_disparity, "target": image, "target_disparity": disparity}
        return complete_pair(pair | {"pose": back}, self.planes, self.refine, threads)


def complete_pair(pair: dict[str, Tensor], planes: int, refine: bool = False, threads: int = 1) -> dict[str, Tensor]:
    """Add what the loss needs.

    To `refine`, that is the view without training. For AdaMPI, it is where the source hides the target, and the
    disparities that planes are drawn to.
    """
    if refine:
        return _one_layout(pair | untrained_views(pair, planes, threads))
    source, disparity = pair["source"], pair["source_disparity"]
    imitation = np.stack([imitation_target(one, planes) for one in disparity.cpu().numpy()])
    occlusion = (~warp(source, disparity, pair["pose"]).known).float()
    return _one_layout(pair | {"occlusion": occlusion, "imitation": torch.from_numpy(imitation).to(source.device)})


def _one_layout(batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """A compiled step would be compiled again for other strides."""
    return {name: part.clone(memory_format=torch.contiguous_format) for name, part in batch.items()}
