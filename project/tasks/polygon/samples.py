"""Tiles as the network sees them: augmented together with their labels, and turned into targets."""

import functools
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely
import torch

from project.data import seeding
from project.data.samples import Batch, Request, Samples
from project.data.transforms.pipelines import Pipeline, require_rgb
from project.errors import UserError
from project.tasks.polygon.geo.tiling import Tiles
from project.tasks.polygon.shapes import Geometry, Shapes, clipped, parts
from project.tasks.polygon.tokens import Vocabulary

_MAX_KEPT = 50_000  # targets of unaugmented tiles


def pipeline(steps: list[Any] | None, whole_pixels: bool) -> Pipeline | None:
    """A user's steps or, for `None`, the original's at the strengths of albumentations 1.3."""
    if steps == []:
        return None
    from project.tasks.polygon.rotation import RotateToFit

    jitter = {"brightness": (0.8, 1.2), "contrast": (0.8, 1.2), "saturation": (0.8, 1.2), "hue": (-0.2, 0.2)}
    default = [
        RotateToFit(whole_pixels, p=0.8),
        {"RandomRotate90": {"p": 1.0}},
        {"RandomBrightnessContrast": {"brightness_limit": 0.2, "contrast_limit": 0.2, "p": 0.5}},
        {"ColorJitter": jitter | {"p": 0.5}},
        {"ToGray": {"p": 0.4}},
        {"GaussNoise": {"std_range": (10**0.5 / 255, 50**0.5 / 255), "p": 0.5}},
    ]
    return Pipeline(steps or default, keypoint_params={"format": "xy", "remove_invisible": False})


@dataclass(eq=False)
class TileSamples(Samples):
    """A batch has `image`, uint8 (B, 3, S, S). For training it has `tokens` and `successors`, otherwise `shapes`."""

    tiles: Tiles
    scenes: list[dict[str, Any]]
    geometry: Geometry
    training: bool
    augment: Pipeline | None = None
    order: str = "sorted"
    whole_pixels: bool = False
    vocabulary: Any = None

    def __len__(self) -> int:
        return len(self.tiles)

    @functools.cached_property
    def _targets(self) -> dict[tuple[Vocabulary, int], tuple[np.ndarray, np.ndarray]]:
        return {}

    def column(self, name: str) -> np.ndarray:
        return self.tiles.column(name)

    def shapes(self, index: int) -> Shapes:
        return self.tiles.shapes(index)

    def image(self, index: int) -> np.ndarray:
        return np.ascontiguousarray(self.tiles.padded(index)[..., :-1])

    def load(self, request: Request) -> Batch:
        if self.training:
            images, tokens, successors = zip(*request.map(lambda index: self._example(index, request)), strict=True)
            batch = {"tokens": torch.from_numpy(np.stack(tokens)), "successors": torch.from_numpy(np.stack(successors))}
        else:
            images = tuple(request.map(self.image))
            batch = {"shapes": [self.shapes(index) for index in request.indices]}  # type: ignore[dict-item]
        return batch | {"image": torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)}

    def _example(self, index: int, request: Request) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        image, vocabulary = self.image(index), self.vocabulary
        target = self._targets.get((vocabulary, index))
        if target is None:
            shapes = self.shapes(index)
            if self.whole_pixels:
                shapes = shapely.transform(shapes, lambda points: points.clip(0, len(image) - 1).round())
            if self.augment:
                image, shapes = self._augmented(image, shapes, request.sample_seed(index))
            target = vocabulary.encode(shapes, self.order == "sorted")
            if not self.augment and len(self) <= _MAX_KEPT:
                self._targets[vocabulary, index] = target
        if self.order == "shuffled":
            target = vocabulary.shuffled(*target, seeding.generator(request.sample_seed(index, "order")))
        return image, target[0], target[1]

    def _augmented(self, image: np.ndarray, shapes: Shapes, seed: int) -> tuple[np.ndarray, Shapes]:
        assert self.augment is not None
        size, centre = len(image), 0.0 if self.whole_pixels else 0.5  # albumentations counts from a pixel's centre
        points = shapely.get_coordinates(shapes)
        result = self.augment(seed, image=image.copy(), keypoints=(points - centre).astype(np.float32))
        image, after = require_rgb(result["image"]), np.asarray(result["keypoints"], float).reshape(-1, 2) + centre
        if len(after) != len(points):
            raise UserError(
                "data.augment added or removed vertices. Use constant borders and not reflected ones, and leave out "
                "dropout steps that remove keypoints."
            )
        if image.shape[:2] != (size, size):
            after *= size / np.array(image.shape[1::-1])
            image = cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA)
        shapes = shapely.set_coordinates(shapes.copy(), after)
        if len(after) and (after.min() < -1 or after.max() > size + 1):
            shapes = clipped(parts(shapes, self.geometry), shapely.box(0, 0, size, size), self.geometry)
        return image, shapes
