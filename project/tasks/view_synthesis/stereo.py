"""Real stereo pairs, on which the right view is synthesised from the left."""

import os
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from project.data.decode import read_image
from project.data.fingerprints import Fingerprints, fingerprint
from project.data.samples import Batch, Request, Samples
from project.data.scan import IMAGE_ENDINGS, ending, scan, subfolders
from project.data.splits import Identities
from project.data.threads import stream_map
from project.errors import UserError
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering.camera import FOCAL

_PARTS = ("left", "right", maps.STEREO_MAP)
_LONGEST = 1024  # pixels; larger pairs are scored shrunk
_PNG_UNITS = 256  # to a pixel


def holds_stereo(root: Path) -> bool:
    """Whether `root` or a folder directly in it has a `disparity_left` file."""
    folders = [root, *(root / name for name in subfolders(root))]
    return any(name.lower().startswith(f"{maps.STEREO_MAP}.") for folder in folders for name in os.listdir(folder))


@dataclass
class StereoPairs(Samples):
    """Pairs differ in size, so a batch is a list of `pairs`, each of tensors with a first axis of 1."""

    scenes: list[tuple[Path, ...]]  # the files of `_PARTS`
    images: Fingerprints  # of the left views

    @classmethod
    def of(cls, root: Path) -> "StereoPairs":
        scenes: dict[Path, dict[str, Path]] = {}
        for path in (root / name for name in scan(root, IMAGE_ENDINGS | maps.MAP_ENDINGS)):
            if path.stem.lower() in _PARTS:
                scenes.setdefault(path.parent, {})[path.stem.lower()] = path
        for folder, files in scenes.items():
            if lacking := [part for part in _PARTS if part not in files]:
                raise UserError(f"The stereo pair {folder} has no {lacking[0]}.png. Add it, or remove the folder.")
        found = [tuple(files[part] for part in _PARTS) for files in scenes.values()]
        hashes = stream_map(lambda files: fingerprint(*[read_image(files[0])] * 2), found)
        return cls(found, Fingerprints(*np.array(list(hashes), np.uint64).T))

    def identities(self) -> Identities:
        return Identities(self.images, self.name)

    def only(self, kept: np.ndarray) -> "StereoPairs":
        return StereoPairs(list(compress(self.scenes, kept)), self.images.only(kept))

    def usable(self, training: bool, problems: dict[str, str]) -> "StereoPairs":
        for _ in stream_map(self._pair, range(len(self))):
            pass  # a bad file should stop a run before it trains
        return self

    def positional_hold_out(self, settings: dict[str, Any]) -> None:
        """No run of format 1 trained on stereo pairs."""

    def __len__(self) -> int:
        return len(self.scenes)

    def name(self, index: int) -> str:
        return str(self.scenes[index][0].parent)

    @property
    def threaded(self) -> bool:
        return True

    def load(self, request: Request) -> Batch:
        return {"pairs": request.map(self._pair)}

    def _pair(self, index: int) -> dict[str, torch.Tensor]:
        *views, file = self.scenes[index]
        left, right = map(read_image, views)
        try:
            shifts = maps.to_disparity(maps.read_values(file))
            if ending(file.name) not in (".npy", ".pfm"):
                if shifts.max() < _PNG_UNITS:
                    raise maps.MapError(f"all under one pixel; save 16 bits with {_PNG_UNITS} units to a pixel")
                shifts /= _PNG_UNITS
        except (maps.MapError, OSError) as error:
            raise UserError(f"Cannot use {file}: {error}.") from error
        if not left.shape[:2] == right.shape[:2] == shifts.shape:
            raise UserError(f"The three files in {file.parent} differ in size. Give rectified views and their map.")
        size, largest = maps.shrunk_size(left.shape, _LONGEST / max(left.shape)), float(shifts.max())
        source, target = (torch.from_numpy(maps.resized(view, size)).permute(2, 0, 1) / 255 for view in (left, right))
        pose = torch.eye(4)
        pose[0, 3] = -largest / (FOCAL * left.shape[1])
        measured = maps.subsampled(shifts / largest, size)
        pair = {"source": source, "target": target, "pose": pose, "measured": torch.from_numpy(measured)[None]}
        pair["source_disparity"] = torch.from_numpy(maps.sharpened(maps.resized(shifts / largest, size)))[None]
        return {name: part[None] for name, part in pair.items()}
