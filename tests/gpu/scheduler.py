"""Running jobs side by side as subprocesses, as far as the cores and the GPU's memory allow."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support import Result

_TIMEOUT = 900  # seconds, after which a process counts as hung
_ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "HF_HUB_OFFLINE": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
}


class Scheduler:
    """A job has a `name`, the `gigabytes` that it needs, and a method `run(scheduler, folder)`. Jobs start in order."""

    def __init__(self, jobs, folder, workers, gigabytes):
        self._total = self._free = gigabytes
        self._changed, self._processes, self._closed = threading.Condition(), [], False
        self._waiting, self._pool = list(jobs), ThreadPoolExecutor(workers)
        self._futures = {job: self._pool.submit(self._run, job, folder / job.name) for job in jobs}

    def result(self, job):
        return self._futures[job].result()

    def python(self, folder, *commands):
        """Run Python with each (arguments, extra environment) at the same time, and wait for all of them."""
        with contextlib.ExitStack() as stack:
            started = []
            for arguments, variables in commands:
                output = stack.enter_context(tempfile.NamedTemporaryFile("w+", suffix=".log", dir=folder, delete=False))
                options = {
                    "cwd": folder,
                    "env": os.environ | _ENVIRONMENT | variables,
                    "stdout": output,
                    "stderr": output,
                }
                with self._changed:
                    assert not self._closed, "the tests have ended"
                    self._processes.append(process := subprocess.Popen([sys.executable, *arguments], **options))
                stack.callback(_kill, process)
                started.append((process, Path(output.name)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                for process, _ in started:
                    process.wait(_TIMEOUT)
            results = [Result(process.poll(), path.read_text()) for process, path in started]
        assert all(result.code is not None for result in results), "\n".join(["Hung:", *(r.text for r in results)])
        return results

    def close(self):
        with self._changed:
            self._closed = True
        for process in self._processes:
            _kill(process)
        self._pool.shutdown()

    def _run(self, job, folder):
        needed = min(job.gigabytes, self._total)
        with self._changed:
            self._changed.wait_for(lambda: self._waiting[0] == job and self._free >= needed)
            self._waiting.pop(0)
            self._free -= needed
            self._changed.notify_all()
        try:
            folder.mkdir()
            return job.run(self, folder)
        finally:
            with self._changed:
                self._free += needed
                self._changed.notify_all()


def _kill(process):
    if process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.wait()
