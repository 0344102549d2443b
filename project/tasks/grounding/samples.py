"""A split's expressions as batches: augmented one by one for training, and grouped by image for scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np
import torch

from project.data import seeding
from project.data.samples import Batch, Request, Samples
from project.data.transforms.kernels import per_image
from project.data.transforms.pipelines import Pipeline, Steps, require_rgb
from project.tasks.grounding.split import Split
from project.tasks.grounding.transforms import colour
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import Tokeniser, mirrored

_ATTEMPTS = 10  # of a user's pipeline, to keep the box in view
_MIN_VISIBILITY = 0.25


@dataclass
class TrainingSamples(Samples):
    """A sample is an expression. A user's `steps` take the place of the flip, the warp and the colour changes."""

    split: Split
    fill: Sequence[int]
    flip: float
    warp: bool
    jitter: float
    lighting: float
    steps: Steps | None = None
    tokeniser: Tokeniser = field(init=False)

    def __post_init__(self) -> None:
        if self.steps is not None:
            boxes = {"format": "pascal_voc", "clip": True, "min_visibility": _MIN_VISIBILITY}
            # Without a step that handles boxes, albumentations warns.
            self.pipeline = Pipeline([*self.steps, "NoOp"], bbox_params=boxes)
        elif self.warp:
            # albumentations is slow to import, and only training needs it.
            from project.tasks.grounding.transforms.warp import Warp

            self.pipeline = Pipeline([Warp(self.fill, self.split.images.whole_pixels)])

    def __len__(self) -> int:
        return len(self.split)

    def load(self, request: Request) -> Batch:
        flips = dict(zip(request.indices.tolist(), request.uniform("flip", 1)[:, 0] < self.flip, strict=True))

        def view(index: int) -> tuple[np.ndarray, np.ndarray, str]:
            if self.steps is None:
                image, box, flipped = self._default_view(index, request, flips[index])
            else:
                image, box, flipped = self._custom_view(index, request)
            return image, box, mirrored(self.split.phrases[index]) if flipped else self.split.phrases[index]

        images, boxes, phrases = zip(*request.map(view), strict=True)
        edge = self.split.images.size - self.split.images.whole_pixels
        batch = {
            "image": torch.from_numpy(np.stack(images)),
            "box": torch.from_numpy(np.stack(boxes).clip(0, edge)).float(),
            "tokens": self.tokeniser(phrases, few_lengths=bool(self.tokeniser.pieces)),
        }
        if self.steps is None and (self.jitter or self.lighting):
            draws = request.uniform("colour", colour.DRAWS)
            batch["colour"] = colour.random_colour_maps(draws, self.jitter, self.lighting)
        return batch

    def finish(self, batch: Batch, request: Request) -> Batch:
        images = batch["image"].permute(0, 3, 1, 2)
        if "colour" in batch:
            images = per_image(colour.recolour, images, batch.pop("colour"), compile=request.compiled)
        return batch | {"image": images}

    def _default_view(self, index: int, request: Request, flip: bool) -> tuple[np.ndarray, np.ndarray, bool]:
        row, box = self.split.rows[index], self.split.boxes[index]
        image, letterbox = self.split.images.image(row), self.split.images.letterbox(row)
        if flip:
            image, box = cv2.flip(image, 1), letterbox.mirror(box)
        view = {"image": letterbox.pad(image, self.fill), "box": letterbox.to_input(box)}
        if self.warp:
            view = self.pipeline(request.sample_seed(index), **view)
        return view["image"], view["box"], flip

    def _custom_view(self, index: int, request: Request) -> tuple[np.ndarray, np.ndarray, bool]:
        images = self.split.images
        image, box, flipped = images.pack.image(self.split.rows[index]), self.split.boxes[index], False
        # A mask of each pixel's column goes along, and shows whether the steps mirrored the object.
        columns = np.tile(np.arange(image.shape[1], dtype=np.float32), (len(image), 1))
        for attempt in range(_ATTEMPTS):
            seed = request.sample_seed(index, str(attempt))
            view = self.pipeline(seed, image=image.copy(), mask=columns, bboxes=box[None])
            if len(view["bboxes"]) == 1:
                image, box = require_rgb(view["image"]), np.array(view["bboxes"][0], np.float64)
                left, top, right, bottom = box.astype(int)
                slopes = np.diff(view["mask"][top : bottom + 1, max(left - 1, 0) : right + 1])
                flipped = bool(np.sign(slopes).sum() < 0)
                break
        letterbox = Letterbox(len(image), image.shape[1], images.size, images.whole_pixels, images.stretch)
        return letterbox.pad(letterbox.resize(image), self.fill), letterbox.to_input(box), flipped


@dataclass
class ValidationSamples(Samples):
    """A sample is an image with all its expressions, whose indices in the split are `expressions[sample]`."""

    split: Split
    fill: Sequence[int]

    def __post_init__(self) -> None:
        order = self.split.rows.argsort(kind="stable")
        self.rows, starts = np.unique(self.split.rows[order], return_index=True)
        self.expressions = np.split(order, starts[1:])

    def __len__(self) -> int:
        return len(self.rows)

    def phrases(self, sample: int, with_shuffled: bool = False) -> list[str]:
        """An image's phrases. `with_shuffled`, each is followed by a random one of the split."""
        indices = self.expressions[sample]
        if with_shuffled:
            draws = seeding.uniform(seeding.mix("shuffle"), indices, 1)[:, 0]
            indices = np.c_[indices, (len(self.split) * draws).astype(int)].ravel()
        return self.split.phrases[indices].tolist()

    def letterboxes(self, samples: np.ndarray) -> list[Letterbox]:
        return [self.split.images.letterbox(row) for row in self.rows[samples]]

    def load(self, request: Request) -> Batch:
        images = self.split.images
        views = request.map(lambda i: images.letterbox(self.rows[i]).pad(images.image(self.rows[i]), self.fill))
        return {"image": torch.from_numpy(np.stack(views))}

    def finish(self, batch: Batch, request: Request) -> Batch:
        return {"image": batch["image"].permute(0, 3, 1, 2)}
