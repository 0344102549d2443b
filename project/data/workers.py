"""Loading batches in worker processes, for samples whose Python code would hold the interpreter lock."""

import signal
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from project.data.samples import Batch, Request, Samples
from project.signals import STOP_SIGNALS, handle


class Workers:
    """Processes that start on first use and last until `close`."""

    def __init__(self, samples: Samples, count: int) -> None:
        self._sampler = _Sampler()
        self._loader = DataLoader(
            _ByRequest(samples),
            batch_size=None,
            sampler=self._sampler,
            num_workers=count,
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),
            persistent_workers=True,
            # Python's default would import the user's script again, and could not find a notebook's classes.
            multiprocessing_context="fork" if sys.platform == "linux" else None,
        )

    def load(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """The batches of `requests`, on the host. Whatever remains of an earlier call is dropped."""
        self._sampler.requests = requests
        return iter(self._loader)

    def close(self) -> None:
        if self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()  # type: ignore[attr-defined]


class _Sampler:
    """A `DataLoader` keeps one sampler for life, so the requests inside it are exchanged."""

    requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return (replace(request, threads=1, device=torch.device("cpu")) for request in self.requests)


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
    handle(STOP_SIGNALS, signal.SIG_IGN)
