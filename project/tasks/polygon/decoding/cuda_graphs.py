"""Capturing steps as CUDA graphs, and going on without them where that fails."""

import functools
import logging
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch

log = logging.getLogger(__name__)


class GraphCache:
    """One graph for each key. A step must leave its results in tensors that outlive the cache, and return nothing.

    No temporary then outlives its step, so the graphs can share a memory pool and be replayed in any order.
    """

    capture_failed = False  # for the whole process, so that each validation does not try and warn again

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._pool: Any = None

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        """Carry out `step` exactly once. Steps with equal keys must launch the same kernels on the same memory."""
        if self.device.type != "cuda" or GraphCache.capture_failed:
            step()
        elif key in self._graphs:
            self._graphs[key].replay()
        else:
            self._run_and_capture(key, step)

    def _run_and_capture(self, key: Hashable, step: Callable[[], None]) -> None:
        current, side = torch.cuda.current_stream(self.device), _capture_stream(self.device)
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        # Autocast frees its cached copies of the weights when its context ends, so a graph must not read those.
        cache_enabled = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                step()  # also the warm-up, in which cuBLAS makes this thread's and this stream's workspace
                side.synchronize()
                graph = torch.cuda.CUDAGraph()
                try:
                    _capture(graph, step, self._pool)
                    self._graphs[key] = graph
                except RuntimeError as error:
                    GraphCache.capture_failed = True
                    reason = str(error).strip().partition("\n")[0]
                    log.warning("CUDA graph capture failed (%s), so decoding goes on more slowly without it.", reason)
                    _recover(self.device, self._pool)
        finally:
            torch.set_autocast_cache_enabled(cache_enabled)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One for the process, because cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device)


def _capture(graph: torch.cuda.CUDAGraph, step: Callable[[], None], pool: Any) -> None:
    """Record `step` without running it. `torch.cuda.graph` would not restore the current stream after a failure."""
    # The random generator allocates its state here, and training could not update an inference tensor.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # the loader's thread may use the GPU
    try:
        step()
    finally:
        graph.capture_end()


def _recover(device: torch.device, pool: Any) -> None:
    """An aborted capture can leave the allocator and the random generator in capture mode, which breaks training."""
    with suppress(RuntimeError):  # raised if the allocator has already left it
        torch._C._cuda_endAllocateToPool(device.index, pool)
    with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        _capture(torch.cuda.CUDAGraph(), lambda: None, None)  # the generator leaves it when any capture ends well
