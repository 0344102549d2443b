"""The samples of SimCLR: two random views of an image or a pair of frames, and its plain central view."""

from dataclasses import dataclass

import numpy as np
import torch

from project.data.samples import Batch, Request, Samples
from project.data.transforms import colour
from project.data.transforms.crops import Crops
from project.data.transforms.kernels import per_image
from project.data.transforms.pipelines import Pipeline
from project.data.windows import RANDOM_DRAWS, centre_windows, random_windows

JITTER_CHANCE, GREY_CHANCE = 0.8, 0.2


@dataclass
class Augmentation:
    size: int
    min_area: float
    jitter: float
    blur: float
    frame: tuple[int, int] | None
    pipeline: Pipeline | None  # the user's, which replaces all of the above but the size


@dataclass
class Views(Samples):
    """Batches have `views` (2N, 3, S, S): all first views, then all second ones; and `image` (N, 3, S, S); as asked.

    `pairs` (N, 2) holds the pack rows that each sample's two views come from. A label is -1 where there is none.
    """

    crops: Crops
    pairs: np.ndarray
    labels: np.ndarray
    augmentation: Augmentation
    random: bool = True
    plain: bool = False

    @property
    def threaded(self) -> bool:
        return not (self.random and self.augmentation.pipeline)

    def __len__(self) -> int:
        return len(self.pairs)

    def load(self, request: Request) -> Batch:
        settings, pack = self.augmentation, self.crops.pack
        pairs = self.pairs[request.indices]
        batch: Batch = {"label": torch.from_numpy(self.labels[request.indices])}
        rows, windows = [], []
        if self.plain:
            rows.append(pairs[:, 0])
            windows.append(centre_windows(*pack.sizes(rows[-1]), settings.size, frame=settings.frame))
        if self.random and settings.pipeline:
            views = [
                settings.pipeline.views(pack, pairs[:, view], settings.size, request, str(view)) for view in (0, 1)
            ]
            batch["views"] = torch.from_numpy(np.concatenate(views)).permute(0, 3, 1, 2)
        elif self.random:
            draws = np.concatenate([request.uniform(f"view {view}", RANDOM_DRAWS + colour.DRAWS) for view in (0, 1)])
            crop, tint = np.split(draws, [RANDOM_DRAWS], axis=1)
            rows.append(pairs.T.ravel())
            windows.append(
                random_windows(*pack.sizes(rows[-1]), settings.size, crop, settings.min_area, frame=settings.frame)
            )
            batch["tint"] = colour.random_distortions(tint, settings.jitter, JITTER_CHANCE, GREY_CHANCE, settings.blur)
        if rows:
            batch["crops"] = self.crops.load(np.concatenate(rows), np.concatenate(windows), settings.size, request)
        return batch

    def finish(self, batch: Batch, request: Request) -> Batch:
        if "crops" in batch:
            crops, plain = Crops.finish(batch.pop("crops"), request), len(request.indices) * self.plain
            if self.plain:
                batch["image"] = crops[:plain]
            if "tint" in batch:
                taps = colour.blur_taps(self.augmentation.size) if self.augmentation.blur else 0
                batch["views"] = per_image(
                    colour.distort, crops[plain:], batch.pop("tint"), taps, compile=request.compiled
                )
        return batch
