"""From sliced planes to a 3D photo, and to what a `Corrector` trains on."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from project.data import pictures
from project.data.threads import start_map
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering.camera import Cameras
from project.tasks.view_synthesis.rendering.compositing import Layer, composite
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.slicing.corrector import Corrector
from project.tasks.view_synthesis.slicing.planes import Slices, slice_photo


def correct(slices: Slices, image: np.ndarray, disparity: np.ndarray, net: Corrector, size: maps.Size) -> None:
    """Add the network's correction to the planes. It looks at the photo at `size`."""
    assert slices.clues is not None
    device = net.head.weight.device
    inputs = [torch.from_numpy(np.atleast_3d(part)) for part in (image / np.float32(255), disparity, slices.clues)]
    inputs = [part.to(device).permute(2, 0, 1)[None] for part in inputs]
    mix = net.mix(*(F.interpolate(part, size, mode="area") for part in inputs))
    hidden = np.nonzero(slices.backdrop >= 0)
    change = 255 * net.correction(mix, inputs[2])[0].permute(1, 2, 0).cpu().numpy()[hidden]
    colours, at = slices.rgba[..., :3], (slices.backdrop[hidden], *hidden)
    colours[at] = np.rint(colours[at] + change).clip(0, 255)


def as_photo3d(slices: Slices, photo: np.ndarray, disparity: np.ndarray, name: str, device: torch.device) -> Photo3D:
    """The planes at the size of `photo`, which may be larger than what was sliced."""
    rgba = slices.rgba if slices.rgba.shape[1:3] == photo.shape[:2] else _enlarged(slices.rgba, photo)
    planes, relief = torch.from_numpy(rgba).to(device).permute(0, 3, 1, 2), torch.from_numpy(slices.relief).to(device)
    return Photo3D(planes, slices.disparities.tolist(), name, relief, disparity)


def _enlarged(rgba: np.ndarray, photo: np.ndarray) -> np.ndarray:
    """Where they are seen, the planes share out the detail by which they fall short of the photo."""
    height, width = photo.shape[:2]
    planes, detail = np.zeros((len(rgba), height * width, 4), np.uint8), photo.reshape(-1, 3).astype(np.float32)
    reaching, effect, visible = np.ones(len(detail), np.float32), np.zeros(len(detail), np.float32), []
    for plane, small in zip(planes, rgba, strict=True):
        plane[:] = np.asarray(Image.fromarray(small).resize((width, height), Image.Resampling.BILINEAR)).reshape(-1, 4)
        seen = np.flatnonzero((plane[:, 3] > 0) & (reaching > 1e-3))
        light = reaching[seen]
        weights = light * (plane[seen, 3] / np.float32(255))
        detail[seen] -= weights[:, None] * plane[seen, :3]
        effect[seen] += weights * light
        reaching[seen] -= weights
        visible.append((seen, light, weights))
    for plane, (seen, light, weights) in zip(planes, visible, strict=True):
        before, share = plane[seen, :3], light / effect[seen].clip(1e-6)
        plane[seen, :3] = after = np.rint(before + share[:, None] * detail[seen]).clip(0, 255)
        detail[seen] -= weights[:, None] * (after - before)  # what does not fit this plane's range goes to the next
        effect[seen] -= weights * light
    return planes.reshape(-1, height, width, 4)


def untrained_views(pair: dict[str, Tensor], count: int, threads: int = 1) -> dict[str, Tensor]:
    """For each pair: the source's `clues`; the `untrained` target view; and what that has `revealed` of the backdrop.

    The last is the backdrop's share of each pixel, and the x and y from -1 to 1 of where it is sampled. The planes'
    geometry is not learned, so this is all the rendering that training needs, and it happens beside the step.
    """
    images, device = pictures.from_tensor(pair["source"]), pair["source"].device
    disparities, size = pair["source_disparity"][:, 0].cpu().numpy(), (images.shape[1], images.shape[2])
    y, x = torch.meshgrid(*((2 * torch.arange(n, device=device) + 1) / n - 1 for n in size), indexing="ij")
    marks = 255 * torch.stack([torch.ones_like(x), x, y])

    def one(index: int) -> Tensor:
        slices = slice_photo(np.ascontiguousarray(images[index]), disparities[index], count, with_clues=True)
        parts = (slices.rgba, slices.relief, slices.backdrop, slices.clues)
        rgba, relief, backdrop, clues = (torch.from_numpy(part).to(device) for part in parts)
        planes = (
            torch.cat([marks * (backdrop == number), plane.permute(2, 0, 1)]) for number, plane in enumerate(rgba)
        )
        layers = filter(None, map(Layer.of, planes, slices.disparities.tolist(), relief))
        view = composite(layers, Cameras.of(pair["pose"][index : index + 1]), size, size, channels=6)[0]
        return torch.cat([view[:1], view[1:3] / view[:1].clamp(min=1e-6), view[3:], clues.permute(2, 0, 1)])

    stacked = torch.stack(list(start_map(one, range(len(images)), threads)()))
    return {"revealed": stacked[:, :3], "untrained": stacked[:, 3:6], "clues": stacked[:, 6:]}
