"""Handing a resolved configuration to other processes: the ranks that Lightning launches, and a sweep's jobs.

Both run the program's own module again. They find their configuration in the environment and never start Hydra.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from project.engine.configs import Config
from project.signals import IN_SWEEP, STOP_SIGNALS, handle, handlers_restored

_VARIABLE = "QUINTET_JOB"


@contextmanager
def export_job(config: Config) -> Iterator[None]:
    os.environ[_VARIABLE] = json.dumps({"config": config, "parent": os.getpid()})
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def inherited_job() -> Config | None:
    """The configuration that this process was started for, if any. The process then ends when its parent does."""
    if _VARIABLE not in os.environ:
        return None
    job = json.loads(os.environ[_VARIABLE])

    def follow_parent() -> None:
        while os.getppid() == job["parent"]:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    return job["config"]


def run_isolated(program: str, config: Config) -> tuple[int, int]:
    """Run a job in a process of its own. Return its exit code, and the signal that was passed on to it, or 0."""
    with export_job(config):
        # In its own session, so that it gets a terminal's Ctrl-C once, from here.
        command, environment = [sys.executable, "-m", f"project.{program}"], os.environ | {IN_SWEEP: "1"}
        process = subprocess.Popen(command, env=environment, start_new_session=True)
    received = 0

    def forward(number: int, frame: Any) -> None:
        nonlocal received
        received = min(number, received or number)
        process.send_signal(number)

    with handlers_restored():
        handle(STOP_SIGNALS, forward)
        return process.wait(), received
