"""How close a rendered view is to the true one. Images are (N, C, H, W) in 0..1, and each score is per image."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from project.tasks.view_synthesis.vgg import VGG

_BEST = 1e-10  # a squared error, so that equal images score 100 dB and not infinity


def without_border(maps: Tensor) -> Tensor:
    """Drop a twentieth from each side, where a moved camera sees what no source showed."""
    height, width = maps.shape[-2:]
    return maps[..., height // 20 : height - height // 20, width // 20 : width - width // 20]


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean where `mask` (N, 1, H, W) is 1, or 0 if it is nowhere."""
    return (values * mask).sum((2, 3)).mean(1) / (mask.sum((1, 2, 3)) + 1e-5)


def masked_score(errors: Tensor, mask: Tensor) -> Tensor:
    """As `masked_mean`, but NaN for an empty mask, which averages then leave out."""
    return torch.where(mask.sum((1, 2, 3)) > 0, masked_mean(errors, mask), torch.nan)


def psnr(image: Tensor, truth: Tensor, mask: Tensor | None = None) -> Tensor:
    squares = (image - truth) ** 2
    error = squares.mean((1, 2, 3)) if mask is None else masked_score(squares, mask)
    return -10 * error.clamp(min=_BEST).log10()


def ssim_map(image: Tensor, truth: Tensor) -> Tensor:
    """SSIM at each pixel and channel, under an 11 x 11 Gaussian window with zero padding."""
    window = (-((torch.arange(11, device=image.device) - 5) ** 2) / (2 * 1.5**2)).exp()
    moments = torch.cat([image, truth, image * image + truth * truth, image * truth], 1).contiguous()
    groups = moments.shape[1]
    kernel = (window / window.sum()).repeat(groups, 1, 1, 1)
    moments = F.conv2d(moments, kernel, padding=(0, 5), groups=groups)
    first, second, squares, product = F.conv2d(moments, kernel.mT, padding=(5, 0), groups=groups).chunk(4, 1)
    joint, apart = first * second, first * first + second * second
    return (2 * joint + 1e-4) * (2 * (product - joint) + 9e-4) / ((apart + 1e-4) * (squares - apart + 9e-4))


def view_scores(
    image: Tensor, plain: Tensor, source: Tensor, target: Tensor, occlusion: Tensor, vgg: VGG | None
) -> dict[str, Tensor]:
    """The scores of a rendered `image`, beside those of a `plain` warp and of the `source` left unmoved."""
    image, plain, source, target, occlusion = map(without_border, (image, plain, source, target, occlusion))
    measures: dict[str, Callable[[Tensor], Tensor]] = {
        "psnr": lambda view: psnr(view, target),
        "ssim": lambda view: ssim_map(view, target).mean((1, 2, 3)),
        "occlusion_psnr": lambda view: psnr(view, target, occlusion),
    }
    if vgg is not None:
        measures["lpips"] = lambda view: vgg.lpips(view, target)
    with torch.autocast(image.device.type, enabled=False):
        scores = {"psnr": psnr(image, target), "unmoved_psnr": psnr(source, target)}
        for name, measure in measures.items():
            scores |= {name: measure(image), f"warp_{name}": measure(plain)}
    return scores


def mean_scores(rows: dict[str, Tensor]) -> dict[str, float]:
    """Each column's mean. Scores in holes and occlusions skip samples that have none, and go if all have none."""
    columns = {name: column.double() for name, column in rows.items() if name != "index"}
    kept = {
        name: column[~column.isnan()] if "hole" in name or "occlusion" in name else column
        for name, column in columns.items()
    }
    return {name: column.mean().item() for name, column in kept.items() if len(column)}
