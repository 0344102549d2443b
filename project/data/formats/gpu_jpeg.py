"""Decoding JPEG files on a GPU. Only `decode_batch` knows which library does it."""

import functools
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import torch
from torch._utils import _flatten_dense_tensors

from project.data.decode import encode_jpeg
from project.data.streams import side_stream, upload

log = logging.getLogger(__name__)

_STREAMS = 2  # one batch is decoded while the one before it is concatenated

warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision")


def decode_batch(files: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """RGB uint8 images (3, H, W), ready for the current stream. One bad file makes the whole call raise."""
    from torchvision.io import ImageReadMode, decode_jpeg

    return decode_jpeg(list(files), ImageReadMode.RGB, device=device)


class Decoder:
    """Runs `decode_batch`, and leaves to the CPU the files that it refuses, or all of them once it proves broken."""

    def __init__(self) -> None:
        self.enabled = True
        self._lock = threading.Lock()

    def decode(
        self, files: Sequence[torch.Tensor], device: torch.device, on_cpu: Callable[[slice], torch.Tensor]
    ) -> torch.Tensor:
        """The planar pixels of all `files`, end to end in one flat tensor that any stream may read.

        `on_cpu(positions)` returns the same for the files at those positions, on the host.
        """
        with _idle_stream(device):
            # Unlike `torch.cat`, this flattens each image without a call from Python.
            return _flatten_dense_tensors(self._images(files, slice(0, len(files)), device, on_cpu))

    def _images(
        self, files: Sequence[torch.Tensor], part: slice, device: torch.device, on_cpu: Callable[[slice], torch.Tensor]
    ) -> list[torch.Tensor]:
        """Decode `files[part]`. The decoder refuses a whole list for one file, which bisection then finds."""
        count = part.stop - part.start
        if self.enabled:
            try:
                return decode_batch(files[part], device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A missing library or function raises other types than a bad file.
                log.debug("The GPU decoder refused %d files: %s", count, error)
                self._disable_if_broken(device)
        if not self.enabled or count == 1:
            return [upload(on_cpu(part), device)]
        middle = part.start + count // 2
        halves = slice(part.start, middle), slice(middle, part.stop)
        return [image for half in halves for image in self._images(files, half, device, on_cpu)]

    def _disable_if_broken(self, device: torch.device) -> None:
        """Tell a broken decoder from a bad file, by decoding a file that is known to be good."""
        good = torch.frombuffer(bytearray(encode_jpeg(np.zeros((64, 64, 3), np.uint8), 90)), dtype=torch.uint8)
        with self._lock:
            if not self.enabled:
                return
            try:
                decode_batch([good], device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self.enabled = False
                log.warning(
                    "The GPU's JPEG decoder does not work, so the CPU decodes all images, which is slower. "
                    "Set data.gpu_share=0 to skip it. The cause: %s",
                    str(error).strip().partition("\n")[0] or type(error).__name__,
                )


DECODER = Decoder()


@functools.cache
def _idle_streams(device: torch.device) -> SimpleQueue[torch.cuda.Stream]:
    streams: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
    for _ in range(_STREAMS):
        streams.put(side_stream(device))
    return streams


@contextmanager
def _idle_stream(device: torch.device) -> Iterator[None]:
    """Borrow a stream with no work pending, and leave it so.

    torchvision allocates its output on the current stream but writes it from another, without waiting. On a busy
    stream it could be given memory that Python has freed but that a queued kernel has yet to read.
    """
    if device.type != "cuda":
        yield
        return
    streams = _idle_streams(device)
    stream = streams.get()
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        try:
            done = torch.cuda.Event(blocking=True)  # sleeps, where the default would spin on a core
            done.record(stream)
            done.synchronize()
        finally:
            streams.put(stream)
