"""From the blocks on one side of the split to the regions that are tiled."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from project.data import seeding
from project.data.split_record import SplitRecord
from project.tasks.polygon.geo.blocks import ENOUGH_SCENES, Blocks, block_fingerprint
from project.tasks.polygon.geo.tiling import Region, Tiles
from project.tasks.polygon.shapes import moved, parts

_ENOUGH_BLOCKS, _LARGEST_BLOCK = 40, 8
_GRID_BLOCK = -1  # in place of a block's number in its file


def regions_of(blocks: Blocks, avoided: Blocks | None = None) -> list[Region]:
    """Each whole scene, or each connected part of one, without the ground that `avoided` also shows."""
    if (on_grid := blocks["number"] == _GRID_BLOCK).any():
        return list(map(Region, blocks["scene"][on_grid].tolist(), shapely.polygons(blocks["corners"][on_grid])))
    counts, regions = np.bincount(blocks.columns["scene"]), []
    scenes, boxes = blocks["scene"], shapely.polygons(blocks["corners"])
    first, second = blocks.meeting(avoided) if avoided else (np.empty(0, int),) * 2
    others = avoided.on_ground()[second] if avoided else np.empty(0, object)
    for rows in _by_scene(scenes):
        scene = blocks.scenes[number := int(scenes[rows[0]])]
        outline = shapely.box(0, 0, *scene["size"][::-1])
        if len(rows) < counts[number]:
            outline = _united(boxes[rows])
        if scene["labelled"]:
            outline &= shapely.from_wkt(scene["labelled"])
        if len(near := others[scenes[first] == number]):
            outline -= _united(moved(near, np.linalg.inv(scene["transform"])))
        regions += [Region(number, part) for part in parts(outline.simplify(0), "polygons")]
    return regions


def described(blocks: Blocks) -> Iterator[dict[str, Any]]:
    """The scene and bounds of each group of blocks."""
    on_grid = blocks["number"] == _GRID_BLOCK
    blocks = blocks.only(on_grid) if on_grid.any() else blocks
    scenes, groups, ground = blocks["scene"], blocks["group"], blocks.on_ground()
    for rows in _by_scene(scenes):
        scene = blocks.scenes[scenes[rows[0]]]
        for group in dict.fromkeys(groups[rows]):
            bounds = shapely.total_bounds(ground[rows[groups[rows] == group]]).tolist()
            yield {"scene": scene["name"], "crs": scene["crs"], "bounds": bounds}


def _by_scene(scenes: np.ndarray) -> list[np.ndarray]:
    order = scenes.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(scenes[order])) + 1) if len(order) else []


def _united(boxes: Any) -> Any:
    # The offset keeps two files from rounding their common edge in different directions.
    return shapely.union_all(parts(shapely.transform(boxes, lambda points: (points + 0.01).round()), "polygons"))


def as_in_format_1(
    pool: Blocks, record: SplitRecord, size: int, overlap: int, hold_out: str, cut: Callable[[list[Region]], Tiles]
) -> Blocks:
    """`pool`, fit for the split of a run that began in format 1, if `record` is of one.

    Those runs held out scenes, or blocks of the tile grid, by position. Such blocks join the pool and are the ones
    that are tiled. The files' own blocks stay beside them, so that the record also holds under other tile settings.
    """
    regions, by_block = _grid_regions(pool, size, overlap, hold_out)
    extended = _with_grid_blocks(pool, regions) if by_block and record else pool
    if (settings := record.positional) is None:
        added = extended.fingerprints.only(extended["number"] == _GRID_BLOCK)
        if not (known := np.logical_or(*record.sides(added, resaved=False))).any():
            return pool
        return extended.only(np.concatenate([np.ones(len(pool.rows), bool), known]))
    tiles = cut(regions)
    units, inverse = np.unique(tiles.column("region"), return_inverse=True)
    labelled = np.bincount(inverse, tiles.column("vertices")) > 0
    held = seeding.hold_out(len(units), settings["val_fraction"], settings["seed"], labelled)
    if np.count_nonzero(~held[inverse]) != settings["size"]:
        return pool
    trained: dict[int, list[Any]] = {scene: [] for scene in np.unique(pool["scene"])}
    for unit in units[~held]:
        trained[regions[unit].scene].append(regions[unit].outline)
    outlines = {scene: shapely.union_all(boxes) for scene, boxes in trained.items()}
    shared = shapely.intersection(shapely.polygons(pool["corners"]), [outlines[scene] for scene in pool["scene"]])
    untouched = shapely.area(shared) < 1
    if not by_block:
        return replace(pool, held_by_position=untouched)
    kept = np.concatenate([np.ones(len(pool.rows), bool), np.isin(np.arange(len(regions)), units)])
    return replace(extended.only(kept), held_by_position=np.concatenate([untouched, held]))


def _grid_regions(pool: Blocks, size: int, overlap: int, hold_out: str) -> tuple[list[Region], bool]:
    numbers = np.unique(pool["scene"]).tolist()
    areas, stride = np.array([pool.scenes[number]["area"] for number in numbers]), size - overlap
    few = len(areas) < ENOUGH_SCENES or areas.max() > areas.sum() / 4
    by_block = hold_out == "block" or (hold_out == "auto" and few)
    side = overlap + stride * int(np.clip(math.sqrt(areas.sum() / _ENOUGH_BLOCKS) // stride, 1, _LARGEST_BLOCK))

    def edges(length: int) -> Iterator[tuple[int, int]]:
        return itertools.pairwise([0, *(range(side, length - size + 1, side) if by_block else ()), length])

    return [
        Region(number, shapely.box(left, top, right, bottom))
        for number in numbers
        for (top, bottom), (left, right) in itertools.product(*map(edges, pool.scenes[number]["size"]))
    ], by_block


def _with_grid_blocks(pool: Blocks, regions: list[Region]) -> Blocks:
    scenes, first = np.unique(pool["scene"], return_index=True)
    like = pool.rows[first[np.searchsorted(scenes, [region.scene for region in regions])]]
    added = {name: column[like] for name, column in pool.columns.items()}
    digests = [
        block_fingerprint((digest, 0), "grid", *map(round, region.outline.bounds))[0]
        for digest, region in zip(added["digest"].tolist(), regions, strict=True)
    ]
    added |= {
        "number": np.full(len(like), _GRID_BLOCK),
        "corners": np.array([shapely.get_coordinates(region.outline)[:4] for region in regions]),
        "digest": np.array(digests, np.uint64),
        "perceptual": np.zeros(len(like), np.uint64),
    }
    columns = {name: np.concatenate([column, added[name]]) for name, column in pool.columns.items()}
    count = len(columns["scene"])
    rows = np.concatenate([pool.rows, np.arange(count - len(like), count)])
    return replace(pool, columns=columns | {"group": np.arange(count)}, rows=rows)
