"""The inpainter together with the discriminators (critics) that train it."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.tasks.view_synthesis.warpback.inpainter import ConvWeights, Inpainter


class PatchDiscriminator(nn.Module):
    """A patch discriminator. Its last layer gives logits."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        widths = [inputs, width, 2 * width, 4 * width, 8 * width, 1]
        self.kernels = nn.ModuleList(
            ConvWeights(*pair, 4, spectral=True, bias=False) for pair in itertools.pairwise(widths)
        )

    def forward(self, real: Tensor, fake: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each layer's output, twice: for real and fake joined, with gradients that reach only the critic, and for
        fake, with gradients that reach only its maker. So one backward pass serves both sides of the game.
        """
        weights = [kernel() for kernel in self.kernels]
        both = self._layers(torch.cat([real, fake.detach()]), weights)
        return both, self._layers(fake, [weight.detach() for weight in weights])

    @staticmethod
    def _layers(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        outputs = [x.contiguous(memory_format=torch.channels_last)]
        for weight, stride in zip(weights[:-1], (2, 2, 2, 1), strict=True):
            outputs.append(F.leaky_relu(F.conv2d(outputs[-1], weight, None, stride, 1), 0.2))
        return [*outputs[1:], F.conv2d(outputs[-1], weights[-1], None, 1, 1)]


class InpaintingGAN(nn.Module):
    """An inpainter with a critic for each of its generators."""

    def __init__(self, width: int, blocks: int, refine: bool = False) -> None:
        super().__init__()
        self.inpainter = Inpainter(width, blocks, refine)
        inputs = {"edge": 2, "colour": 3, "disparity": 1}
        self.critics = nn.ModuleDict({name: PatchDiscriminator(count, width) for name, count in inputs.items()})
