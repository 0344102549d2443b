"""Spreading decoding over threads, which the decoders let run side by side."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    # Keyed by process, because a fork inherits a pool but none of its threads.
    return ThreadPoolExecutor(threads, "quintet")


def in_chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def _apply(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [function(item) for item in items]


def start_map(function: Callable[[T], R], items: Sequence[T], threads: int) -> Callable[[], list[R]]:
    """Start applying `function` to `items`, and return the call that waits for the results, in order."""
    if threads <= 1:
        return lambda: _apply(function, items)
    pool = _pool(threads, os.getpid())
    chunks = in_chunks(items, max(1, len(items) // (3 * threads)))
    futures = [pool.submit(_apply, function, chunk) for chunk in chunks]
    return lambda: [result for future in futures for result in future.result()]


def stream_map(function: Callable[[T], R], items: Iterable[T], chunk: int = 1) -> Iterator[R]:
    """Map on all cores, in order, with only a few chunks of `items` in memory at a time."""
    pool = _pool(cores(), os.getpid())
    pending: deque[Future[list[R]]] = deque()
    for part in in_chunks(items, chunk):
        pending.append(pool.submit(_apply, function, part))
        if len(pending) > 2 * cores():
            yield from pending.popleft().result()
    while pending:
        yield from pending.popleft().result()
