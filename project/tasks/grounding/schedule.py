"""The original's learning rate schedule."""

import math

from project.engine.optim.schedule import Schedule


def lagged_factor(schedule: Schedule, step: int, total_steps: int, steps_per_epoch: int) -> float:
    """A linear warm-up and a cosine, both constant within an epoch and an epoch late."""
    epoch, epochs = step // steps_per_epoch - 1, math.ceil(total_steps / steps_per_epoch)
    warmup, start = schedule.warmup_epochs, schedule.warmup_start or 0.0
    if epoch < warmup and warmup:
        return start + (1 - start) * max(epoch, 0) / warmup
    return 1.0 if epoch <= warmup + 1 else (1 + math.cos(math.pi * (epoch - warmup) / (epochs - warmup))) / 2
