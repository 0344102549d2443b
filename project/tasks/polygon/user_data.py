"""Tiles and their shapes from the user's own Dataset or DataLoader."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import shapely
import torch

from project.data.datasets import named_parts
from project.data.samples import Batch, stack
from project.engine.user_data import check_images, require_parts
from project.errors import UserError
from project.tasks.polygon.data import PolygonData
from project.tasks.polygon.dense.targets import dense_targets
from project.tasks.polygon.shapes import DIMENSION, Geometry, Shapes, as_shapes, clipped, parts
from project.tasks.polygon.tokens import Vocabulary

_FORM = "A tile's shapes must be shapely geometries, or arrays (vertices, 2) of x and y in pixels."
_CURE = "Give the DataLoader collate_fn=project.tasks.polygon.collate."


def collate(samples: Sequence[Any]) -> Batch:
    """A `collate_fn` that stacks the images, and keeps each tile's shapes apart."""
    named = [named_parts(sample, PolygonData.sample_keys) for sample in samples]
    batch: Batch = {key: tuple(sample[key] for sample in named) for key in named[0]}
    return batch | {"image": tile_images(batch)}


def tile_images(batch: Batch, size: int | None = None, bands: int = 3) -> torch.Tensor:
    """The batch's images (N, 3, S, S). If `size` is given, S must be that."""
    require_parts(batch, "image")
    images = batch["image"]
    is_list = isinstance(images, list | tuple) and all(isinstance(i, torch.Tensor | np.ndarray) for i in images)
    if is_list and len({tuple(image.shape) for image in images}) == 1:
        images = torch.stack([torch.as_tensor(image) for image in images])
    check_images(images, bands, normalised=True)
    height, width = images.shape[2:]
    if height != width or size not in (None, width):
        needed = f"tiles of {size} x {size} pixels" if size else "square tiles"
        raise UserError(f"This model takes {needed}, and these are {width} x {height}. Crop or resize them.")
    return images


def tile_shapes(batch: Batch, geometry: Geometry, size: int) -> list[Shapes]:
    """Each tile's single, valid polygons or lines, clipped to the tile."""
    tiles = []
    for entries in _by_tile(batch):
        shapes = as_shapes(_as_geometry(entry, geometry) for entry in entries)
        if (shapely.get_dimensions(shapes[~shapely.is_empty(shapes)]) != DIMENSION[geometry]).any():
            raise UserError(f"This model draws {geometry}, but a tile has shapes of another kind. Set model.geometry.")
        tiles.append(clipped(parts(shapes, geometry), shapely.box(0, 0, size, size), geometry))
    return tiles


def with_targets(
    batch: Batch, images: torch.Tensor, geometry: Geometry, vocabulary: Vocabulary | None, with_maps: bool
) -> Batch:
    shapes = tile_shapes(batch, geometry, size := images.shape[-1])
    batch = batch | {"image": images, "shapes": shapes}
    if with_maps:
        batch |= stack([{"maps": dense_targets(tile, size, geometry)} for tile in shapes])
    if vocabulary:
        batch |= stack([dict(zip(("tokens", "successors"), vocabulary.encode(tile), strict=True)) for tile in shapes])
    return batch


def find_geometry(batches: Iterable[Batch]) -> Geometry | None:
    """The kind of the first shape. An array of vertices could be either, and gives `None`."""
    first = next((entry for batch in batches for entries in _by_tile(batch) for entry in entries), None)
    if not isinstance(first, shapely.Geometry):
        return None
    return "lines" if shapely.get_dimensions(first) == DIMENSION["lines"] else "polygons"


def _by_tile(batch: Batch) -> list[list[Any]]:
    require_parts(batch, "image", "shapes")
    tiles, count = batch["shapes"], len(batch["image"])
    # torch's default collation turns each sample's list of K arrays into K tensors (N, vertices, 2).
    if isinstance(tiles, list) and all(torch.is_tensor(t) and t.ndim == 3 and len(t) == count for t in tiles):
        if len(tiles) == count > 1:
            raise UserError(f"These {count} tensors could each hold a tile's shapes, or one of every tile. {_CURE}")
        tiles = [[shape[index] for shape in tiles] for index in range(count)]
    try:
        entries = [list(shapely.get_parts(tile) if isinstance(tile, shapely.Geometry) else tile) for tile in tiles]
    except TypeError:
        raise UserError(_FORM) from None
    if len(entries) != count:
        raise UserError(f"A batch has {count} images, but shapes for {len(entries)}. {_CURE}")
    return entries


def _as_geometry(entry: Any, geometry: Geometry) -> shapely.Geometry:
    """Vertices that are NaN are padding."""
    if isinstance(entry, shapely.Geometry):
        return entry
    try:
        points = np.asarray(entry.cpu() if torch.is_tensor(entry) else entry, float)
    except (TypeError, ValueError):
        raise UserError(_FORM) from None
    if points.ndim != 2 or points.shape[1] != 2:
        raise UserError(f"{_FORM} One has the shape {points.shape}.")
    points = points[~np.isnan(points).any(1)]
    if 0 < len(points) <= DIMENSION[geometry]:
        raise UserError(f"A shape has {len(points)} vertices, which is too few for {geometry}.")
    kind = shapely.Polygon if geometry == "polygons" else shapely.LineString
    return kind(points) if len(points) else kind()
