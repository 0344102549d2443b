"""The learning rate as a pure function of the step and the step total, so that a resume restores no state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat

from project.engine.arguments import Fraction


@dataclass
class Schedule:
    """A linear warm-up, then `name`.

    The warm-up lasts `warmup_epochs` plus `warmup_fraction` of the run, and at most half of the run. It starts from
    the factor `warmup_start`, or by default from one increment above 0. `cosine` and `linear` fall to the factor
    `final` at the last step. `step` multiplies by `gamma` at each of `milestones`: an epoch or, below 1, a share of
    the run.
    """

    name: Literal["cosine", "linear", "step", "constant"] = "cosine"
    warmup_epochs: NonNegativeFloat = 0.0
    warmup_fraction: Fraction = 0.0
    warmup_start: Fraction | None = None
    final: Fraction = 0.001
    milestones: tuple[PositiveFloat, ...] = ()
    gamma: PositiveFloat = 0.1

    @property
    def needs_total(self) -> bool:
        by_epochs = self.name == "constant" or (self.name == "step" and min(self.milestones, default=1) >= 1)
        return bool(self.warmup_fraction) or not by_epochs

    def factor(self, step: int, total: int, steps_per_epoch: int) -> float:
        """What multiplies the peak learning rate at `step`, counted from 0."""
        warmup = min(int(self.warmup_epochs * steps_per_epoch + self.warmup_fraction * total), total // 2)
        if step < warmup:
            start = self.warmup_start
            return (step + 1) / warmup if start is None else start + (1 - start) * step / warmup
        if self.name == "constant":
            return 1.0
        if self.name == "step":
            marks = (mark * (total if mark < 1 else steps_per_epoch) for mark in self.milestones)
            return self.gamma ** sum(step >= round(mark) for mark in marks)
        done = min(1.0, (step - warmup) / max(total - warmup - 1, 1))
        left = 1 - done if self.name == "linear" else (1 + math.cos(math.pi * done)) / 2
        return self.final + (1 - self.final) * left


class ScheduleLR(torch.optim.lr_scheduler.LRScheduler):
    """Multiplies each group's initial learning rate by `factor(step)`, from `step` on.

    Unlike `LambdaLR`, it takes in groups that are added later, as Lightning's fine-tuning callbacks do.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, factor: Callable[[int], float], step: int = 0) -> None:
        self.factor, self.first_step = factor, step
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self.factor(self.first_step + self.last_epoch)
        return [group.setdefault("initial_lr", group["lr"]) * factor for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {}
