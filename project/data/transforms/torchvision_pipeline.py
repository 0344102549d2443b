"""The user's torchvision transforms, called the way an albumentations pipeline is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from project.data.seeding import global_generators_seeded
from project.errors import UserError

# Transforms of torchvision's first API cannot move labels, so only these are safe where there are any.
_PIXELWISE = frozenset(
    {"ColorJitter", "GaussianBlur", "Grayscale", "PILToTensor", "RandomAdjustSharpness", "RandomAutocontrast"}
    | {"RandomEqualize", "RandomErasing", "RandomGrayscale", "RandomInvert", "RandomPosterize", "RandomSolarize"}
    | {"ToPILImage", "ToTensor", "Compose", "RandomApply", "RandomChoice", "RandomOrder"}
)


class TorchvisionPipeline:
    """Applies `steps` to a Pillow image. Those of `transforms.v2` also move a `mask`, xyxy `bboxes` and `keypoints`."""

    def __init__(self, steps: Sequence[Any], min_visibility: float = 0.0) -> None:
        self.steps, self.min_visibility = steps, min_visibility

    def __call__(self, seed: int, image: np.ndarray, **labels: Any) -> dict[str, Any]:
        from torchvision.transforms import v2

        picture: Any = Image.fromarray(image)
        wrapped = {name: _wrap(name, label, image.shape[:2]) for name, label in labels.items()}
        with global_generators_seeded(seed):
            for step in self.steps:
                if wrapped and isinstance(step, v2.Transform):
                    picture, wrapped = step(picture, wrapped)
                    continue
                if wrapped:
                    _require_pixelwise(step)
                picture = step(picture)
        result = {name: label.numpy() for name, label in wrapped.items()}
        if "keypoints" in result:
            result["keypoints"] = result["keypoints"].astype(np.float64)
        if "bboxes" in result:
            result["bboxes"] = self._visible(result["bboxes"], wrapped["bboxes"].canvas_size)
        return result | {"image": _to_array(picture)}

    def _visible(self, boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        clipped = boxes.clip(0, [size[1], size[0]] * 2)
        inside, whole = ((corners[:, 2:] - corners[:, :2]).prod(1) for corners in (clipped, boxes))
        return clipped[inside > self.min_visibility * whole]


def _wrap(name: str, label: Any, size: Any) -> Any:
    from torchvision import tv_tensors

    values = torch.tensor(np.asarray(label))
    if name == "bboxes":
        return tv_tensors.BoundingBoxes(values.float(), format="XYXY", canvas_size=size, clamping_mode=None)
    if name == "keypoints":
        return tv_tensors.KeyPoints(values.float().reshape(-1, 2), canvas_size=size)
    return tv_tensors.Mask(values)


def _require_pixelwise(step: Any) -> None:
    if type(step).__name__ not in _PIXELWISE:
        raise UserError(
            f"data.augment: {type(step).__name__} would leave this task's labels where they were. "
            "Use the transforms of torchvision.transforms.v2, or of albumentations."
        )
    for inner in getattr(step, "transforms", ()):
        _require_pixelwise(inner)


def _to_array(picture: Any) -> Any:
    """uint8 RGB (H, W, 3). A normalised image is left as it is, for the caller to refuse."""
    if isinstance(picture, Image.Image):
        return np.array(picture.convert("RGB"))
    if isinstance(picture, torch.Tensor) and picture.ndim == 3:
        if picture.is_floating_point() and -0.01 <= picture.min() <= picture.max() <= 1.01:
            picture = (picture.clamp(0, 1) * 255).round().byte()
        return picture.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
    return picture
