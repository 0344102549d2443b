"""Running means of the training losses, kept on the device so that no step waits for it."""

from collections.abc import Mapping

import torch
from lightning import Trainer

from project.errors import SharedError


class LossLog:
    def __init__(self) -> None:
        self.means: dict[str, float] = {}  # over the steps between the last two calls of `reduce`
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, int] = {}

    def add(self, losses: Mapping[str, torch.Tensor]) -> None:
        for name, value in losses.items():
            self._sums[name] = value.detach().float() + self._sums.get(name, 0.0)
            self._counts[name] = self._counts.get(name, 0) + 1

    def reduce(self, trainer: Trainer) -> None:
        """Average the losses since the last call over steps and devices. This waits for the device."""
        if self._sums:
            sums = trainer.strategy.reduce(torch.stack(list(self._sums.values())), reduce_op="mean").tolist()
            self.means = {name: total / self._counts[name] for name, total in zip(self._sums, sums, strict=True)}
            self._sums, self._counts = {}, {}


class Diverged(SharedError):
    def __init__(self, what: str, step: int = 0) -> None:
        super().__init__(
            f"{what} by step {step:,}, so the run stopped. Its checkpoints are from before that. "
            "Start a new run with a lower optimizer.lr, or with trainer.gradient_clip_val=1."
        )
