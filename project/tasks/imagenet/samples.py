"""The samples of classification: one augmented or central view of each image, and its label."""

from dataclasses import dataclass

import numpy as np
import torch

from project.data import seeding, windows
from project.data.samples import Batch, Request, Samples
from project.data.transforms import policy
from project.data.transforms.crops import Crops
from project.data.transforms.kernels import compiled
from project.data.transforms.pipelines import Pipeline
from project.tasks.imagenet import mixing

_SIZE_STEP = 32


@dataclass
class Views(Samples):
    """Batches have `image` (N, 3, S, S), the centre of each image once its short side is `resize`, and `label` (N,)."""

    crops: Crops
    rows: np.ndarray
    labels: np.ndarray
    size: int
    resize: int

    @property
    def threaded(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.rows)

    def path(self, index: int) -> str:
        return self.crops.pack.path(self.rows[index])

    def load(self, request: Request) -> Batch:
        rows = self.rows[request.indices]
        chosen = windows.centre_windows(*self.crops.pack.sizes(rows), self.size, self.resize)
        label = torch.from_numpy(self.labels[request.indices])
        return {"crops": self.crops.load(rows, chosen, self.size, request), "label": label}

    def finish(self, batch: Batch, request: Request) -> Batch:
        return {"image": Crops.finish(batch["crops"], request), "label": batch["label"]}


@dataclass
class Augmentation:
    """The fields of `ImageNetData` that have these names. The user's `pipeline` replaces crop, flip and policy."""

    min_area: float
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
    pipeline: Pipeline | None


@dataclass
class TrainingViews(Views):
    """Batches also have `own_share`: how much of each mixed image is itself, and not the image before it."""

    augmentation: Augmentation

    @property
    def threaded(self) -> bool:
        return self.augmentation.pipeline is None

    def size_at(self, epoch: int) -> int:
        start, (first, last) = self.augmentation.start_size, self.augmentation.grow_epochs
        if not start or epoch >= last:
            return self.size
        grown = (self.size - start) * max(0, epoch - first) / max(1, last - first)
        return min(self.size, start + _SIZE_STEP * round(grown / _SIZE_STEP))

    def load(self, request: Request) -> Batch:
        settings, size, rows = self.augmentation, self.size_at(request.epoch), self.rows[request.indices]
        rng = seeding.generator(request.seed, request.epoch, request.batch, "mix")
        erased = mixing.erasing_boxes(request.uniform("erasing", mixing.ERASING_DRAWS), size, settings.erasing)
        batch = {
            "label": torch.from_numpy(self.labels[request.indices]),
            "erased": torch.from_numpy(erased).float(),
            "mix": torch.from_numpy(mixing.draw_mix(rng, size, settings.mixup, settings.cutmix)).float(),
        }
        if settings.pipeline:
            views = torch.from_numpy(settings.pipeline.views(self.crops.pack, rows, size, request))
            return batch | {"crops": {"views": views}, "policy": []}
        return batch | self._crops(rows, size, request) | {"policy": self._policy(size, request)}

    def finish(self, batch: Batch, request: Request) -> Batch:
        settings, images = self.augmentation, Crops.finish(batch["crops"], request)
        if "shift" in batch:
            images = compiled(mixing.shift, request.compiled)(images, batch["shift"])
        for families in batch["policy"]:
            images = policy.apply(images, families)
        if settings.erasing or settings.mixup or settings.cutmix:
            images = compiled(mixing.erase_and_mix, request.compiled)(images, batch["erased"], batch["mix"])
        return {"image": images, "label": batch["label"], "own_share": batch["mix"][mixing.OWN_SHARE].clone()}

    def _crops(self, rows: np.ndarray, size: int, request: Request) -> Batch:
        settings, sizes, batch = self.augmentation, self.crops.pack.sizes(rows), {}
        draws = request.uniform("crop", windows.RANDOM_DRAWS)
        if settings.shift is None:
            chosen = windows.random_windows(*sizes, size, draws, settings.min_area, settings.flip)
        else:
            chosen = windows.centre_windows(*sizes, size)
            chosen[:, windows.FLIP] = draws[:, 2] < settings.flip
            batch["shift"] = torch.from_numpy((draws[:, :2] * (2 * settings.shift + 1)).astype(int) - settings.shift)
        return batch | {"crops": self.crops.load(rows, chosen, size, request)}

    def _policy(self, size: int, request: Request) -> list[list[torch.Tensor]]:
        settings = self.augmentation
        if settings.policy is None:
            return []
        steps, level = (1, None) if settings.policy == "trivial" else (settings.policy_steps, settings.policy_level)
        strengths = policy.Strengths.of(settings.policy, size)
        drawn = (
            policy.draw(request.uniform(f"policy {step}", policy.DRAWS), strengths, level) for step in range(steps)
        )
        return [policy.encode(*choice, size) for choice in drawn]
