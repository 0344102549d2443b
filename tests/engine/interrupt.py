"""A callback, given through `trainer.callbacks`, that does something to its own process at a chosen moment."""

import atexit
import os
import signal
from pathlib import Path

import torch.distributed as dist
from lightning import Callback


def at(action, batch=None, validation=None, rank=0):
    """The override that acts before the run's `batch`-th batch (from 1), or within the validation at that step."""
    fields = f"action:{action},batch:{batch or 'null'},validation:{validation or 'null'},rank:{rank}"
    return f"trainer.callbacks={{_target_:{__name__}.Interrupt,{fields}}}"


class Interrupt(Callback):
    def __init__(self, action, batch, validation, rank):
        self.action, self.batch, self.validation, self.rank = action, batch, validation, rank

    def on_train_batch_start(self, trainer, task, batch, batch_idx):
        with open(f"seen{trainer.global_rank}", "a") as file:
            print(trainer.current_epoch, batch_idx, *batch["index"], file=file)
        if trainer.current_epoch * trainer.num_training_batches + batch_idx + 1 == self.batch:
            self.act(trainer, task)

    def on_validation_batch_start(self, trainer, task, *_):
        if trainer.global_step == self.validation:
            self.act(trainer, task)

    def act(self, trainer, task):
        if trainer.global_rank != self.rank:
            return
        if self.action == "crash":
            raise RuntimeError("a rank crashed")
        if self.action == "spoil":
            next(task.parameters()).data.fill_(float("nan"))
        else:
            os.kill(os.getpid(), getattr(signal, self.action))


class InterruptWithCollectiveExit(Interrupt):
    """As with NCCL, a rank leaves its process group only together with the others, and at the latest as it exits."""

    def on_fit_start(self, trainer, task):
        destroy = dist.destroy_process_group

        def leave():
            if dist.is_initialized():
                dist.barrier()
                destroy()
                Path(f"left{trainer.global_rank}").touch()

        dist.destroy_process_group = leave
        atexit.register(leave)
