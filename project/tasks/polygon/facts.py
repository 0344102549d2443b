"""What a model takes from its data, and keeps in its checkpoints. `model` is the task, for its settings."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from project.engine.task_hooks import Facts
from project.engine.user_data import UserBatches, check_images
from project.errors import UserError
from project.tasks.polygon.data import PolygonData
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.shapes import vertex_count
from project.tasks.polygon.user_data import find_geometry, tile_images, tile_shapes

_MOST_SLOTS = 512  # the link scores grow with their square
_OVERLAP = 34 / 224  # of a tile


def facts_of_files(model: Any, data: PolygonData, inherited: Facts) -> Facts:
    if model.geometry not in (None, data.kind):
        raise UserError(f"model.geometry is for your own Dataset. For files, set data.geometry={model.geometry}.")
    tiles = {"image_size": data.image_size, "overlap": data.tile_overlap, "exif": data.exif}
    head = _of_head(model, data.training_size, (data.training or data.validation).vertex_counts, inherited)
    return tiles | head | {"geometry": data.kind, "look": asdict(data.profile)}


def facts_of_batches(model: Any, batches: UserBatches, inherited: Facts) -> Facts:
    images = tile_images(batches.first)
    check_images(images, normalised=model.mean is not None)
    size = images.shape[-1]
    geometry = model.geometry or find_geometry(batches) or inherited.get("geometry", "polygons")

    def counts() -> list[int]:
        return [vertex_count(shapes) for batch in batches for shapes in tile_shapes(batch, geometry, size)]

    tiles = {"image_size": size, "overlap": int(size * _OVERLAP + 1e-9), "exif": True}
    return tiles | _of_head(model, size, counts, inherited) | {"geometry": geometry, "look": asdict(ImageryProfile())}


def facts_of_original(slots: int, geometry: str, resolution: float | None) -> Facts:
    profile = ImageryProfile([resolution] * 2 if resolution else None, values="scene")
    tiles = {"image_size": 224, "overlap": 44, "exif": False, "geometry": geometry, "look": asdict(profile)}
    return tiles | {"head": "sequence", "pooled": True, "slots": slots, "bins": 224}


def _of_head(model: Any, size: int, vertex_counts: Callable[[], Any], inherited: Facts) -> Facts:
    """`pooled` says that `iou` is that of the stitched map. Checkpoints without it have the mean over tiles."""
    if model.is_dense:
        return {"head": "dense", "pooled": True, "crop_size": size}
    slots = model.slots
    if slots == "auto":  # the most crowded tile's, and a tenth more for crops that were not sampled
        slots = inherited.get("slots") or min(8 * math.ceil(max(1.1 * max(vertex_counts()), 1) / 8), _MOST_SLOTS)
    tokens = {"slots": slots, "bins": model.bins or inherited.get("bins", size + 1)}
    return {"head": "sequence", "pooled": True, "with_maps": model.dense_weight > 0} | tokens
