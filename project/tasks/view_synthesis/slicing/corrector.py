"""The network that corrects what the sliced planes hide, and its loss. It starts at a correction of 0."""

from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.tasks.view_synthesis.network import scaled

GUESSES = 3
_INPUTS = 13
_RESIDUAL = 0.05  # keeps free colours, which overfit a few photos, from learning faster than the mix of guesses
_USUAL_SHARE = 0.03  # of a view that is hole, which brings the loss near the error in a hole
_SQUARED = 10.0  # the weight of the squared error beside the absolute one


class Corrector(nn.Module):
    """A U-Net. It takes the photo (N, 3, H, W), its disparity (N, 1, H, W) and `Slices.clues` (N, 14, H, W)."""

    def __init__(self, factor: float = 1.0) -> None:
        super().__init__()
        widths = [max(16, width) for width in scaled((16, 32, 48, 64), factor)]
        self.down = nn.ModuleList(_block(*pair, stride=2) for pair in pairwise([_INPUTS, *widths]))
        self.up = nn.ModuleList(_block(wide + narrow, narrow) for wide, narrow in pairwise(reversed(widths)))
        self.head = nn.Conv2d(widths[0], GUESSES + 3, 3, padding=1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, image: Tensor, disparity: Tensor, clues: Tensor) -> Tensor:
        """What to add to the backdrop's colour, (N, 3, H, W)."""
        return self.correction(self.mix(image, disparity, clues), clues)

    def mix(self, image: Tensor, disparity: Tensor, clues: Tensor) -> Tensor:
        """At half the size: how far to move towards each guess, and a colour to add."""
        colour, differences, distance, gap = clues.split([3, 3 * GUESSES, 1, 1], 1)
        doubts = differences.abs().unflatten(1, (GUESSES, 3)).mean(2)
        hidden = (gap > 0).float()
        inputs = [2 * image - 1, 2 * colour - hidden, 10 * doubts, (20 * distance).tanh(), gap, disparity, hidden]
        x, skips = torch.cat(inputs, 1).contiguous(memory_format=torch.channels_last), []
        for block in self.down:
            skips.append(x := block(x))
        for block, skip in zip(self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, skip.shape[2:]).to(skip.dtype), skip], 1))
        return self.head(x).float()

    @staticmethod
    def correction(mix: Tensor, clues: Tensor) -> Tensor:
        """`clues` may be larger than those that `mix` is from."""
        shares, colour = F.interpolate(mix.contiguous(), clues.shape[2:], mode="bilinear").split([GUESSES, 3], 1)
        return (shares[:, :, None] * clues[:, 3:-2].unflatten(1, (GUESSES, 3))).sum(1) + _RESIDUAL * colour


def _block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    first, second = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.Conv2d(outputs, outputs, 3, padding=1)
    for layer in (first, second):
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def corrected_view(correction: Tensor, pair: Mapping[str, Tensor]) -> Tensor:
    """The target view. It is linear in the planes' colours, so the correction is added where the backdrop shows."""
    share, grid = pair["revealed"].split([1, 2], 1)
    return pair["untrained"] + share * F.grid_sample(correction, grid.movedim(1, -1), "bilinear", "border", False)


def correction_loss(correction: Tensor, pair: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The errors in holes. `gain` is the share of the squared error that the correction removes."""
    with torch.autocast(correction.device.type, enabled=False):
        share = pair["revealed"][:, :1]
        weights = share / (3 * _USUAL_SHARE * share.numel())  # not their sum, which would depend on the device count
        error = corrected_view(correction, pair) - pair["target"]
        l1, squared = (weights * error.abs()).sum(), (weights * error**2).sum()
        before = (weights * (pair["untrained"] - pair["target"]) ** 2).sum()
        return {"loss": l1 + _SQUARED * squared, "l1": l1, "gain": (before - squared.detach()) / (before + 1e-9)}
