"""The frozen network that distillation learns from. Checkpoints name it, and do not hold it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from project.data.samples import Batch
from project.engine.backbones import BackboneSpec, Normalise, feature_width, set_memory_format
from project.engine.checkpoint.sources import backbone_settings, input_settings, read_source, separate
from project.engine.checkpoint.weights import load_backbone, strip_prefix
from project.engine.features import cached_features, images_key
from project.tasks.simclr.data import SimCLRData
from project.tasks.simclr.network import create_trunk
from project.tasks.simclr.samples import Views

_LARGEST_SIZE, _MAX_ENLARGEMENT = 224, 4


class Teacher(nn.Module):
    """Maps images to features (N, `width`), at a `size` of its own. `name` is a timm name, a file or a hub model."""

    def __init__(self, name: str, size: int | None, student_size: int) -> None:
        super().__init__()
        backbone, weights = separate(name, "pretrained")
        source, expected = read_source(weights), input_settings(backbone, weights)
        usual = min(expected.size[0] if expected else student_size, _LARGEST_SIZE)
        self.size = size or min(usual, _MAX_ENLARGEMENT * student_size)
        spec = BackboneSpec(**backbone_settings(BackboneSpec(backbone), source))
        self.backbone = create_trunk(spec, self.size, pretrained=source is None)
        self.normalise, self.width = Normalise.of(self.backbone), feature_width(self.backbone)
        if source:
            load_backbone(self.backbone, strip_prefix(source["state_dict"], "net.backbone."), name)
            self.normalise.load_state_dict(strip_prefix(source["state_dict"], "net.normalise."), strict=False)
        set_memory_format(self).requires_grad_(False).eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = self.normalise(images)
        if images.shape[2:] != (self.size, self.size):
            images = F.interpolate(images, self.size, mode="bicubic", antialias=images.shape[-1] > self.size)
        return self.backbone(images)

    def of_plain_views(self, samples: Views) -> np.ndarray:
        """Each sample's features, (N, width), from the cache."""
        pack, settings = samples.crops.pack, samples.augmentation
        key: Any = (self.size, settings.size, settings.frame, samples.crops.interpolation, int(pack.starts[-1]))
        images = images_key(pack.fingerprints(samples.pairs[:, 0]).digest)
        return cached_features(self, lambda batch: self(batch["image"]), samples, (images, key))[0]


class Lessons:
    """The teacher's features for each batch. The teacher is loaded only to train, and copies leave it behind."""

    def __init__(self, name: str, size: int | None, cache: bool) -> None:
        self.name, self.size, self.cache = name, size, cache
        self._teacher: Teacher | None = None
        self._cached: np.ndarray | None = None

    def teacher(self, student_size: int) -> Teacher:
        if self._teacher is None:
            with torch.random.fork_rng([]):  # a resumed run loads it at another moment
                self._teacher = Teacher(self.name, self.size, student_size)
        return self._teacher

    def start(self, data: SimCLRData | None, student_size: int, device: torch.device) -> None:
        teacher = self.teacher(student_size).to(device)
        self._cached = teacher.of_plain_views(data.plain_training()) if self.cache and data else None

    def targets(self, batch: Batch, fast: Callable[[Any], Any]) -> torch.Tensor:
        if self._cached is not None:
            return torch.from_numpy(self._cached[batch["index"]]).to(batch["views"].device, non_blocking=True)
        with torch.no_grad():
            return fast(self._teacher)(batch["views"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_teacher": None, "_cached": None}
