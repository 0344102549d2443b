"""The features of a frozen network, computed once and kept in the cache for later epochs, runs and sweeps."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from project.data.loader import Loader
from project.data.samples import VALIDATION_EPOCH, Batch, Request, Samples
from project.data.store.cache import cached, make_room
from project.engine.devices import default_precision
from project.resources import cores

log = logging.getLogger(__name__)

_FILE = "features.npy"
_BATCH = {"cpu": 16, "cuda": 128, "mps": 32}


def cached_features(
    network: nn.Module,
    encode: Callable[[Batch], torch.Tensor],
    samples: Samples,
    key: object,
    epochs: Sequence[int] = (VALIDATION_EPOCH,),
    seed: int = 0,
    what: str = "images",
) -> np.ndarray:
    """`encode(batch)` of every sample, as a read-only float16 map of shape (len(epochs), len(samples), ...).

    network: the frozen part that `encode` runs, on the device that it is on. Its weights are part of the key.
    key: all else that the features depend on, as plain values: the images' digests (see `images_key`), their views.
    epochs: the samples are loaded as in each of these epochs of a run with `seed`, which gives augmented views.
    what: the samples' name in the log.

    Features are computed in fixed batches, at the device's fast precision. So they are the same after a resume and
    on any number of ranks. Each machine computes its own: one rank does it, while the others wait.
    """
    device = next(network.parameters()).device
    fast = default_precision(device.type) == "bf16-mixed"

    def compute(folder: Path) -> None:
        features, size = None, _BATCH.get(device.type, 16)
        starts = [(view, start) for view in range(len(epochs)) for start in range(0, len(samples), size)]
        template = Request(np.arange(0), seed, threads=cores(), device=device)
        requests = [
            replace(template, indices=np.arange(start, min(start + size, len(samples))), epoch=epochs[view])
            for view, start in starts
        ]
        loader = Loader(samples, lambda: requests, len(requests), 0 if device.type == "cpu" else cores())
        modes = {module: module.training for module in network.modules()}
        log.info(f"Computing the frozen features of {len(samples) * len(epochs):,} {what}, once.")
        network.eval()
        try:
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=fast):
                for (view, start), batch in zip(starts, tqdm(loader, leave=False, delay=2, disable=None), strict=True):
                    part = encode(batch).float().clamp(-6e4, 6e4).half().cpu().numpy()
                    if features is None:
                        shape = (len(epochs), len(samples), *part.shape[1:])
                        make_room(2 * int(np.prod(shape)), "the frozen features")
                        features = np.lib.format.open_memmap(folder / _FILE, "w+", np.float16, shape)
                    features[view, start : start + len(part)] = part
        finally:
            loader.close()
            for module, mode in modes.items():
                module.training = mode
        assert features is not None
        features.flush()

    identity = (_weights_digest(network), key, tuple(epochs), seed, device.type, fast)
    return np.load(cached("features", identity, 0, compute) / _FILE, mmap_mode="r")


def images_key(digests: np.ndarray) -> str:
    """For `cached_features`' key: the samples' images in order, from `Pack.fingerprints(rows).digest`."""
    return hashlib.sha256(digests.tobytes()).hexdigest()


def _weights_digest(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in network.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()
