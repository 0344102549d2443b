"""What each self-supervised method adds to the encoder: its further networks, its state, and its loss.

SimCLR is by Chen et al. (2020), BYOL by Grill et al. (2020) and DINO by Caron et al. (2021), with the Sinkhorn-Knopp
centring of DINOv2 (Oquab et al., 2023). Distillation over a queue follows SEED (Fang et al., 2021) and lightly-train.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from project.engine.distributed import gather_across_ranks
from project.tasks.simclr.loss import balanced_assignments, byol_loss, dino_loss, distillation_loss, nt_xent, unit

_TEACHER_TEMPERATURE = 0.05
_FROZEN_PROTOTYPE_STEPS = 1250  # the paper's first epoch. A short run learns far more if they stay fixed


class Ranks(NamedTuple):
    rank: int
    world: int

    def gathered(self, rows: torch.Tensor) -> torch.Tensor:
        return gather_across_ranks(rows) if self.world > 1 else rows


class Method(nn.Module):
    def loss(self, net: Any, features: torch.Tensor, inputs: dict[str, torch.Tensor], ranks: Ranks) -> torch.Tensor:
        """`features` are the encoder's, of `inputs["views"]`."""
        raise NotImplementedError

    def follow(self, net: Any, step: int | None, total: int = 1) -> None:
        """Called after each step, of `total`; and with `None` after a warm start."""

    def frozen(self, step: int) -> list[nn.Parameter]:
        """The parameters that this step leaves as they are."""
        return []


class Contrast(Method):
    def __init__(self, temperature: float, gather_negatives: bool) -> None:
        super().__init__()
        self.temperature, self.gather_negatives = temperature, gather_negatives

    def loss(self, net: Any, features: torch.Tensor, inputs: dict[str, torch.Tensor], ranks: Ranks) -> torch.Tensor:
        local, ranks = unit(net.head(features)), ranks if self.gather_negatives else Ranks(0, 1)
        return nt_xent(local, ranks.gathered(local), ranks.rank * len(local), self.temperature)


class MomentumMethod(Method):
    """Its `target` is a running average of the backbone and the head, whose momentum rises to 1 along a cosine."""

    def __init__(self, backbone: nn.Module, head: nn.Module, momentum: float | None) -> None:
        super().__init__()
        self.target, self.momentum = copy.deepcopy(nn.Sequential(backbone, head)).requires_grad_(False), momentum

    def averaged(self, net: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.target], [net.backbone, net.head]

    @torch.no_grad()
    def follow(self, net: Any, step: int | None, total: int = 1) -> None:
        targets, sources = (list(nn.ModuleList(side).parameters()) for side in self.averaged(net))
        if step is None:
            self.target.load_state_dict(nn.Sequential(net.backbone, net.head).state_dict())
        # A short run needs a quick target. This gives the papers' 0.996 at 250,000 steps.
        start = min(0.1, 2 / math.sqrt(total)) if self.momentum is None else 1 - self.momentum
        share = 1.0 if step is None else start * (1 + math.cos(math.pi * min(step / total, 1))) / 2
        torch._foreach_lerp_(targets, sources, share)  # type: ignore[arg-type]


class BYOL(MomentumMethod):
    def __init__(
        self, backbone: nn.Module, head: nn.Module, momentum: float | None, width: int, projection: int
    ) -> None:
        super().__init__(backbone, head, momentum)
        self.predictor = nn.Sequential(
            nn.Linear(projection, width, bias=False), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, projection)
        )

    def loss(self, net: Any, features: torch.Tensor, inputs: dict[str, torch.Tensor], ranks: Ranks) -> torch.Tensor:
        with torch.no_grad():
            targets = self.target(net.normalise(inputs["views"]))
        return byol_loss(self.predictor(net.head(features)), targets)


class DINO(MomentumMethod):
    def __init__(
        self,
        backbone: nn.Module,
        head: nn.Module,
        momentum: float | None,
        projection: int,
        prototypes: int,
        temperature: float,
    ) -> None:
        super().__init__(backbone, head, momentum)
        self.temperature, self.prototypes = temperature, nn.Linear(projection, prototypes, bias=False)
        self.target_prototypes = copy.deepcopy(self.prototypes).requires_grad_(False)

    def frozen(self, step: int) -> list[nn.Parameter]:
        return list(self.prototypes.parameters()) if step < _FROZEN_PROTOTYPE_STEPS else []

    def averaged(self, net: Any) -> tuple[list[nn.Module], list[nn.Module]]:
        return [self.target, self.target_prototypes], [net.backbone, net.head, self.prototypes]

    def loss(self, net: Any, features: torch.Tensor, inputs: dict[str, torch.Tensor], ranks: Ranks) -> torch.Tensor:
        count = len(features) // 2
        if "local_views" in inputs:
            features = torch.cat([features, _without_tracking(net, inputs["local_views"])])
        projections = net.head(features)
        with torch.no_grad():
            targets = self.target(net.normalise(inputs["views"]))
        with torch.autocast(features.device.type, enabled=False):
            student = unit(projections) @ unit(self.prototypes.weight).T / self.temperature
            teacher = ranks.gathered(unit(targets)) @ unit(self.target_prototypes.weight).T / _TEACHER_TEMPERATURE
            assigned = balanced_assignments(teacher).unflatten(0, (ranks.world, 2, count))[ranks.rank]
            return dino_loss(student.unflatten(0, (-1, count)), assigned)


def _without_tracking(net: Any, images: torch.Tensor) -> torch.Tensor:
    """The features of small crops. Batch norm's running statistics must stay those of full views, as in predicting."""
    norms = [(module, module.momentum) for module in net.backbone.modules() if isinstance(module, _BatchNorm)]
    for module, _ in norms:
        module.momentum = 0.0
    features = net(images)
    for module, momentum in norms:
        module.momentum = momentum
    return features


class Distillation(Method):
    """The queue holds the teacher's latest unit features. It starts as random directions, which no image is near."""

    queue: torch.Tensor

    def __init__(self, width: int, queue_size: int, temperature: float) -> None:
        super().__init__()
        self.temperature = temperature
        self.register_buffer("queue", F.normalize(torch.randn(queue_size, width)))

    def loss(self, net: Any, features: torch.Tensor, inputs: dict[str, torch.Tensor], ranks: Ranks) -> torch.Tensor:
        teacher = unit(inputs["targets"])
        queue = torch.cat([ranks.gathered(teacher), self.queue])
        self.queue.copy_(queue[: len(self.queue)])
        return distillation_loss(unit(net.head(features)), teacher, queue, self.temperature)
