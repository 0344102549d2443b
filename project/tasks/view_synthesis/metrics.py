"""How close a rendered view is to the true one. Images are (N, C, H, W) in 0..1, and each score is per image."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from project.tasks.view_synthesis.vgg import VGG

_MAX_PSNR = 100.0  # dB, which equal images score in place of infinity
_SSIM_RADIUS = 5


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
    if mask is None:
        decibels = peak_signal_noise_ratio(image, truth, data_range=1.0, reduction="none", dim=(1, 2, 3))
    else:  # torchmetrics takes no mask
        decibels = -10 * masked_score((image - truth) ** 2, mask).log10()
    return decibels.reshape(len(image)).clamp(max=_MAX_PSNR)


def ssim(image: Tensor, truth: Tensor) -> Tensor:
    """AdaMPI's SSIM pads with zeros where torchmetrics reflects, so the zeros are added first and cut off after."""
    image, truth = (F.pad(part, [_SSIM_RADIUS] * 4) for part in (image, truth))
    _, similarity = structural_similarity_index_measure(image, truth, data_range=1.0, return_full_image=True)
    return similarity[..., _SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS].mean((1, 2, 3))


def ssim_map(image: Tensor, truth: Tensor) -> Tensor:
    """SSIM at each pixel and channel, under an 11 x 11 Gaussian window with zero padding. Separable, for the loss."""
    window = (-((torch.arange(11, device=image.device) - 5) ** 2) / (2 * 1.5**2)).exp()
    moments = torch.cat([image, truth, image * image + truth * truth, image * truth], 1).contiguous()
    groups = moments.shape[1]
    kernel = (window / window.sum()).repeat(groups, 1, 1, 1)
    moments = F.conv2d(moments, kernel, padding=(0, 5), groups=groups)
    first, second, squares, product = F.conv2d(moments, kernel.mT, padding=(5, 0), groups=groups).chunk(4, 1)
    joint, apart = first * second, first * first + second * second
    return (2 * joint + 1e-4) * (2 * (product - joint) + 9e-4) / ((apart + 1e-4) * (squares - apart + 9e-4))


def view_scores(
    image: Tensor,
    *,
    untrained: Tensor,
    plain: Tensor,
    source: Tensor,
    target: Tensor,
    occlusion: Tensor,
    vgg: VGG | None,
) -> dict[str, Tensor]:
    """The scores of a rendered `image`, beside those of the `untrained` planes, a `plain` warp and the `source`."""
    same, views = image is untrained, (image, untrained, plain, source, target, occlusion)
    image, untrained, plain, source, target, occlusion = map(without_border, views)
    measures: dict[str, Callable[[Tensor], Tensor]] = {
        "psnr": lambda view: psnr(view, target),
        "ssim": lambda view: ssim(view, target),
        "occlusion_psnr": lambda view: psnr(view, target, occlusion),
    }
    if vgg is not None:
        measures["lpips"] = lambda view: vgg.lpips(view, target)
    with torch.autocast(image.device.type, enabled=False):
        scores = {"psnr": psnr(image, target), "unmoved_psnr": psnr(source, target)}
        for name, measure in measures.items():
            scores[name] = measure(image)
            scores |= {
                f"untrained_{name}": scores[name] if same else measure(untrained),
                f"warp_{name}": measure(plain),
            }
    return scores


def mean_scores(rows: dict[str, Tensor]) -> dict[str, float]:
    """Each column's mean. Scores in holes and occlusions skip samples that have none, and go if all have none."""
    columns = {name: column.double() for name, column in rows.items() if name != "index"}
    kept = {
        name: column[~column.isnan()] if "hole" in name or "occlusion" in name else column
        for name, column in columns.items()
    }
    return {name: column.mean().item() for name, column in kept.items() if len(column)}
