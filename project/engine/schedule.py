"""The learning rate as a pure function of the step and the step total, so that a resume restores no scheduler."""

import math
from dataclasses import dataclass
from typing import Literal

from project.engine.arguments import Amount, Positive, Share


@dataclass
class Schedule:
    """A linear warm-up, then `name`.

    The warm-up lasts `warmup_epochs` plus `warmup_fraction` of the run, and at most half of the run. It starts from
    the factor `warmup_start`, or by default from one increment above 0. `cosine` and `linear` fall to the factor
    `final` at the last step. `step` multiplies by `gamma` at each of `milestones`: an epoch or, below 1, a share of
    the run.
    """

    name: Literal["cosine", "linear", "step", "constant"] = "cosine"
    warmup_epochs: Amount = 0.0
    warmup_fraction: Share = 0.0
    warmup_start: Share | None = None
    final: Share = 0.001
    milestones: tuple[Positive, ...] = ()
    gamma: Positive = 0.1

    def factor(self, step: int, total: int, steps_per_epoch: int) -> float:
        """What multiplies the peak rate at `step`, counted from 0."""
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
