"""What a model takes from its data, and keeps in its checkpoints. `model` is the task, for its settings."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from project.engine.distributed import from_all_ranks
from project.engine.task_hooks import Facts
from project.engine.user_data import UserBatches, check_images
from project.errors import UserError
from project.tasks.polygon.data import PolygonData
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.shapes import vertex_count
from project.tasks.polygon.user_data import find_geometry, tile_images, tile_shapes

_ORIGINAL_SLOTS = 192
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
        # A stream may be endless, or readable only once, so only `auto` reads all of it.
        is_stream = isinstance(batches.loader, Iterator) or isinstance(batches.dataset, IterableDataset)
        counted = [batches.first] if is_stream and model.slots is None else batches
        tiles = (shapes for batch in counted for shapes in tile_shapes(batch, geometry, size))
        return from_all_ranks(max(map(vertex_count, tiles), default=0))

    tiles = {"image_size": size, "overlap": int(size * _OVERLAP + 1e-9), "exif": True}
    return tiles | _of_head(model, size, counts, inherited) | {"geometry": geometry, "look": asdict(ImageryProfile())}


def facts_of_original(slots: int, geometry: str, resolution: float | None) -> Facts:
    profile = ImageryProfile([resolution] * 2 if resolution else None, values="scene")
    tiles = {"image_size": 224, "overlap": 44, "exif": False, "geometry": geometry, "look": asdict(profile)}
    return tiles | {"head": "sequence", "pooled": True, "slots": slots, "bins": 224}


def _of_head(model: Any, size: int, vertex_counts: Callable[[], Sequence[int] | np.ndarray], inherited: Facts) -> Facts:
    """`pooled` says that `iou` is that of the stitched map. Checkpoints without it have the mean over tiles."""
    if model.is_dense:
        return {"head": "dense", "pooled": True, "crop_size": size}
    slots = model.slots
    if slots in (None, "auto"):
        slots = _slots_for(int(max(vertex_counts())), inherited.get("slots", _ORIGINAL_SLOTS if slots is None else 8))
    tokens = {"slots": slots, "bins": model.bins or inherited.get("bins", size + 1)}
    return {"head": "sequence", "pooled": True, "with_maps": model.dense_weight > 0} | tokens


def _slots_for(most_vertices: int, least: int) -> int:
    """Enough for the most crowded tile, and a tenth more for crops that were not sampled."""
    if most_vertices > max(least, _MOST_SLOTS):
        raise UserError(
            f"A tile has {most_vertices:,} vertices, and Pix2Poly takes up to {_MOST_SLOTS} unless model.slots is a "
            "number. Simplify the labels with data.simplify=1, use a finer data.resolution, or use model.head=dense."
        )
    return max(least, min(8 * math.ceil(1.1 * most_vertices / 8), _MOST_SLOTS))
