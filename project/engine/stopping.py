"""Signals only set a flag, on which all ranks then act together between steps."""

import signal
from types import FrameType

from project.engine.distributed import exchange
from project.signals import STOP_SIGNALS, handle


class StopFlag:
    def __init__(self) -> None:
        self.signal = 0

    def listen(self) -> None:
        handle(STOP_SIGNALS, self._note)

    def agree(self, wish: bool = False) -> tuple[int, bool]:
        """The signal that any rank has received, or 0, and whether any rank has the `wish`."""
        answers = [answer.split() for answer in exchange(f"{self.signal:d} {wish:d}")]
        # SLURM warns with USR1 or USR2, which ask for a requeue, and sends SIGTERM later. Those have lower numbers.
        received = min((int(number) for number, _ in answers if number != "0"), default=0)
        return received, any(wished == "1" for _, wished in answers)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self.signal = min(number, self.signal or number)
