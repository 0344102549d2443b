"""The samples of SimCLR: two random views of an image or a pair of frames, and its plain central view."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from project.data.framing import Framing
from project.data.samples import Batch, Request, Samples
from project.data.transforms import colour
from project.data.transforms.crops import Crops
from project.data.transforms.kernels import per_image
from project.data.transforms.pipelines import Pipeline
from project.data.windows import RANDOM_DRAWS, centre_windows, random_windows

JITTER_CHANCE, GREY_CHANCE = 0.8, 0.2
LOCAL_AREAS = 0.05, 0.3


@dataclass
class Augmentation:
    size: int
    min_area: float
    jitter: float
    blur: float
    frame: tuple[int, int] | None
    pipeline: Pipeline | None  # the user's, which replaces all of the above but the size
    grey: float = GREY_CHANCE


class ViewCounts(NamedTuple):
    """How many random views an image gives: full-sized ones, and DINO's small crops."""

    full: int = 2
    local: int = 0


def local_size(size: int) -> int:
    return max(round(size * 3 / 7), min(size, 16))


@dataclass
class Views(Samples):
    """Batches have `views` (2N, 3, S, S): all first views, then all second ones; and `image` (N, 3, S, S); as asked.

    Small crops are in `local_views`, in the same order.
    `pairs` (N, 2) holds the pack rows that each sample's two views come from. A label is -1 where there is none.
    """

    crops: Crops
    pairs: np.ndarray
    labels: np.ndarray
    augmentation: Augmentation
    random: bool = True
    plain: bool = False
    counts: ViewCounts = field(default_factory=ViewCounts)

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
            framing, numbers = Framing(settings.size), range(self.counts.full)
            views = [settings.pipeline.views(pack, pairs[:, view], framing, request, str(view)) for view in numbers]
            batch["views"] = torch.from_numpy(np.concatenate(views)).permute(0, 3, 1, 2)
        elif self.random:
            areas = settings.min_area, 1.0
            drawn_rows, drawn, batch["tint"] = self._draw(request, "view", self.counts.full, settings.size, areas)
            rows.append(drawn_rows)
            windows.append(drawn)
        if rows:
            batch["crops"] = self.crops.load(np.concatenate(rows), np.concatenate(windows), settings.size, request)
        if self.random and self.counts.local:
            size = local_size(settings.size)
            drawn_rows, drawn, batch["local_tint"] = self._draw(request, "local", self.counts.local, size, LOCAL_AREAS)
            batch["local_crops"] = self.crops.load(drawn_rows, drawn, size, request)
        return batch

    def finish(self, batch: Batch, request: Request) -> Batch:
        if "crops" in batch:
            crops, plain = Crops.finish(batch.pop("crops"), request), len(request.indices) * self.plain
            if self.plain:
                batch["image"] = crops[:plain]
            if "tint" in batch:
                batch["views"] = self._tinted(crops[plain:], batch.pop("tint"), request)
        if "local_crops" in batch:
            crops = Crops.finish(batch.pop("local_crops"), request)
            batch["local_views"] = self._tinted(crops, batch.pop("local_tint"), request)
        return batch

    def _draw(
        self, request: Request, name: str, count: int, size: int, areas: tuple[float, float]
    ) -> tuple[np.ndarray, np.ndarray, torch.Tensor]:
        """The rows, windows and colour changes of `count` views of each sample."""
        settings, rows = self.augmentation, self.pairs[request.indices].T[np.arange(count) % 2].ravel()
        draws = np.concatenate(
            [request.uniform(f"{name} {view}", RANDOM_DRAWS + colour.DRAWS) for view in range(count)]
        )
        crop, tint = np.split(draws, [RANDOM_DRAWS], axis=1)
        windows = random_windows(
            *self.crops.pack.sizes(rows), size, crop, areas[0], frame=settings.frame, max_area=areas[1]
        )
        return (
            rows,
            windows,
            colour.random_distortions(tint, settings.jitter, JITTER_CHANCE, settings.grey, settings.blur),
        )

    def _tinted(self, crops: torch.Tensor, tint: torch.Tensor, request: Request) -> torch.Tensor:
        taps = colour.blur_taps(crops.shape[-1]) if self.augmentation.blur else 0
        return per_image(colour.distort, crops, tint, taps, compile=request.compiled)
