"""The one optimiser of a run, built from settings and a task's parameter groups."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from timm.optim import Lamb
from torch import nn

from project.engine.arguments import Fraction
from project.engine.optim.lars import LARS


@dataclass
class ParameterGroup:
    """Parameters that share a peak learning rate and a decay, where `None` means the optimiser's.

    Each `clip_set` is clipped by its own norm.
    """

    module: nn.Module | Iterable[nn.Module]
    lr: float | None = None
    weight_decay: float | None = None
    adapt: bool = True  # whether LARS may scale the steps
    clip_set: str = ""
    only: Container[nn.Parameter] | None = None  # of the module's parameters


@dataclass
class OptimizerSettings:
    name: Literal["sgd", "adam", "adamw", "lamb", "lars"] = "adamw"
    lr: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    decay_norms: bool = False
    decay_biases: bool = False
    momentum: Fraction = 0.9
    nesterov: bool = False
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    trust: PositiveFloat = 0.001
    clip: bool = False

    def create(self, groups: Iterable[ParameterGroup], fused: bool) -> torch.optim.Optimizer:
        parts = [part for group in groups for part in self._split(group)]
        if self.name == "lars":
            return LARS(parts, self.lr, self.momentum, trust=self.trust, nesterov=self.nesterov, clip=self.clip)
        if self.name == "sgd":
            sgd = torch.optim.SGD(parts, self.lr, self.momentum, nesterov=self.nesterov, fused=fused)
            sgd.register_step_pre_hook(_start_momentum)
            return sgd
        if self.name == "lamb":
            return Lamb(parts, self.lr, betas=self.betas, eps=self.eps)
        kind = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
        return kind(parts, self.lr, self.betas, self.eps, fused=fused)

    def _split(self, group: ParameterGroup) -> list[dict[str, Any]]:
        """Part a group into the tensors that decay and those that do not."""
        decays: dict[nn.Parameter, bool] = {}
        for root in [group.module] if isinstance(group.module, nn.Module) else group.module:
            for module in root.modules():
                for name, parameter in module.named_parameters(recurse=False):
                    if group.only is not None and parameter not in group.only:
                        continue
                    if parameter.requires_grad or getattr(parameter, "is_unused", False):
                        plain_bias = "bias" in name and "norm" not in type(module).__name__.lower()
                        exempt = not (self.decay_biases if plain_bias else self.decay_norms)
                        decays[parameter] = parameter.ndim > 1 or not exempt
        peak = self.lr if group.lr is None else group.lr
        decay = self.weight_decay if group.weight_decay is None else group.weight_decay
        parts = [
            {
                "params": [parameter for parameter in decays if decays[parameter] == decayed],
                "lr": peak,
                "weight_decay": decay if decayed else 0.0,
                "adapt": decayed and group.adapt,
                "clip_set": group.clip_set,
            }
            for decayed in (True, False)
        ]
        return [part for part in parts if part["params"]]


def _start_momentum(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Fused SGD fails if only some tensors have momentum, as when a frozen part begins to learn. Zeros equal none."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group["momentum"] else ():
            if optimizer.state[parameter].get("momentum_buffer") is None:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def clip_gradients(optimizer: torch.optim.Optimizer, limit: float, by_value: bool) -> None:
    sets: dict[str, list[torch.Tensor]] = {}
    for group in optimizer.param_groups:
        sets.setdefault(group.get("clip_set", ""), []).extend(p for p in group["params"] if p.grad is not None)
    for parameters in filter(None, sets.values()):
        (nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_)(parameters, limit)
