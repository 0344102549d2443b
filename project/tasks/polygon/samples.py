"""Tiles as the network sees them: augmented together with their labels, and turned into targets."""

import functools
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import shapely

from project.data import seeding
from project.data.samples import Batch, Request, Samples, stack
from project.data.transforms.pipelines import Pipeline, require_rgb
from project.errors import UserError
from project.tasks.polygon.crops import RandomCrops
from project.tasks.polygon.dense.targets import dense_targets
from project.tasks.polygon.geo.tiling import Tiles
from project.tasks.polygon.shapes import Geometry, Shapes, clipped, parts, vertex_count
from project.tasks.polygon.tokens import Vocabulary

_MAX_KEPT = 50_000  # targets of unaugmented tiles
_SAMPLED_CROPS = 200


def pipeline(steps: list[Any] | None, whole_pixels: bool, bands: int = 3) -> Pipeline | None:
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
    return Pipeline(
        steps or default[: None if bands == 3 else 3], keypoint_params={"format": "xy", "remove_invisible": False}
    )


@dataclass(eq=False)
class TileSamples(Samples):
    """The tiles, or random `crops` of them. A batch has `image`, uint8 (B, bands, S, S).

    For training it has `tokens` and `successors` if there is a `vocabulary`, and `maps` if `with_maps`. Otherwise it
    has `shapes`, and which pixels are `valid`.
    """

    tiles: Tiles
    scenes: list[dict[str, Any]]
    geometry: Geometry
    training: bool
    augment: Pipeline | None = None
    order: str = "sorted"
    whole_pixels: bool = False
    crops: RandomCrops | None = None
    vocabulary: Any = None
    with_maps: bool = False

    def __len__(self) -> int:
        return self.crops.count if self.crops else len(self.tiles)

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
        batch = stack(request.map(lambda index: self._example(index, request)))
        if not self.training:
            batch["shapes"] = [self.shapes(index) for index in request.indices]
            batch["valid"] = [self.tiles.pixels(index)[..., -1] > 0 for index in request.indices]
        return batch | {"image": batch["image"].permute(0, 3, 1, 2)}

    def _example(self, index: int, request: Request) -> dict[str, np.ndarray]:
        if not self.training:
            return {"image": self.image(index)}
        if self.crops:
            image, shapes = self.crops.draw(seeding.generator(request.sample_seed(index, "crop")))
        else:
            image, shapes = self.image(index), self.shapes(index)
        if self.whole_pixels:
            shapes = shapely.transform(shapes, lambda points: points.clip(0, len(image) - 1).round())
        if self.augment:
            image, shapes = self._augmented(image, shapes, request.sample_seed(index))
        example = {"image": image}
        if self.with_maps:
            example["maps"] = dense_targets(shapes, len(image), self.geometry)
        if vocabulary := self.vocabulary:
            target = self._targets.get((vocabulary, index)) or vocabulary.encode(shapes, self.order == "sorted")
            if not self.augment and not self.crops and len(self) <= _MAX_KEPT:
                self._targets[vocabulary, index] = target
            if self.order == "shuffled":
                target = vocabulary.shuffled(*target, seeding.generator(request.sample_seed(index, "order")))
            example["tokens"], example["successors"] = target
        return example

    def vertex_counts(self) -> np.ndarray:
        """Of every tile, and of a fixed sample of the crops."""
        drawn = (
            (self.crops.draw(seeding.generator("vertices", n))[1] for n in range(_SAMPLED_CROPS)) if self.crops else ()
        )
        return np.concatenate([self.column("vertices"), np.fromiter(map(vertex_count, drawn), int)])

    def _augmented(self, image: np.ndarray, shapes: Shapes, seed: int) -> tuple[np.ndarray, Shapes]:
        assert self.augment is not None
        size, centre = len(image), 0.0 if self.whole_pixels else 0.5  # albumentations counts from a pixel's centre
        points, bands = shapely.get_coordinates(shapes), image.shape[2]
        result = self.augment(seed, image=image.copy(), keypoints=(points - centre).astype(np.float32))
        image, after = result["image"], np.asarray(result["keypoints"], float).reshape(-1, 2) + centre
        require_rgb(image[..., :3] if isinstance(image, np.ndarray) and image.shape[2:] == (bands,) else image)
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
