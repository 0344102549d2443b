"""Using a device beside the training step: side streams, uploads, and the lock that keeps them out of graph capture."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SharedLock:
    """A reentrant readers-writer lock. `with lock:` is exclusive, and goes ahead of new `with lock.shared():` blocks.

    A thread inside `shared` must therefore never wait for one that has yet to enter it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: list[int] = []  # thread identifiers, once for each level of nesting
        self._writers: list[int] = []
        self._waiting_writers = 0

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._waiting_writers += 1
            try:
                self._changed.wait_for(lambda: {*self._readers, *self._writers} <= {thread})
                self._writers.append(thread)
            finally:
                self._waiting_writers -= 1
                self._changed.notify_all()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._writers.pop()
            self._changed.notify_all()

    @contextmanager
    def shared(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            if thread not in self._readers and thread not in self._writers:
                self._changed.wait_for(lambda: not self._writers and not self._waiting_writers)
            self._readers.append(thread)
        try:
            yield
        finally:
            with self._changed:
                self._readers.remove(thread)
                self._changed.notify_all()


# Shared by the feeder's threads while they use the device. The training thread takes it while a graph may be captured.
DEVICE_WORK = SharedLock()


def side_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream of high priority, so that its short kernels do not queue behind a whole training step."""
    return torch.cuda.Stream(device, priority=-1)


# All loaders share one stream, because the allocator keeps a separate cache of memory for each.
_feeder_stream = functools.cache(side_stream)


@contextmanager
def feeding(device: torch.device) -> Iterator[torch.cuda.Stream | None]:
    """Use `device` beside the step. On CUDA, this makes the feeder's stream the current one, and yields it."""
    with DEVICE_WORK.shared():
        if device.type != "cuda":
            yield None
            return
        torch.cuda.set_device(device)
        stream = _feeder_stream(device)
        with torch.cuda.stream(stream):
            yield stream


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to `device` without making the host wait for it."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
