"""A callback, given through `trainer.callbacks`, that writes down each training step and can stop the run."""

import json
import os
import signal

import torch
import torch._inductor.config
import torch.distributed as dist
from lightning import Callback


class StepLog(Callback):
    """Appends to `steps<rank>.jsonl`. The last rank sends itself SIGTERM during step `stop_at`, counted from 1."""

    def __init__(self, stop_at=None):
        self.stop_at, self.gradient_norm = stop_at, None
        torch._inductor.config.fallback_random = True  # so that a compiled run draws the dropout masks of an eager one

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step + 1 == self.stop_at and trainer.global_rank == trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        self.gradient_norm = torch.nn.utils.get_total_norm(gradients).item()

    def on_train_batch_end(self, trainer, module, outputs, *_):
        entry = {
            "step": trainer.global_step,
            "loss": outputs["loss"].item(),
            "gradient_norm": self.gradient_norm,
            "weight_sum": sum(parameter.detach().double().sum() for parameter in module.parameters()).item(),
            "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
            "device": module.device.type,
            "backend": dist.get_backend() if dist.is_initialized() else None,
        }
        with open(f"steps{trainer.global_rank}.jsonl", "a") as file:
            print(json.dumps(entry), file=file)
