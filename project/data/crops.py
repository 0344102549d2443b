"""From a pack to a batch of square uint8 views, with the work shared between CPU threads and the GPU."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from project.data import seeding
from project.data.decode import Kind, decode_reduced
from project.data.kernels import compiled
from project.data.loader import upload
from project.data.pack import Pack
from project.data.resample import filters, resample, tap_count
from project.data.samples import VALIDATION_EPOCH, Batch, Request
from project.data.threads import start_map
from project.data.windows import cut, reduced, reduction, shrinkage

log = logging.getLogger(__name__)

# The kernel's cost grows with the square of the shrinkage, and uncompiled it only pays without any.
_MOST_SHRINKAGE = {True: 3, False: 1}
_GPU_PIXELS = (64 * 64, 4_000_000)  # smaller images are all overhead, and larger ones would crowd the device
_RESIDENT_SHARE = 0.1  # of the device's memory

# Encoded bytes come straight from the read-only map, and the decoder does not write to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)
warnings.filterwarnings("ignore", "The image decoding and encoding capabilities of TorchVision")


class Crops:
    """Cuts windows out of a pack's images.

    On a CPU, threads decode and cut. On a GPU, a small set is uploaded once and cut there. Of a larger one, the GPU
    decodes and cuts `gpu_share` of the JPEGs, while threads do the rest. The decoders' pixels differ slightly, so
    the row picks the decoder, never the load. For training, a JPEG far larger than its views is decoded smaller.
    """

    def __init__(self, pack: Pack, gpu_share: float = 0.7) -> None:
        self.pack, self.gpu_share = pack, gpu_share
        self._resident: torch.Tensor | None = None

    def load(self, rows: np.ndarray, windows: np.ndarray, size: int, request: Request) -> Batch:
        """Start on the views (N, size, size, 3) of `windows[i]` in image `rows[i]`; `finish` completes them."""
        resident = self._stays_resident(request.device)
        on_device = np.full(len(rows), resident) | self._gpu_decodes(rows, request.device)
        on_device &= shrinkage(windows) <= _MOST_SHRINKAGE[request.compiled]
        host, device = np.flatnonzero(~on_device), np.flatnonzero(on_device)
        views, wait = self._cut_on_host(rows[host], windows[host], size, request)
        staged: Batch = {"views": views}
        if len(device):
            buffer, layouts = (self._resident_images if resident else self._decode_on_device)(rows[device], request)
            boxes, strides = (upload(torch.from_numpy(array), request.device) for array in (windows[device], layouts))
            staged["kernel"] = [buffer, *filters(boxes, strides, size, tap_count(shrinkage(windows[device]).max()))]
            staged["order"] = torch.from_numpy(np.argsort(np.concatenate([host, device])))
        wait()
        return staged

    @staticmethod
    def finish(staged: Batch, request: Request) -> torch.Tensor:
        """The views as uint8 (N, 3, size, size), in channels-last memory."""
        views = staged["views"]
        if "kernel" in staged:
            if request.compiled:
                for tensor in staged["kernel"]:
                    torch._dynamo.maybe_mark_dynamic(tensor, 0)
            rest = compiled(resample, request.compiled)(*staged["kernel"])
            views = torch.cat([views, rest])[staged["order"]] if len(views) else rest
        return views.permute(0, 3, 1, 2)

    def _cut_on_host(
        self, rows: np.ndarray, windows: np.ndarray, size: int, request: Request
    ) -> tuple[torch.Tensor, Callable[[], Any]]:
        views = torch.empty((len(rows), size, size, 3), dtype=torch.uint8, pin_memory=request.device.type == "cuda")
        target = views.numpy()
        places: dict[int, list[int]] = {}
        for place, row in enumerate(rows.tolist()):
            places.setdefault(row, []).append(place)

        # Validation sees the pixels that `predict` does.
        reducible = (shrinkage(windows) >= 4) & (request.epoch != VALIDATION_EPOCH and not self.pack.kept)

        def cut_all(row: int) -> None:
            own, pack = windows[places[row]], self.pack
            factor = reduction(own) if reducible[places[row][0]] and pack.kind[row] == Kind.BASELINE_JPEG else 1
            image = decode_reduced(pack.encoded(row), factor, pack.orientation[row]) if factor > 1 else None
            image, own = (pack.image(row), own) if image is None else (image, reduced(own, factor))
            for place, window in zip(places[row], own, strict=True):
                target[place] = cut(image, window, size)

        # For tiny images that need no decoding, threads would only fight over the interpreter.
        tiny = self.pack.kept and size <= 64
        return views, start_map(cut_all, list(places), 1 if tiny else request.threads)

    def _stays_resident(self, device: torch.device) -> bool:
        return self.pack.kept and self.pack.starts[-1] <= _RESIDENT_SHARE * device_memory(device)

    def _gpu_decodes(self, rows: np.ndarray, device: torch.device) -> np.ndarray:
        pack = self.pack
        if pack.kept or not device_memory(device):
            return np.zeros(len(rows), bool)
        pixels = pack.height[rows].astype(np.int64) * pack.width[rows]
        plain = (pack.kind[rows] == Kind.BASELINE_JPEG) & (pack.orientation[rows] == 1)
        picked = seeding.uniform(0, rows, 1)[:, 0] < self.gpu_share
        return plain & picked & (pixels >= _GPU_PIXELS[0]) & (pixels <= _GPU_PIXELS[1])

    def _resident_images(self, rows: np.ndarray, request: Request) -> tuple[torch.Tensor, np.ndarray]:
        pack = self.pack
        if self._resident is None:
            self._resident = torch.from_numpy(pack.decode_all(request.threads)).to(request.device)
        ones = np.ones(len(rows), np.int64)
        return self._resident, np.stack([pack.starts[rows], 3 * pack.width[rows], 3 * ones, ones], axis=1)

    def _decode_on_device(self, rows: np.ndarray, request: Request) -> tuple[torch.Tensor, np.ndarray]:
        distinct, place = np.unique(rows, return_inverse=True)
        planes = self._planes(distinct.tolist(), request.device)
        width = self.pack.width[distinct].astype(np.int64)
        area = self.pack.height[distinct] * width
        layouts = np.stack([3 * (area.cumsum() - area), width, np.ones_like(width), area], axis=1)
        return torch.cat([image.reshape(-1) for image in planes]), layouts[place]

    def _planes(self, rows: list[int], device: torch.device) -> list[torch.Tensor]:
        """Planar (3, H, W) images. The decoder refuses a whole list for one file, which halving then finds."""
        try:
            return decode_jpegs([torch.from_numpy(self.pack.encoded(row)) for row in rows], device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            if len(rows) > 1:
                return self._planes(rows[: len(rows) // 2], device) + self._planes(rows[len(rows) // 2 :], device)
            log.debug("The GPU decoder refused %s", self.pack.path(rows[0]))
            return [upload(torch.from_numpy(self.pack.image(rows[0])), device).permute(2, 0, 1)]


def device_memory(device: torch.device) -> int:
    """Bytes of memory on a device that can decode and cut, else 0."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def decode_jpegs(files: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    from torchvision.io import ImageReadMode, decode_jpeg

    return decode_jpeg(files, ImageReadMode.RGB, device=device)
