"""The signals that stop a run, and asking SLURM to start it again."""

import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

log = logging.getLogger(__name__)

IN_SWEEP = "QUINTET_IN_SWEEP"  # set for a sweep's job, whose parent does the requeueing
REQUEUE_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)  # a scheduler's warning of the time limit, or of preemption
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, *REQUEUE_SIGNALS)


def handle(numbers: Iterable[int], handler: Callable[[int, FrameType | None], None] | int) -> None:
    """Set a handler, unless this is not the main thread, which alone can."""
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            signal.signal(number, handler)


@contextmanager
def handlers_restored() -> Iterator[None]:
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            handle([number], signal.SIG_DFL if handler is None else handler)


def requeue(number: int) -> None:
    """After the run has saved and stopped for the signal `number`, have the job started again if that asks for it."""
    if number not in REQUEUE_SIGNALS or IN_SWEEP in os.environ:
        return
    environment = os.environ
    if callable(signal.getsignal(number)):
        signal.raise_signal(number)  # submitit's handler, which requeues and counts the time-outs
    elif "SLURM_JOB_ID" in environment and environment.get("SLURM_PROCID", "0") == "0":
        job = environment["SLURM_JOB_ID"]
        if "SLURM_ARRAY_JOB_ID" in environment:
            job = f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
        log.info("Requeueing SLURM job %s.", job)
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            log.warning("Cannot requeue the job (%s). Submit it again to go on.", error)
