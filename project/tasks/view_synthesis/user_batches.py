"""The user's own batches of photos and disparities, turned into what the two stages train on."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from project.data import pictures, seeding
from project.data.samples import Batch
from project.engine.task_hooks import Facts
from project.engine.user_data import check_images, require_parts
from project.errors import UserError
from project.tasks.view_synthesis.data import PhotoData
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.network import SMALLEST, STRIDE
from project.tasks.view_synthesis.rendering.mesh import warp
from project.tasks.view_synthesis.warpback.pairs import background_filled, complete_pair


def batch_facts(batch: Batch, settings: PhotoData) -> Facts:
    require_parts(batch, "image", "disparity")
    return settings.facts() | {"image_size": tuple(_training_images(batch["image"]).shape[2:])}


def warp_back(batch: Batch, settings: PhotoData, make: Callable[..., Batch], training: bool) -> Batch:
    """Prepare the maps as those from files are, draw a pose for each photo, and `make` the stage's batch."""
    require_parts(batch, "image", "disparity")
    image = _training_images(batch["image"])
    size = (image.shape[2], image.shape[3])
    prepared = [maps.prepared(values, size, settings.antialias) for values in _read_maps(batch, settings.depth)]
    disparity = torch.from_numpy(np.stack(prepared))[:, None].to(image.device)
    if training:
        uniform = torch.rand(len(image), 12).numpy()
    else:
        # Seeded by the photo's pixels, its pose is the same in any order, in any batch and on any device.
        checksums = [zlib.crc32(photo.tobytes()) for photo in pictures.from_tensor(image)]
        uniform = np.stack([seeding.generator(settings.seed, checksum, "pose").random(12) for checksum in checksums])
    with torch.no_grad(), torch.autocast(image.device.type, enabled=False):
        return make(image, disparity, settings.poses.draw(uniform).to(image.device))


def ready_pair(batch: Batch, planes: int, refine: bool) -> Batch:
    """Real pairs. Their disparity is not stretched, since it must keep the scale of the pose's translation."""
    require_parts(batch, "image", "disparity", "target", "pose")
    source, target, pose = _training_images(batch["image"]), _float_images(batch["target"]), batch["pose"]
    if not isinstance(pose, Tensor) or pose.shape != (len(source), 4, 4):
        raise UserError("A batch's pose must be a tensor (N, 4, 4) that leads from the image's camera to the target's.")
    values = _read_maps(batch, depth=False)
    if target.shape != source.shape or any(one.shape != source.shape[2:] for one in values):
        raise UserError("In a batch of pairs, the image, its disparity and the target must have one size.")
    disparity, pose = torch.from_numpy(np.stack(values))[:, None].to(source.device), pose.float()
    if disparity.min() < 0 or disparity.max() > 1:
        raise UserError("A pair's disparity must be in 0..1. Divide it by its maximum, and multiply the translation.")
    with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
        target_disparity = background_filled(warp(source, disparity, pose))[1]
        pair = {"source": source, "source_disparity": disparity, "target": target, "pose": pose}
        return complete_pair(pair | {"target_disparity": target_disparity}, planes, refine)


def predict_arguments(batch: Batch, settings: PhotoData) -> dict[str, Any]:
    """The arguments of `predict` for a batch, which may lack its disparity."""
    require_parts(batch, "image")
    photos = list(pictures.from_tensor(_float_images(batch["image"])))
    return {"inputs": photos, "disparity": _read_maps(batch, settings.depth) if "disparity" in batch else None}


def _float_images(images: Any) -> Tensor:
    check_images(images, normalised=True)  # the range is checked here, since these tasks have no `mean` to suggest
    images = images.float() if images.is_floating_point() else images / 255
    if not -0.1 <= images.min() <= images.max() <= 1.1:
        raise UserError("The images must be uint8 or in 0..1, since they are rendered. Leave out Normalize.")
    return images.clamp(0, 1)


def _training_images(images: Any) -> Tensor:
    images = _float_images(images)
    height, width = images.shape[2:]
    if any(side % STRIDE or side < SMALLEST for side in (height, width)):
        raise UserError(f"The images are {height} x {width}. Crop them to multiples of {STRIDE}, from {SMALLEST} on.")
    return images


def _read_maps(batch: Batch, depth: bool) -> list[np.ndarray]:
    size = tuple(batch["image"].shape[2:])
    try:
        arrays = [one.float().cpu().numpy() if isinstance(one, Tensor) else one for one in batch["disparity"]]
        values = [maps.one_channel(_channels_last(np.asarray(array))) for array in arrays]
        for one in values:
            maps.check_upright((len(one), one.shape[1]), size)
        return [maps.to_disparity(one, depth) for one in values]
    except maps.MapError as error:
        raise UserError(f"A batch's disparity must be (N, H, W) or (N, 1, H, W). One map is {error}.") from error


def _channels_last(values: np.ndarray) -> np.ndarray:
    """A grey Pillow image is collated as three equal channels."""
    return np.moveaxis(values, 0, 2) if values.ndim == 3 and len(values) == 3 else values
