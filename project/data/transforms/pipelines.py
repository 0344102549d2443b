"""Users' pipelines. Plain lists describe those of albumentations, so that configs and checkpoints can hold them."""

import copy
import random
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from project.data.framing import Framing
from project.data.samples import Request
from project.data.store.pack import Pack
from project.data.transforms.torchvision_pipeline import TorchvisionPipeline
from project.data.windows import sides
from project.errors import UserError, suggest

Steps = Sequence[Any]


class Pipeline:
    """A pipeline that is reseeded for every sample, and that several threads can call at once.

    Each step is a name (`HorizontalFlip`), a name with arguments (`{Rotate: {limit: 10}}`) or, from Python, a
    transform of albumentations or of torchvision. `compose` goes to `albumentations.Compose`, for boxes and keypoints.
    """

    def __init__(self, steps: Steps, **compose: Any) -> None:
        import albumentations

        bases = (albumentations.BasicTransform, albumentations.BaseCompose)
        self._torchvision = None
        if any(callable(step) and not isinstance(step, bases) for step in steps):
            steps = [step for step in steps if step != "NoOp"]
            if not all(callable(step) and not isinstance(step, bases) for step in steps):
                raise UserError("data.augment mixes albumentations with other transforms. Use one library.")
            self._torchvision = TorchvisionPipeline(steps, compose.get("bbox_params", {}).get("min_visibility", 0))
        else:
            self._template = albumentations.Compose([_transform(step) for step in steps], **compose)
        self._copies: dict[int, Any] = {}

    def __call__(self, seed: int, **inputs: Any) -> dict[str, Any]:
        if self._torchvision:
            return self._torchvision(seed, **inputs)
        thread = threading.get_ident()
        if thread not in self._copies:
            self._copies[thread] = copy.deepcopy(self._template)
        pipeline = self._copies[thread]
        # Compose owns its generators: global seeds do not reach them, and every worker starts with the same state.
        pipeline.set_random_state(np.random.default_rng(seed), random.Random(seed))
        return pipeline(**inputs)

    def views(self, pack: Pack, rows: np.ndarray, framing: Framing, request: Request, purpose: str = "") -> np.ndarray:
        """A view (H, W, 3) of each of `rows`, one per requested sample. `framing` fits results of other sizes."""
        views = np.empty((len(rows), *sides(framing.size), 3), np.uint8)
        for slot, (row, index) in enumerate(zip(rows.tolist(), request.indices.tolist(), strict=True)):
            image = self(request.sample_seed(index, purpose), image=pack.image(row).copy())["image"]
            views[slot] = framing.view(require_rgb(image))
        return views


def require_rgb(image: Any) -> np.ndarray:
    """Refuse the output of a pipeline that has normalised or converted its image."""
    if not isinstance(image, np.ndarray) or image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise UserError(
            "data.augment must return uint8 RGB images. Leave out Normalize, ToFloat and ToTensorV2: "
            "the model normalises its own input."
        )
    return image


def describe(step: Any) -> Any:
    """The plain form of a step, which rebuilds it if it is one of albumentations' own transforms."""
    if not hasattr(step, "to_dict_private"):
        return step

    def plain(fields: dict[str, Any]) -> dict[str, Any]:
        name = fields.pop("__class_fullname__")
        if "transforms" in fields:
            fields["transforms"] = [plain(inner) for inner in fields["transforms"]]
        return {name: fields}

    return plain(step.to_dict_private())


def _transform(step: Any) -> Any:
    import albumentations

    bases = (albumentations.BasicTransform, albumentations.BaseCompose)
    if isinstance(step, bases):
        return step
    if isinstance(step, str):
        step = {step: {}}
    if not isinstance(step, Mapping) or len(step) != 1 or not isinstance(next(iter(step.values())) or {}, Mapping):
        raise UserError(f"data.augment: write a step as HorizontalFlip or {{Rotate: {{limit: 10}}}}, not as {step}.")
    ((name, arguments),) = step.items()
    kind = getattr(albumentations, name, None)
    if not (isinstance(kind, type) and issubclass(kind, bases)):
        raise UserError(f"data.augment: albumentations has no transform {name}.{suggest(name, dir(albumentations))}")
    arguments = dict(arguments or {})
    if "transforms" in arguments:
        arguments["transforms"] = [_transform(inner) for inner in arguments["transforms"]]
    try:
        with warnings.catch_warnings():
            # albumentations only warns of an argument that it does not know, and then drops it.
            warnings.filterwarnings("error", "Argument.* not valid")
            return kind(**arguments)
    except (TypeError, ValueError, UserWarning) as error:
        raise UserError(f"data.augment: {name}: {error}") from error
