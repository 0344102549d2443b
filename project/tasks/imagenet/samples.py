"""The samples of classification: one augmented or central view of each image, and its label."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from project.data import seeding, windows
from project.data.framing import Framing
from project.data.samples import Batch, Request, Samples
from project.data.transforms import policy
from project.data.transforms.crops import Crops
from project.data.transforms.kernels import compiled
from project.data.transforms.pipelines import Pipeline
from project.data.windows import Size, sides
from project.tasks.imagenet import mixing

_SIZE_STEP = 32


@dataclass
class Views(Samples):
    """Batches have `image` (N, 3, H, W), and `label`: a class (N,), or for multi-label data booleans (N, classes)."""

    crops: Crops
    rows: np.ndarray
    labels: np.ndarray
    framing: Framing

    @property
    def threaded(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, index: int) -> str:
        return self.crops.pack.path(self.rows[index])

    def load(self, request: Request) -> Batch:
        rows = self.rows[request.indices]
        chosen = self.framing.plain_windows(*self.crops.pack.sizes(rows))
        label = torch.from_numpy(self.labels[request.indices])
        return {"crops": self.crops.load(rows, chosen, self.framing.size, request), "label": label}

    def finish(self, batch: Batch, request: Request) -> Batch:
        return {"image": Crops.finish(batch["crops"], request), "label": batch["label"]}


@dataclass
class Augmentation:
    """The fields of `ImageNetData` that have these names. The user's `pipeline` replaces crop, flip and policy."""

    min_area: float
    crop_chance: float
    shift: int | None
    flip: float
    policy: str | None
    policy_steps: int
    policy_level: int
    erasing: float
    mixup: float
    cutmix: float
    start_size: int | None
    grow_epochs: tuple[int, int]
    balanced: bool
    pipeline: Pipeline | None


@dataclass
class TrainingViews(Views):
    """Batches also have `own_share`: how much of each mixed image is itself, and not the image before it."""

    augmentation: Augmentation

    @property
    def threaded(self) -> bool:
        return self.augmentation.pipeline is None

    @cached_property
    def _cumulative_chances(self) -> np.ndarray:
        """For balanced sampling. A multi-label image counts for its rarest class."""
        if self.labels.ndim == 1:
            chances = 1 / np.bincount(self.labels)[self.labels]
        else:
            chances = np.maximum((self.labels / np.maximum(self.labels.sum(0), 1)).max(1), 1 / len(self))
        return chances.cumsum() / chances.sum()

    def size_at(self, epoch: int) -> Size:
        start, (first, last) = self.augmentation.start_size, self.augmentation.grow_epochs
        if not start or epoch >= last:
            return self.framing.size
        size, _ = sides(self.framing.size)
        grown = (size - start) * max(0, epoch - first) / max(1, last - first)
        return min(size, start + _SIZE_STEP * round(grown / _SIZE_STEP))

    def load(self, request: Request) -> Batch:
        settings, size, indices = self.augmentation, self.size_at(request.epoch), request.indices
        if settings.balanced:
            indices = self._cumulative_chances[:-1].searchsorted(request.uniform("balance", 1)[:, 0], "right")
        rows, framing = self.rows[indices], replace(self.framing, size=size)
        rng = seeding.generator(request.seed, request.epoch, request.batch, "mix")
        erased = mixing.erasing_boxes(request.uniform("erasing", mixing.ERASING_DRAWS), size, settings.erasing)
        batch = {
            "label": torch.from_numpy(self.labels[indices]),
            "erased": torch.from_numpy(erased).float(),
            "mix": torch.from_numpy(mixing.draw_mix(rng, size, settings.mixup, settings.cutmix)).float(),
        }
        if settings.pipeline:
            views = torch.from_numpy(settings.pipeline.views(self.crops.pack, rows, framing, request))
            return batch | {"crops": {"views": views}, "policy": []}
        return batch | self._crops(rows, framing, request) | {"policy": self._policy(size, request)}

    def finish(self, batch: Batch, request: Request) -> Batch:
        settings, images = self.augmentation, Crops.finish(batch["crops"], request)
        if "shift" in batch:
            images = compiled(mixing.shift, request.compiled)(images, batch["shift"])
        for families in batch["policy"]:
            images = policy.apply(images, families)
        if settings.erasing or settings.mixup or settings.cutmix:
            images = compiled(mixing.erase_and_mix, request.compiled)(images, batch["erased"], batch["mix"])
        return {"image": images, "label": batch["label"], "own_share": batch["mix"][mixing.OWN_SHARE].clone()}

    def _crops(self, rows: np.ndarray, framing: Framing, request: Request) -> Batch:
        settings, sizes, batch = self.augmentation, self.crops.pack.sizes(rows), {}
        draws = request.uniform("crop", windows.RANDOM_DRAWS)
        if settings.shift is None:
            chosen = framing.random_windows(*sizes, draws, settings.min_area, settings.flip)
            if settings.crop_chance < 1:
                whole = request.uniform("whole", 1)[:, 0] >= settings.crop_chance
                chosen[whole, : windows.FLIP] = framing.plain_windows(*sizes)[whole, : windows.FLIP]
        else:
            chosen = framing.plain_windows(*sizes)
            chosen[:, windows.FLIP] = draws[:, 2] < settings.flip
            batch["shift"] = torch.from_numpy((draws[:, :2] * (2 * settings.shift + 1)).astype(int) - settings.shift)
        return batch | {"crops": self.crops.load(rows, chosen, framing.size, request)}

    def _policy(self, size: Size, request: Request) -> list[list[torch.Tensor]]:
        settings = self.augmentation
        if settings.policy is None:
            return []
        steps, level = (1, None) if settings.policy == "trivial" else (settings.policy_steps, settings.policy_level)
        strengths = policy.Strengths.of(settings.policy, min(sides(size)))
        drawn = (
            policy.draw(request.uniform(f"policy {step}", policy.DRAWS), strengths, level) for step in range(steps)
        )
        return [policy.encode(*choice, size) for choice in drawn]
