"""Feeding batches to a device ahead of the step, from a feeder thread or from worker processes."""

import atexit
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import cv2
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, Dataset

from project.data.samples import Batch, Request, Samples

# Held by the feeder while it uses the device, and by the training thread while a step compiles or a graph is captured.
DEVICE_WORK = threading.RLock()
_AHEAD = 3


class Loader:
    """The batches that `plan` asks for, as a plain iterable, which Lightning does not shard a second time.

    `plan` is called when the first batch is drawn, so it can read the trainer's position. With no `workers`,
    batches are loaded as they are drawn. `waited` counts the seconds that the consumer spent waiting.
    """

    def __init__(self, samples: Samples, plan: Callable[[], list[Request]], length: int, workers: int) -> None:
        self.samples, self.plan, self.length, self.workers = samples, plan, length, workers
        self.waited = 0.0
        self._stream: torch.cuda.Stream | None = None
        self._requests: list[Request] = []
        self._processes: DataLoader[Batch] | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        requests = self.plan()
        if not requests:
            return
        device = requests[0].device
        if device.type == "cuda" and self._stream is None:
            self._stream = torch.cuda.Stream(device)
        if not self.workers:
            loaded: Iterator[Batch] = (self._stage(request, None) for request in requests)
        elif self.samples.threaded:
            loaded = _ahead(lambda request: self._stage(request, None), requests)
        else:
            made = self._start_processes(requests)
            loaded = _ahead(lambda request: self._stage(request, next(made)), requests)
        for request in requests:
            start = time.perf_counter()
            batch = next(loaded)
            self.waited += time.perf_counter() - start
            if self._stream is not None:
                # The memory belongs to the feeder's stream, which must not reuse it while this one reads it.
                stream = torch.cuda.current_stream(device)
                apply_to_collection(batch, torch.Tensor, torch.Tensor.record_stream, stream)
            yield self.samples.finish(batch, request) | {"index": request.indices, "padding": request.padding}

    def close(self) -> None:
        """End the worker processes."""
        if self._processes is not None:
            atexit.unregister(self.close)
            self._processes._iterator._shutdown_workers()  # type: ignore[union-attr]
            self._processes = None

    def _stage(self, request: Request, batch: Batch | None) -> Batch:
        """Load the batch, unless a worker already has, and bring it to the device."""
        with ExitStack() as stack:
            if self._stream is not None:
                torch.cuda.set_device(request.device)
                stack.enter_context(DEVICE_WORK)
                stack.enter_context(torch.cuda.stream(self._stream))
                stack.callback(self._stream.synchronize)
            batch = self.samples.load(request) if batch is None else batch
            return apply_to_collection(batch, torch.Tensor, upload, request.device)

    def _start_processes(self, requests: list[Request]) -> Iterator[Batch]:
        # The workers outlive an epoch, and their sampler is this list, so it is refilled in place.
        self._requests[:] = [replace(request, threads=1, device=torch.device("cpu")) for request in requests]
        if self._processes is None:
            self._processes = DataLoader(
                _ByRequest(self.samples),
                batch_size=None,
                sampler=self._requests,
                num_workers=min(self.workers, self.length),
                collate_fn=_unchanged,
                worker_init_fn=_start_worker,
                generator=torch.Generator(),
                persistent_workers=True,
            )
            atexit.register(self.close)
        return iter(self._processes)


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to `device` without making the host wait for it."""
    if device.type == "cuda" and not tensor.is_cuda:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _ahead(load: Callable[[Request], Batch], requests: Iterable[Request]) -> Iterator[Batch]:
    feeder = ThreadPoolExecutor(1, "quintet-feeder")
    pending: deque[Future[Batch]] = deque()
    try:
        for request in requests:
            pending.append(feeder.submit(load, request))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        feeder.shutdown(cancel_futures=True)


class _ByRequest(Dataset[Batch]):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __getitem__(self, request: Any) -> Batch:
        return self.samples.load(request)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)
    # A scheduler or a terminal signals every process. The workers must outlast the save that follows.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
