"""Estimating disparity with a Hugging Face depth model."""

import functools
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from project.data.decode import Kind, inspect
from project.data.scan import scan
from project.data.store.cache import digest, growing_entry, make_room
from project.data.store.pack import Pack
from project.data.threads import stream_map
from project.engine.backbones import download_error, quiet_transformers
from project.errors import UserError
from project.files import atomic
from project.tasks.view_synthesis.disparity import maps

log = logging.getLogger(__name__)

DEFAULT_ESTIMATOR = "depth-anything/Depth-Anything-V2-Small-hf"
ADAMPI_ESTIMATOR = "Intel/dpt-large"
_GIVEN_PIXELS = 2**20  # more than depth models look at
_KEPT_PIXELS = 2**18
_METRIC_TYPES = ("zoedepth", "glpn", "depth_pro", "prompt_depth_anything", "tipsv2_dpt")
_RELATIVE_TYPES = ("dpt", "depth_anything")


@dataclass
class Estimator:
    """`name` is a model on the hub or a folder. `depth` says whether it gives depth; by default its config does."""

    name: str = DEFAULT_ESTIMATOR
    depth: bool | None = None
    device: torch.device | str = "cpu"

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """The disparity of a uint8 photo (H, W, 3), in 0..1, at up to a megapixel."""
        pipeline = _pipeline(self.name, str(self.device))
        depth = gives_depth(pipeline.model.config) if self.depth is None else self.depth
        with torch.autocast(pipeline.device.type, enabled=False):
            values = pipeline(Image.fromarray(_within(image, _GIVEN_PIXELS)))["predicted_depth"].float().cpu().numpy()
        try:
            return maps.normalised(maps.to_disparity(maps.one_channel(values), depth))
        except maps.MapError as error:
            raise UserError(f"The estimate of {self.name} is {error}. Choose another depth model.") from error

    @property
    def version(self) -> str | None:
        """It changes when the files of a model in a folder do."""
        if not os.path.isdir(self.name):
            return None
        return scan(Path(self.name), {".json", ".safetensors", ".bin"}, quiet=True).fingerprint

    def cached(self, pack: Pack, rows: list[int]) -> list[Path]:
        """The files of these photos' estimates. Each is saved when made, so a kill or a new photo repeats none.

        They go by the photos' pixels, so neither does renaming or moving them.
        """
        if not rows:
            return []
        source = Path(self.name).absolute() if os.path.isdir(self.name) else None
        folder = growing_entry("disparity", (str(source or self.name), self.depth), self.version, source)
        columns = (*pack.fingerprints(np.array(rows)), pack.orientation[rows], pack.height[rows])
        files = [folder / f"{digest(key)}.png" for key in zip(*(column.tolist() for column in columns), strict=True)]
        missing = {file: row for row, file in zip(rows, files, strict=True) if not _is_whole(file)}
        if missing:
            make_room(2 * _KEPT_PIXELS * len(missing), "the estimated disparity")
            log.info("Estimating the disparity of %s photos with %s, once.", f"{len(missing):,}", self.name)
            images = zip(missing, stream_map(pack.image, missing.values()), strict=True)
            for file, image in tqdm(
                images, "Estimating", len(missing), leave=False, unit="photo", delay=1, disable=None
            ):
                with atomic(file) as partial:
                    partial.write_bytes(maps.encode(_within(self(image), _KEPT_PIXELS)))
            release()
        return files


def gives_depth(config: Any) -> bool:
    """Models of relative depth give disparity, and metric ones give depth."""
    backbone = getattr(getattr(config, "backbone_config", None), "model_type", None)
    metric = config.model_type in _METRIC_TYPES or getattr(config, "depth_estimation_type", None) == "metric"
    if not metric and config.model_type not in _RELATIVE_TYPES:
        raise UserError(
            f"It is not known whether a {config.model_type} model gives depth or disparity. Set data.estimator_depth "
            "to true or false; in predict, add --estimator-depth or --no-estimator-depth."
        )
    return metric or (config.model_type, backbone) == ("dpt", "dinov2")


def release() -> None:
    """Let go of the depth model's memory."""
    _pipeline.cache_clear()


@functools.lru_cache(1)
def _pipeline(name: str, device: str) -> Any:
    try:
        transformers = quiet_transformers()
    except UserError as error:
        raise UserError(f"A photo has no disparity map: give one, or have it estimated. {error}") from error
    try:
        with torch.inference_mode(False), torch.random.fork_rng([]):
            return transformers.pipeline("depth-estimation", name, device=device, trust_remote_code=False)
    except OSError as error:
        others = "Or give disparity maps, or name another depth model with data.estimator or --estimator."
        raise download_error(name, error, others) from error
    except ValueError as error:
        raise UserError(f"{name} is not a depth model that transformers knows. Try {DEFAULT_ESTIMATOR}.") from error


def _within(image: np.ndarray, pixels: int) -> np.ndarray:
    return maps.resized(image, maps.shrunk_size(image.shape, (pixels / image.shape[0] / image.shape[1]) ** 0.5))


def _is_whole(file: Path) -> bool:
    return file.exists() and inspect(file.read_bytes()).kind != Kind.UNREADABLE
