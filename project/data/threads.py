"""Spreading decoding over threads, which the decoders let run side by side."""

import ctypes
import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from project.resources import cores


def pool(name: str, threads: int, openmp: bool = False) -> ThreadPoolExecutor:
    """This process's pool of that name and size. Unless `openmp`, torch starts no further threads from it."""
    # Keyed by process, because a fork inherits a pool but none of its threads.
    return _pool(name, threads, openmp, os.getpid())


@functools.cache
def _pool(name: str, threads: int, openmp: bool, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"quintet-{name}", None if openmp else _disable_openmp)


def _disable_openmp() -> None:
    """Affects the calling thread alone, whereas `torch.set_num_threads` also sets the default of all later ones."""
    torch.get_num_threads()  # torch applies its default on a thread's first call, which would undo the setting
    set_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)
    if set_threads is not None:
        set_threads(1)


def _apply[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [function(item) for item in items]


def start_map[T, R](function: Callable[[T], R], items: Sequence[T], threads: int) -> Callable[[], list[R]]:
    """Start applying `function` to `items`, and return the call that waits for the results, in order."""
    if threads <= 1:
        return lambda: _apply(function, items)
    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    # Threads take items from one queue, which balances them without the cost of a future for each item.
    queue = deque(enumerate(items))

    def work() -> None:
        while not errors:
            try:
                index, item = queue.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except Exception as error:
                errors[index] = error

    def wait() -> list[R]:
        for future in futures:
            future.result()
        if errors:
            raise errors[min(errors)]
        return results

    executor = pool("decode", threads)
    futures = [executor.submit(work) for _ in range(min(threads, len(items)))]
    return wait


def prefetch[T, R](start: Callable[[T], Future[R]], items: Iterable[T], ahead: int) -> Generator[R, None, None]:
    """The results of `start(item)`, in order, with `ahead` more under way. Closing cancels those not yet running."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(start(item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def stream_map[T, R](function: Callable[[T], R], items: Iterable[T], chunk: int = 1) -> Iterator[R]:
    """Map on all cores, in order, with only a few chunks of `items` in memory at a time."""
    threads = cores()
    executor = pool("decode", threads)
    for results in prefetch(
        lambda part: executor.submit(_apply, function, part), itertools.batched(items, chunk), 2 * threads
    ):
        yield from results
