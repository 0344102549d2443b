"""A finished 3D photo: planes of 8-bit RGBA at the output's size, and a renderer that takes them one at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from project.data import pictures
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.clusters import disparity_centres
from project.tasks.view_synthesis.rendering.camera import FOCAL, Triple

_GPU_PIXELS, _CPU_PIXELS = 2**24, 2**19  # of the views that are rendered at once
_RIM = 256  # near things take along a rim of this fraction of the long side, because estimated edges are not exact


@dataclass(eq=False)
class Photo3D:
    """Laying the planes over black, last to first, gives the view from where the photo was taken."""

    planes: Tensor  # uint8 (S, 4, H, W), nearest first, with straight alpha
    disparities: list[float]
    name: str = ""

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

    def view(self, translation: Triple = (0.0, 0.0, 0.0)) -> np.ndarray:
        """The picture, uint8 (H, W, 3), with the scene moved by (right, down, away). The nearest thing is 1 away."""
        return next(self.views([translation]))

    def views(self, translations: Tensor | Sequence[Triple]) -> Iterator[np.ndarray]:
        at_once = max(1, (_CPU_PIXELS if self.planes.is_cpu else _GPU_PIXELS) // self.planes[0, 0].numel())
        for part in torch.as_tensor(translations, dtype=torch.float32).cpu().split(at_once):
            yield from pictures.from_tensor(self.render(part))

    def render(self, translations: Tensor) -> Tensor:
        """Views (N, 3, H, W) in 0..1 for translations (N, 3), under which each plane is only scaled and shifted."""
        device, moves = self.planes.device, translations.cpu().numpy()
        canvas = torch.zeros(len(moves), 3, *self.size, device=device)
        for plane, disparity, box in reversed(list(zip(self.planes, self.disparities, self._boxes, strict=True))):
            if box is None:
                continue
            zoom = 1 + moves[:, 2:] * disparity
            (rows, y), (columns, x) = (
                _samples(side, span, zoom, moves[:, axis, None] * disparity, device)
                for side, span, axis in zip(self.size, box, (1, 0), strict=True)
            )
            if not x.numel() or not y.numel():
                continue
            texture = plane[:, box[0], box[1]] / 255
            texture[:3] *= texture[3:]  # so that the colours of empty pixels do not bleed
            grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), -1)
            layer = F.grid_sample(texture.expand(len(moves), -1, -1, -1), grid, "bilinear", "border", False)
            if (zoom <= 0).any():  # the camera has passed this plane
                layer[torch.from_numpy(zoom[:, 0] <= 0)] = 0
            window = canvas[..., rows, columns]
            window.addcmul_(window, layer[:, 3:], value=-1).add_(layer[:, :3])
        return canvas

    @cached_property
    def _boxes(self) -> list[tuple[slice, slice] | None]:
        """The rows and columns that hold all of each plane with an empty pixel around it, or `None` if it is empty."""

        def span(used: Tensor) -> slice:
            positions = used.nonzero()
            return slice(max(0, int(positions[0]) - 1), min(len(used), int(positions[-1]) + 2))

        return [(span(alpha.amax(1)), span(alpha.amax(0))) if alpha.max() else None for alpha in self.planes[:, 3]]


def _samples(side: int, span: slice, zoom: np.ndarray, shift: np.ndarray, device: torch.device) -> tuple[slice, Tensor]:
    """Along one axis: the pixels that see `span` of a plane in any view, and where they sample it, from -1 to 1."""
    positions = (zoom * (np.arange(side) - side / 2) + side * (0.5 - FOCAL * shift)).clip(0, side - 1)
    seeing = np.flatnonzero(((positions >= span.start) & (positions <= span.stop - 1)).any(0))
    pixels = slice(seeing[0], seeing[-1] + 1) if len(seeing) else slice(0, 0)
    scaled = (2 * (positions[:, pixels] - span.start) + 1) / (span.stop - span.start) - 1
    return pixels, torch.from_numpy(scaled).to(device, torch.float32)


def sliced(image: np.ndarray, disparity: np.ndarray, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Colour, opacity and disparities of up to `count` planes, cut from a uint8 photo by its disparity alone.

    Each pixel goes to the closest plane. Behind nearer things, a plane continues wherever it is the closest of what
    lies behind them, so holes are filled from the background side.
    """
    rim = 2 * (max(disparity.shape) // _RIM) + 1
    disparity = cv2.dilate(disparity, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (rim, rim)))
    centres = np.unique(disparity_centres(disparity, count))[::-1]
    used, labels = np.unique(np.digitize(disparity, (centres[1:] + centres[:-1]) / 2), return_inverse=True)
    colours, opacities = [], []
    for number in range(len(used)):
        behind = labels >= number
        closest = maps.nearest(behind)
        # Copying the closest pixel draws streaks, which the blur takes out.
        blurred = cv2.blur(image[closest], (3 * rim, 3 * rim))
        near_by = cv2.dilate(behind.astype(np.uint8), np.ones((rim, rim), np.uint8)).astype(bool)
        colours.append(np.where(near_by[..., None], image[closest], blurred))
        opacities.append(labels[closest] == number)
    colour = torch.from_numpy(np.stack(colours)).permute(0, 3, 1, 2) / 255
    return colour, torch.from_numpy(np.stack(opacities)).float(), torch.from_numpy(centres[used]).float()
