"""Signals only set a flag, on which all ranks then act together between steps."""

import signal
import threading
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer

from project.engine.position import skip_signal_broadcast


class StopFlag:
    def __init__(self, trainer: Trainer) -> None:
        self._signal = signal.SIGTERM if trainer.received_sigterm else 0
        # A group on the host, so that agreeing never waits for a GPU.
        self._group: Any = dist.new_group(backend="gloo") if trainer.world_size > 1 else None
        skip_signal_broadcast(trainer)
        if threading.current_thread() is threading.main_thread():
            # Lightning puts the earlier handlers back when it is done.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._note)

    def agree(self, wish: bool = False) -> tuple[int, bool]:
        """The signal that any rank has received, or 0, and whether any rank has the `wish`."""
        if self._group is None:
            return int(self._signal), wish
        flags = torch.tensor([self._signal, wish])
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        return int(flags[0]), bool(flags[1])

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self._signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._signal = number
