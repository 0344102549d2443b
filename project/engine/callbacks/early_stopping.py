"""Lightning's early stopping, on whichever score picks the task's best checkpoint."""

from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping


class TaskEarlyStopping(EarlyStopping):
    """Stops after `patience` validations without a gain of `min_delta`."""

    def __init__(self, patience: int = 5, min_delta: float = 0.0) -> None:
        super().__init__("", min_delta, patience, check_on_train_epoch_end=False)
        self._least_gain = min_delta

    @property
    def state_key(self) -> str:
        return type(self).__name__

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        name, mode = task.monitor
        chosen = EarlyStopping(f"{task.split_name}/{name}", self._least_gain, mode=mode)
        self.monitor, self.mode = chosen.monitor, chosen.mode
        self.min_delta, self.best_score = chosen.min_delta, chosen.best_score
