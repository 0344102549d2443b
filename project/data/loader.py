"""Feeding batches to a device ahead of the step.

A batch passes three stages, and several batches are in different stages at once:

1. `Samples.load`, in order, on the feeder thread or in worker processes. It may start decoding threads.
2. Its `Deferred` parts and its upload, on one of a few transfer threads.
3. `Samples.finish`, on the training thread, whose stream waits for the upload's event.
"""

import atexit
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from lightning_utilities.core.apply_func import apply_to_collection

from project.data.samples import Batch, Deferred, Request, Samples
from project.data.streams import feeding, upload
from project.data.threads import pool, prefetch
from project.data.workers import Workers

_AHEAD = 4  # batches


class _Uploaded(NamedTuple):
    batch: Batch
    ready: torch.cuda.Event | None


class _Feed(NamedTuple):
    """Batches under way, and the requests of the later epochs that they have reached."""

    batches: Iterator[_Uploaded]
    epochs: deque[list[Request]]


class Loader:
    """The batches that `plan` asks for, as a plain iterable, which Lightning does not shard a second time.

    `plan` is called when the first batch is drawn, so it can read the trainer's position. With no `workers`,
    batches are loaded as they are drawn. `waited` counts the seconds that the consumer spent waiting.

    `next_plan` predicts the next epoch's requests from this epoch's last one, and must depend on nothing else.
    Loading then runs on past the end of an epoch. Those batches are used only if `plan` goes on to ask for them.
    """

    def __init__(
        self,
        samples: Samples,
        plan: Callable[[], list[Request]],
        length: int,
        workers: int,
        next_plan: Callable[[Request], list[Request]] = lambda last: [],
    ) -> None:
        self.samples, self.plan, self.length, self.workers, self.next_plan = samples, plan, length, workers, next_plan
        self.waited = 0.0
        self.owner: Any = None  # the data module that made it
        self._next_feed: _Feed | None = None
        self._futures: WeakSet[Future[Any]] = WeakSet()
        self._processes: Workers | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        requests = self.plan()
        if not requests:
            return
        feed = self._feed(requests)
        for number, request in enumerate(requests, 1):
            start = time.perf_counter()
            batch, ready = next(feed.batches)
            self.waited += time.perf_counter() - start
            if number == len(requests):
                # Lightning stops at the last batch, so nothing after the loop would run.
                self._next_feed = feed
            if ready is not None:
                stream = torch.cuda.current_stream(request.device)
                stream.wait_event(ready)
                # The memory belongs to the feeder's streams, which must not reuse it while this one reads it.
                apply_to_collection(batch, torch.Tensor, torch.Tensor.record_stream, stream)
            yield self.samples.finish(batch, request) | {"index": request.indices, "padding": request.padding}

    def close(self) -> None:
        """Drop the batches that are under way, and end the worker processes."""
        self._next_feed = None
        self._cancel()
        if self._processes is not None:
            atexit.unregister(self.close)
            self._processes.close()
            self._processes = None

    def _feed(self, requests: list[Request]) -> _Feed:
        feed, self._next_feed = self._next_feed, None
        if feed is not None and feed.epochs and feed.epochs.popleft() == requests:
            return feed
        epochs: deque[list[Request]] = deque()
        if not self.workers:
            return _Feed((_transfer(self._load(request), request.device) for request in requests), epochs)
        self._cancel()
        load = self._load if self.samples.threaded else self._start_processes(requests)
        return _Feed(prefetch(functools.partial(self._start, load), self._requests(requests, epochs), _AHEAD), epochs)

    def _requests(self, requests: list[Request], epochs: deque[list[Request]]) -> Iterator[Request]:
        """`requests` and then those predicted for the later epochs, each of which is added to `epochs`."""
        yield from requests
        while requests := self.next_plan(requests[-1]):
            epochs.append(requests)
            yield from requests

    def _start(self, load: Callable[[Request], Batch], request: Request) -> Future[_Uploaded]:
        device = request.device
        # All loaders share this thread, so that training and validation samples are never loaded at the same time.
        feeder = pool("feeder", 1, openmp=device.type != "cuda")
        # torch's MPS backend must not be called from several of the feeder's threads.
        transfers = feeder if device.type == "mps" else pool("transfer", _AHEAD)
        loaded = feeder.submit(load, request)
        uploaded = transfers.submit(lambda: _transfer(loaded.result(), device))
        self._futures.update((loaded, uploaded))
        return uploaded

    def _load(self, request: Request) -> Batch:
        with feeding(request.device):
            return self.samples.load(request)

    def _start_processes(self, requests: list[Request]) -> Callable[[Request], Batch]:
        if self._processes is None:
            self._processes = Workers(self.samples, min(self.workers, self.length))
            atexit.register(self.close)
        # The processes run further ahead than the feeder, so they go through the same requests by themselves.
        batches = self._processes.load(self._requests(requests, deque(maxlen=0)))
        return lambda request: next(batches)

    def _cancel(self) -> None:
        """Cancel what has not begun, and wait for the rest. Errors in batches that nobody asked for are dropped."""
        for future in [future for future in list(self._futures) if not future.cancel()]:
            with suppress(Exception):
                future.result()


def _transfer(batch: Batch, device: torch.device) -> _Uploaded:
    def to_device(part: torch.Tensor | Deferred) -> Any:
        if isinstance(part, Deferred):
            return apply_to_collection(part.result(), torch.Tensor, upload, device)
        return upload(part, device)

    with feeding(device) as stream:
        batch = apply_to_collection(batch, (torch.Tensor, Deferred), to_device)
        return _Uploaded(batch, None if stream is None else stream.record_event())
