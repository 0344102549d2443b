"""From a pack to a batch of uint8 views, with the work shared between CPU threads and the GPU."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from project.data import seeding
from project.data.decode import Kind, decode_reduced
from project.data.formats import gpu_jpeg
from project.data.samples import VALIDATION_EPOCH, Batch, Deferred, Request
from project.data.store.pack import Pack
from project.data.threads import start_map
from project.data.transforms.kernels import compiled
from project.data.transforms.resample import crop, tap_counts
from project.data.windows import RESIZED, Interpolation, Size, cut, reduced, reduction, shrinkage, sides

# The kernel's cost grows with the square of the shrinkage, and uncompiled it only pays without any.
_MAX_SHRINKAGE_COMPILED, _MAX_SHRINKAGE_EAGER = 3, 1
_GPU_PIXELS = (64 * 64, 4_000_000)  # smaller images are all overhead, and larger ones would crowd the device
_RESIDENT_SHARE = 0.1  # of the device's memory


class Crops:
    """Cuts windows out of a pack's images.

    On a CPU, threads decode and cut. On a GPU, a small set is uploaded once and cut there. Of a larger one, the GPU
    decodes and cuts `gpu_share` of the JPEGs, while threads do the rest. Decoders differ by a few grey levels, so
    each image always uses the same one. For training, a JPEG far larger than its views is decoded smaller.
    """

    def __init__(self, pack: Pack, gpu_share: float = 0.7, interpolation: Interpolation = "bilinear") -> None:
        self.pack, self.gpu_share, self.interpolation = pack, gpu_share, interpolation
        self._resident: torch.Tensor | None = None

    def load(self, rows: np.ndarray, windows: np.ndarray, size: Size, request: Request) -> Batch | Deferred:
        """Start on the views (N, H, W, 3) of `windows[i]` in image `rows[i]`; `finish` completes them."""
        resident = self._stays_resident(request.device)
        on_device = np.full(len(rows), resident) | self._gpu_decodes(rows, request.device)
        on_device &= shrinkage(windows) <= (_MAX_SHRINKAGE_COMPILED if request.compiled else _MAX_SHRINKAGE_EAGER)
        # The device's kernel is bilinear, and makes square views without padding.
        height, width = sides(size)
        on_device &= (height == width and self.interpolation == "bilinear") & (windows[:, RESIZED].min(1) >= height)
        host, device = np.flatnonzero(~on_device), np.flatnonzero(on_device)
        # For tiny images that need no decoding, threads would only fight over the interpreter.
        threads = 1 if self.pack.kept and max(height, width) <= 64 else request.threads
        views, wait = self._cut_on_host(rows[host], windows[host], size, request, threads)
        staged: Batch = {"views": views}
        if not len(device) and threads <= 1:
            wait()
            return staged
        if len(device):
            buffer, layouts = (self._resident_images if resident else self._decode_on_device)(rows[device], request)
            staged["tables"], positions = _tables_by_taps(windows[device], layouts)
            order = np.empty(len(rows), np.int64)
            order[host], order[device] = np.arange(len(host)), len(host) + positions
            staged["order"] = torch.from_numpy(order)

        def complete() -> Batch:
            decoded = {"buffer": buffer()} if len(device) else {}
            wait()
            return staged | decoded

        return Deferred(complete)

    @staticmethod
    def finish(staged: Batch, request: Request) -> torch.Tensor:
        """The views as uint8 (N, 3, H, W), in channels-last memory."""
        views = staged["views"]
        if "buffer" in staged:
            buffer, tables, kernel = staged["buffer"], staged["tables"], compiled(crop, request.compiled)
            # Training and validation would otherwise each compile their own graphs.
            with torch.inference_mode(False), torch.no_grad():
                pixels = torch.arange(views.shape[1], device=views.device)
                if request.compiled:
                    for tensor in (buffer, pixels, *tables.values()):
                        torch._dynamo.maybe_mark_dynamic(tensor, 0)
                parts = [kernel(buffer, table, pixels, taps) for taps, table in tables.items()]
            views = torch.cat([views, *parts])[staged["order"]]
        return views.permute(0, 3, 1, 2)

    def _cut_on_host(
        self, rows: np.ndarray, windows: np.ndarray, size: Size, request: Request, threads: int
    ) -> tuple[torch.Tensor, Callable[[], Any]]:
        views = torch.empty((len(rows), *sides(size), 3), dtype=torch.uint8, pin_memory=request.device.type == "cuda")
        target = views.numpy()
        slots: dict[int, list[int]] = {}
        for slot, row in enumerate(rows.tolist()):
            slots.setdefault(row, []).append(slot)

        # Validation sees the pixels that `predict` does.
        reducible = (shrinkage(windows) >= 4) & (request.epoch != VALIDATION_EPOCH and not self.pack.kept)

        def cut_all(row: int) -> None:
            row_windows, pack = windows[slots[row]], self.pack
            factor = reduction(row_windows) if reducible[slots[row][0]] and pack.kind[row] == Kind.BASELINE_JPEG else 1
            image = decode_reduced(pack.encoded(row), factor, int(pack.orientation[row])) if factor > 1 else None
            image, row_windows = (
                (pack.image(row), row_windows) if image is None else (image, reduced(row_windows, factor))
            )
            for slot, window in zip(slots[row], row_windows, strict=True):
                target[slot] = cut(image, window, size, self.interpolation)

        return views, start_map(cut_all, list(slots), threads)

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

    def _resident_images(self, rows: np.ndarray, request: Request) -> tuple[Callable[[], torch.Tensor], np.ndarray]:
        """The call that returns the buffer of images on the device, and each row's layout in it."""
        pack = self.pack
        if self._resident is None:
            self._resident = torch.from_numpy(pack.decode_all(request.threads)).to(request.device)
        buffer, ones = self._resident, np.ones(len(rows), np.int64)
        return lambda: buffer, np.stack([pack.starts[rows], 3 * pack.width[rows], 3 * ones, ones], axis=1)

    def _decode_on_device(self, rows: np.ndarray, request: Request) -> tuple[Callable[[], torch.Tensor], np.ndarray]:
        """The call that decodes the images into one buffer on the device, and each row's layout in it."""
        pack = self.pack
        distinct, inverse = np.unique(rows, return_inverse=True)
        width = pack.width[distinct].astype(np.int64)
        area = pack.height[distinct] * width
        layouts = np.stack([3 * (area.cumsum() - area), width, np.ones_like(width), area], axis=1)

        def planar(row: int) -> np.ndarray:
            return pack.image(row).transpose(2, 0, 1).ravel()

        # These images are still cut on the device, so pixels do not depend on when a broken decoder was noticed.
        def on_cpu(part: slice) -> torch.Tensor:
            return torch.from_numpy(np.concatenate(start_map(planar, distinct[part].tolist(), request.threads)()))

        def decode() -> torch.Tensor:
            return gpu_jpeg.DECODER.decode(pack.encoded_tensors(distinct, request.threads), request.device, on_cpu)

        return decode, layouts[inverse]


def _tables_by_taps(windows: np.ndarray, layouts: np.ndarray) -> tuple[dict[int, torch.Tensor], np.ndarray]:
    """A table for `crop` for each filter length, and the position of each window in the tables laid end to end.

    A strongly shrunk image then costs its own view more taps, and not the whole batch.
    """
    table, counts = np.concatenate([windows, layouts], axis=1), tap_counts(shrinkage(windows))
    tables, positions, start = {}, np.empty(len(windows), np.int64), 0
    for taps in np.unique(counts).tolist():
        members = np.flatnonzero(counts == taps)
        positions[members] = start + np.arange(len(members))
        # A single row is repeated, because torch compiles a separate graph for a dimension of 1.
        tables[taps] = torch.from_numpy(table[members if len(members) > 1 else members.repeat(2)])
        start += len(tables[taps])
    return tables, positions


def device_memory(device: torch.device) -> int:
    """Bytes of memory on a device that can decode and cut, else 0."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
