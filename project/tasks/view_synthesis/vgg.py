"""Distances between images (N, 3, H, W) in 0..1, as a frozen VGG-16 sees them."""

import functools
from collections.abc import Collection
from importlib.resources import as_file, files

import torch
from torch import Tensor, nn

from project.data.formats.pickles import read_tensors
from project.engine.backbones import Normalise, create_backbone

# Indices of ReLUs among the layers.
_PERCEPTUAL = (3, 8, 15, 22)  # 1_2, 2_2, 3_3, 4_3
_LPIPS = (*_PERCEPTUAL, 29)  # and 5_3
_CONTENT = (1, 6, 11, 18, 25)  # 1_1 to 5_1
_STYLE = (8, 15, 22, 27)  # 2_2, 3_3, 4_3, 5_2


class VGG(nn.Module):
    """Each distance is per image, (N,). Gradients reach `image` but not `truth`."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.normalise, self.layers = Normalise(), create_backbone("vgg16.tv_in1k", pretrained).features

    def forward(self, images: Tensor, indices: Collection[int]) -> list[Tensor]:
        x, outputs = self.normalise(images), []
        for index, layer in enumerate(self.layers):
            if index <= max(indices):
                x = layer(x)
            if index in indices:
                outputs.append(x)
        return outputs

    def perceptual(self, image: Tensor, truth: Tensor) -> Tensor:
        return _summed_l1(self(image, _PERCEPTUAL), self(truth, _PERCEPTUAL))

    def content(self, image: Tensor, truth: Tensor) -> Tensor:
        return _summed_l1(self(image, _CONTENT), self(truth, _CONTENT))

    def style(self, image: Tensor, truth: Tensor) -> Tensor:
        return _summed_l1(*([_gram(x) for x in self(side, _STYLE)] for side in (image, truth)))

    def lpips(self, image: Tensor, truth: Tensor) -> Tensor:
        """LPIPS 0.1 (Zhang et al., 2018), whose input scaling is ImageNet's."""
        total = image.new_zeros(len(image))
        with torch.autocast(image.device.type, enabled=False):
            for first, second, weights in zip(self(image, _LPIPS), self(truth, _LPIPS), _lpips_weights(), strict=True):
                first, second = (x / (x.norm(dim=1, keepdim=True) + 1e-10) for x in (first, second))
                total += ((first - second) ** 2 * weights.to(image.device)).sum(1).mean((1, 2))
        return total


@functools.cache
def frozen_vgg(pretrained: bool, device: torch.device) -> VGG:
    """One per process. It is no part of a task's module, so checkpoints and DDP do not carry it."""
    # Validation may ask first, and tensors made in its inference mode could not serve in training.
    with torch.inference_mode(False), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        vgg = VGG(pretrained).requires_grad_(False).eval()
        return vgg.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@functools.cache
def _lpips_weights() -> list[Tensor]:
    """The authors' channel weights, which torchmetrics ships. Its own LPIPS would download a second VGG."""
    with as_file(files("torchmetrics") / "functional/image/lpips_models/vgg.pth") as path:
        state = read_tensors(path)
    return [state[f"lin{number}.model.1.weight"] for number in range(len(_LPIPS))]


def _summed_l1(firsts: list[Tensor], seconds: list[Tensor]) -> Tensor:
    pairs = zip(firsts, seconds, strict=True)
    return torch.stack([(first.float() - second.float()).abs().mean((1, 2, 3)) for first, second in pairs]).sum(0)


def _gram(features: Tensor) -> Tensor:
    # Scaled first, so that the sums fit half precision.
    flat = features.flatten(2) * features[0].numel() ** -0.5
    return (flat @ flat.mT)[:, None]
