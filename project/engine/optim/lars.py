"""Layer-wise adaptive rate scaling (You et al., 2017), as lightly and solo-learn define it.

timm's differs from that definition where a gradient is zero: it then applies the whole weight decay, unscaled.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

_EPSILON = 1e-8


class LARS(torch.optim.Optimizer):
    """SGD with momentum, in which each tensor's step is scaled by `trust * |w| / (|g| + decay * |w|)`.

    A group with `adapt=False`, and a tensor whose weights or gradient are zero, follows the raw gradient. With
    `clip`, the scale is divided by the rate and capped at 1. All tensors of a group are updated together, and
    nothing is read back from the device.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float = 0.001,
        nesterov: bool = False,
        clip: bool = False,
    ) -> None:
        settings = {"momentum": momentum, "weight_decay": weight_decay, "trust": trust, "nesterov": nesterov}
        super().__init__(params, {"lr": lr, "clip": clip, "adapt": True, **settings})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            steps = [weight.grad for weight in weights]
            if group["adapt"]:
                steps = _adapted(weights, steps, group)
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, steps)
            if group["nesterov"]:
                velocities = list(torch._foreach_add(steps, velocities, alpha=group["momentum"]))
            torch._foreach_add_(weights, velocities, alpha=-group["lr"])
        return loss


def _adapted(weights: list[torch.Tensor], gradients: list[torch.Tensor], group: dict[str, Any]) -> list[torch.Tensor]:
    weight_norm, gradient_norm = (torch.stack(torch._foreach_norm(tensors)) for tensors in (weights, gradients))
    scale = group["trust"] * weight_norm / (gradient_norm + group["weight_decay"] * weight_norm + _EPSILON)
    if group["clip"]:
        scale = (scale / group["lr"]).clamp(max=1)
    live = (weight_norm > 0) & (gradient_norm > 0)
    steps = torch._foreach_mul(gradients, torch.where(live, scale, 1).unbind())
    if group["weight_decay"]:
        decays = torch.where(live, scale * group["weight_decay"], 0).unbind()
        torch._foreach_addcmul_(steps, weights, decays)
    return list(steps)
