"""A finished 3D photo: planes of 8-bit RGBA at the output's size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from project.data import pictures
from project.data.threads import stream_map
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering.camera import Cameras, Triple
from project.tasks.view_synthesis.rendering.compositing import Layer, composite

_GPU_PIXELS, _CPU_PIXELS = 2**24, 2**19  # of the views that are rendered at once
_KEPT_PIXELS = 2**26  # of all planes, up to which they are also kept as floats


class Cutout(NamedTuple):
    """The part of a plane that is not empty, with an empty pixel around it where the photo has room."""

    picture: Image.Image
    disparity: np.ndarray  # of each pixel
    left: int
    top: int


@dataclass(eq=False)
class Photo3D:
    """Laying the planes over black, last to first, gives the view from where the photo was taken."""

    planes: Tensor  # uint8 (S, 4, H, W), nearest first, with straight alpha
    disparities: list[float]
    name: str = ""
    relief: Tensor | None = None  # (S, h, w): what each pixel's disparity has over its plane's
    disparity_map: np.ndarray | None = None  # (h, w) in 0..1: the map that the planes were made from

    @classmethod
    def of(cls, colour: Tensor, opacity: Tensor, disparities: Tensor, photo: Tensor, name: str = "") -> "Photo3D":
        """Enlarge planes (S, 3, h, w) and (S, h, w) to `photo` (3, H, W), whose colours they take where seen."""
        planes = torch.empty((len(colour), 4, *photo.shape[1:]), dtype=torch.uint8, device=photo.device)
        reaching = torch.ones_like(photo[:1])
        for plane, rgb, alpha in zip(planes, colour, opacity, strict=True):
            rgba = F.interpolate(torch.cat([rgb, alpha[None]])[None], photo.shape[1:], mode="bilinear")[0]
            rgba[:3].lerp_(photo, reaching)
            reaching *= 1 - rgba[3:]
            plane.copy_(rgba.mul_(255).round_())
        return cls(planes, disparities.tolist(), name)

    @property
    def size(self) -> maps.Size:
        return self.planes.shape[2], self.planes.shape[3]

    @property
    def surface(self) -> np.ndarray:
        """The disparity of what the photo shows."""
        if self.disparity_map is not None:
            return self.disparity_map
        return np.array(self.disparities, np.float32)[(self.planes[:, 3] // 128).argmax(0).cpu().numpy()]

    def view(self, translation: Triple = (0.0, 0.0, 0.0)) -> np.ndarray:
        """The picture, uint8 (H, W, 3), with the scene moved by (right, down, away). The nearest thing is 1 away."""
        return next(self.views([translation]))

    def views(self, path: Tensor | Sequence[Triple] | Cameras, size: maps.Size | None = None) -> Iterator[np.ndarray]:
        """The pictures for translations or cameras."""
        cameras = path if isinstance(path, Cameras) else Cameras.of(torch.as_tensor(path, dtype=torch.float32))
        size = size or self.size
        device, layers = self.planes.device, self.layers()

        def render(part: Cameras) -> np.ndarray:
            return pictures.from_tensor(composite(self.layers(), part.to(device), self.size, size))

        parts = cameras.split(max(1, (_CPU_PIXELS if self.planes.is_cpu else _GPU_PIXELS) // (size[0] * size[1])))
        # A view's operations are too small to share among cores, so each core takes views of its own.
        spread = stream_map if self.planes.is_cpu and isinstance(layers, list) and len(parts) > 1 else map
        for views in spread(render, parts):
            yield from views

    def render(self, poses: Tensor) -> Tensor:
        """Views (N, 3, H, W) in 0..1 for translations (N, 3) or poses (N, 4, 4)."""
        return composite(self.layers(), Cameras.of(poses).to(self.planes.device), self.size, self.size)

    def cutouts(self) -> list[Cutout]:
        """The planes for other programs to draw, nearest first."""
        found = []
        for number, (plane, disparity) in enumerate(zip(self.planes, self.disparities, strict=True)):
            picture = Image.fromarray(plane.permute(1, 2, 0).cpu().numpy())
            if box := picture.getbbox():
                left, top = max(0, box[0] - 1), max(0, box[1] - 1)
                right, bottom = min(picture.width, box[2] + 1), min(picture.height, box[3] + 1)
                relief = torch.zeros(self.size) if self.relief is None else self.relief[number]
                relief_part = maps.resized(relief.float().cpu().numpy(), self.size)[top:bottom, left:right]
                found.append(Cutout(picture.crop((left, top, right, bottom)), disparity + relief_part, left, top))
        return found

    def layers(self) -> Iterable[Layer]:
        return self._kept_layers if self.planes[:, 0].numel() <= _KEPT_PIXELS else self._new_layers()

    @cached_property
    def _kept_layers(self) -> list[Layer]:
        return list(self._new_layers())

    def _new_layers(self) -> Iterator[Layer]:
        reliefs = [None] * len(self.planes) if self.relief is None else self.relief
        return filter(None, map(Layer.of, self.planes, self.disparities, reliefs))
