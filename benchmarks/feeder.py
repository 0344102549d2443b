"""The feeder's work on the host, without a GPU: python -m benchmarks.feeder FOLDER_OF_JPEGS

Classification batches take the GPU's route, with decoders that only sleep and kernels that do nothing. `limit` is the
rate that the sleeping alone allows. CPU time is what the feeder itself costs, nearly all of it in the interpreter.
"""

import argparse
import os
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from project.data.loader import Loader
from project.data.samples import Batch, Request
from project.data.store.pack import Pack
from project.data.store.packing import Item, Source
from project.data.transforms import crops
from project.engine.devices import reuse_freed_memory
from project.tasks.imagenet.samples import Augmentation, TrainingViews

BATCH, SIZE, IMAGES, BATCHES_PER_EPOCH, EPOCHS = 256, 224, 2048, 50, 4
# Images a second of nvJPEG and of one OpenCV thread, measured on an H100 with 16 cores.
DECODERS = {"original files": (10_800, 4_200 / 16), "packed": (16_200, 10_200 / 16), "instant": (np.inf, np.inf)}


class HostOnly(TrainingViews):
    def finish(self, batch: Batch, request: Request) -> Batch:
        """Keep one pixel of each view, since joining the views is the device's work."""
        batch["crops"]["views"] = batch["crops"]["views"][:, :1, :1]
        return super().finish(batch, request)


def repeated(folder: Path) -> Pack:
    """A pack of `IMAGES` rows that goes through the folder's JPEGs again and again."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise SystemExit(f"{folder} has no JPEG files.")
    paths = [files[row % len(files)] for row in range(IMAGES)]
    items = [Item(f"{row}.jpg", path.read_bytes) for row, path in enumerate(paths)]
    return Pack.of(
        Source(folder, "repeated", IMAGES, sum(path.stat().st_size for path in paths), IMAGES, lambda: items)
    )


@contextmanager
def stand_ins(gpu_rate: float, thread_rate: float) -> Iterator[dict[str, list[int]]]:
    """Replace decoders and kernels. Yields the number of images in each call of each decoder."""
    calls: dict[str, list[int]] = {"gpu": [], "cpu": []}
    view, one_decoder = np.zeros((SIZE, SIZE, 3), np.uint8), threading.Lock()
    busy_until = 0.0

    def on_gpu(files: list[torch.Tensor], *_: Any, **__: Any) -> list[torch.Tensor]:
        nonlocal busy_until
        calls["gpu"].append(len(files))
        with one_decoder:  # torchvision has one decoder, and calls queue for it without the interpreter lock
            done = busy_until = max(busy_until, time.perf_counter()) + len(files) / gpu_rate
        time.sleep(max(0, done - time.perf_counter()))
        return list(torch.empty(len(files), 3, 1, 1, dtype=torch.uint8).unbind())

    def on_cpu(*_: Any) -> np.ndarray:
        calls["cpu"].append(1)
        time.sleep(1 / thread_rate)
        return view

    def kernel(buffer: torch.Tensor, table: torch.Tensor, *_: Any) -> torch.Tensor:
        return torch.empty(len(table), 1, 1, 3, dtype=torch.uint8)

    with (
        patch("torchvision.io.decode_jpeg", on_gpu),
        patch.object(Pack, "image", on_cpu),
        patch.multiple(
            crops,
            device_memory=lambda device: 80 * 2**30,
            decode_reduced=on_cpu,
            cut=lambda *_: view,
            compiled=lambda *_: kernel,
        ),
    ):
        yield calls


def cpu_seconds() -> Counter[str]:
    """CPU time so far, by kind of thread."""
    seconds: Counter[str] = Counter()
    for thread in threading.enumerate():
        if thread.name.startswith(("quintet", "MainThread")):
            kind = thread.name.partition("_")[0].removeprefix("quintet-").replace("MainThread", "training")
            seconds[kind] += time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
    return seconds


def make_loader(pack: Pack, threads: int, gpu_share: float) -> Loader:
    settings = Augmentation(0.08, None, 0.5, None, 0, 0, 0, 0, 0, None, (0, 0), None)
    samples = HostOnly(crops.Crops(pack, gpu_share), np.arange(IMAGES), np.arange(IMAGES), SIZE, SIZE, settings)
    rng, template = np.random.default_rng(0), Request(np.arange(0), threads=threads, compiled=True)
    plans = [
        [
            replace(template, indices=rng.choice(IMAGES, BATCH, replace=False), epoch=epoch, batch=batch)
            for batch in range(BATCHES_PER_EPOCH)
        ]
        for epoch in range(EPOCHS)
    ] + [[]]
    return Loader(samples, iter(plans).__next__, BATCHES_PER_EPOCH, threads, lambda last: plans[last.epoch + 1])


def step(milliseconds: float) -> None:
    """Stand in for the training thread, which competes for the interpreter lock between its calls into torch."""
    end, value = time.thread_time() + milliseconds / 1000, torch.zeros(())
    while time.thread_time() < end:
        value += sum(range(5000))


def measure(pack: Pack, name: str, threads: int, gpu_share: float, step_ms: float) -> None:
    (gpu_rate, thread_rate), batches = DECODERS[name], EPOCHS * BATCHES_PER_EPOCH
    with stand_ins(gpu_rate, thread_rate) as calls:
        loader = make_loader(pack, threads, gpu_share)
        before, cpu, start = cpu_seconds(), time.process_time(), time.perf_counter()
        for _ in range(EPOCHS):
            for _ in loader:
                step(step_ms)
        seconds, cpu, by_thread = time.perf_counter() - start, time.process_time() - cpu, cpu_seconds() - before
        loader.close()
    asleep = max(sum(calls["gpu"]) / gpu_rate, sum(calls["cpu"]) / thread_rate / threads)
    limit = f" (limit {batches * BATCH / asleep:,.0f})" if asleep else ""
    parts = ", ".join(f"{kind} {1000 * value / batches:.1f}" for kind, value in sorted(by_thread.items()))
    print(
        f"{name}: {batches * BATCH / seconds:,.0f} images/s{limit}; a batch takes {1000 * seconds / batches:.1f} ms, "
        f"and {1000 * cpu / batches:.1f} ms of CPU time ({parts})",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=14, help="decoding threads; a GPU with 16 cores gets 14")
    parser.add_argument("--gpu-share", type=float, default=0.7)
    parser.add_argument("--step-ms", type=float, default=0, help="Python time of the training thread for each batch")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    reuse_freed_memory()  # as the allocator of pinned memory does
    with tempfile.TemporaryDirectory() as cache:
        os.environ["QUINTET_CACHE"] = cache
        pack = repeated(arguments.folder.absolute())
        for name in DECODERS:
            for _ in range(arguments.repeats):
                measure(pack, name, arguments.threads, arguments.gpu_share, arguments.step_ms)


if __name__ == "__main__":
    main()
