"""Cutting the regions of one side of the split into labelled tiles, once, into the cache."""

import functools
import itertools
import mmap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from tqdm import tqdm

from project.data.store.cache import make_room
from project.data.threads import stream_map
from project.tasks.polygon.geo.layouts import SceneFinder
from project.tasks.polygon.geo.mosaic import ImageryProfile, Mosaic, Window, origins
from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.shapes import (
    MASK_TOLERANCE,
    Geometry,
    Shapes,
    as_shapes,
    clipped,
    mask_shapes,
    moved,
    shift,
    vertex_count,
)
from project.tasks.polygon.tokens import Detections

_TILES, _REGIONS, _PIXELS = "tiles.arrow", "regions.arrow", "tiles.bin"
_TILE_COLUMNS = ("scene", "region", "x", "y", "width", "height", "offset", "vertices", "labels", "share")


class Region(NamedTuple):
    """A polygon in a scene's pixels that is tiled by itself. Its tiles are black beyond it."""

    scene: int
    outline: Any

    def starts(self, size: int, overlap: int) -> tuple[list[int], list[int]]:
        """Where its tiles start, along x and y."""
        left, top, right, bottom = map(round, self.outline.bounds)
        xs, ys = origins(right - left, size, overlap), origins(bottom - top, size, overlap)
        return [left + x for x in xs], [top + y for y in ys]


class Tiles:
    """The tiles of one side of the split, memory-mapped. Each has the imagery's bands, and one that marks the data.

    `table` has a row for each tile. Its `share` counts its pixels of data, less its neighbours' halves of the overlaps.
    """

    def __init__(self, folder: Path, size: int, overlap: int, bands: int) -> None:
        self.folder, self.size, self.overlap, self.bands = folder, size, overlap, bands
        self.table, self._regions = (
            pa.ipc.open_file(pa.memory_map(str(folder / name))).read_all() for name in (_TILES, _REGIONS)
        )
        with (folder / _PIXELS).open("rb") as file:
            self._pixels = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._labels: dict[int, shapely.STRtree] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.size, self.overlap, self.bands)

    def __len__(self) -> int:
        return self.table.num_rows

    def column(self, name: str) -> np.ndarray:
        return self.table[name].to_numpy()

    def pixels(self, row: int) -> np.ndarray:
        """Read-only (height, width, bands + 1). A tile is smaller than `size` where its region is."""
        height, width, offset = (self.table[name][int(row)].as_py() for name in ("height", "width", "offset"))
        return np.ndarray((height, width, self.bands + 1), np.uint8, self._pixels, offset)

    def padded(self, row: int) -> np.ndarray:
        pixels = self.pixels(row)
        return np.pad(pixels, [(0, self.size - side) for side in pixels.shape[:2]] + [(0, 0)])

    def shapes(self, row: int) -> Shapes:
        """A tile's labels, in its own pixels."""
        return shapely.get_parts(shapely.from_wkb(self.table["labels"][int(row)].as_py()))

    def region(self, number: int) -> Region:
        return Region(self._regions["scene"][int(number)].as_py(), self._geometry("outline", number))

    def data_outline(self, region: int) -> Any:
        """The part of a region that has labelled imagery."""
        return self._geometry("data", region)

    def labels(self, region: int) -> shapely.STRtree:
        """A region's labels, in its scene's pixels and not cut by tiles."""
        if region not in self._labels:
            self._labels[region] = shapely.STRtree(shapely.get_parts(self._geometry("labels", region)))
        return self._labels[region]

    def window(self, region: int, left: int, top: int, right: int, bottom: int) -> np.ndarray:
        """Any box of a region's pixels, put together from its tiles."""
        pixels = np.zeros((bottom - top, right - left, self.bands + 1), np.uint8)
        rows, xs, ys = self._by_region[region]
        near = (xs < right) & (xs + self.size > left) & (ys < bottom) & (ys + self.size > top)
        for row, x, y in zip(rows[near], xs[near], ys[near], strict=True):
            part = self.pixels(row)[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
            pixels[max(y - top, 0) :, max(x - left, 0) :][: part.shape[0], : part.shape[1]] = part
        return pixels

    @functools.cached_property
    def _by_region(self) -> dict[int, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        regions, xs, ys = map(self.column, ("region", "x", "y"))
        order = regions.argsort(kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(regions[order])) + 1)
        return {int(regions[rows[0]]): (rows, xs[rows], ys[rows]) for rows in groups}

    def _geometry(self, name: str, region: int) -> Any:
        return shapely.from_wkb(self._regions[name][int(region)].as_py())


class _Cut(NamedTuple):
    x: int
    y: int
    pixels: np.ndarray
    shapes: Shapes
    outline: Any  # of its data, in the scene's pixels


@dataclass
class Tiler:
    """The settings are the data module's."""

    size: int
    overlap: int
    geometry: Geometry
    simplify: float | None
    whole_pixels: bool
    profile: ImageryProfile
    refit: bool

    def cut(self, finder: SceneFinder, regions: Sequence[Region], folder: Path) -> None:
        rows: list[tuple[Any, ...]] = []
        described = []
        area, name = sum(region.outline.area for region in regions), finder.listing.root.name
        progress = tqdm(None, f"Tiling {name}", area, leave=False, unit="px", unit_scale=True, delay=1, disable=None)
        with (folder / _PIXELS).open("wb") as blob, progress:
            blob.write(b"\0")  # an empty file cannot be mapped
            plans = self._plans(finder, regions)
            count = sum(len(corners) * self._stored_area(region) for region, _, corners in plans)
            make_room(count * (self.profile.channels + 1), finder.listing.root)
            for number, (region, mosaic, corners) in enumerate(plans):
                vectors, cuts = finder.scenes[region.scene].vectors, []
                if not number or mosaic is not plans[number - 1][1]:
                    labels = shapely.STRtree(vectors.on(mosaic, self.geometry)) if vectors else None
                limits = region.outline
                if finder.labelled_area:
                    limits = limits.intersection(shapely.union_all(finder.labelled_area.on(mosaic, "polygons")))
                starts = region.starts(self.size, self.overlap)
                for cut in self._tiles(mosaic, region, limits, corners, labels):
                    core = core_box(cut.x, cut.y, *starts, self.size)
                    place = (region.scene, number, cut.x, cut.y, *cut.pixels.shape[1::-1], blob.tell())
                    rows.append((*place, vertex_count(cut.shapes), _wkb(cut.shapes), (cut.outline & core).area))
                    blob.write(cut.pixels.tobytes())
                    cuts.append(cut._replace(pixels=np.empty(0)))
                data = shapely.union_all([cut.outline for cut in cuts]).simplify(0)
                whole = self._whole_labels(labels, cuts, data, starts)
                described.append((region.scene, shapely.to_wkb(region.outline), shapely.to_wkb(data), _wkb(whole)))
                progress.update(region.outline.area)
        _write_table(folder / _TILES, _TILE_COLUMNS, sorted(rows, key=lambda row: (row[0], row[3], row[2])))
        _write_table(folder / _REGIONS, ("scene", "outline", "data", "labels"), described)

    def _plans(self, finder: SceneFinder, regions: Sequence[Region]) -> list[tuple[Region, Mosaic, list[Any]]]:
        mosaics = {
            scene: Mosaic(finder.scenes[scene].rasters, self.profile, refit=self.refit)
            for scene in {r.scene for r in regions}
        }
        plans = []
        for region in regions:
            (xs, ys), mosaic = region.starts(self.size, self.overlap), mosaics[region.scene]
            corners = np.array(mosaic.covered(((x, y) for y in ys for x in xs), self.size)).reshape(-1, 2)
            if finder.labelled_area:
                area = shapely.STRtree(finder.labelled_area.on(mosaic, "polygons"))
                corners = corners[np.unique(area.query(shapely.box(*corners.T, *(corners + self.size).T))[0])]
            plans.append((region, mosaic, corners.tolist()))
        return plans

    def _stored_size(self, region: Region) -> tuple[int, int]:
        left, top, right, bottom = map(round, region.outline.bounds)
        return min(self.size, right - left), min(self.size, bottom - top)

    def _stored_area(self, region: Region) -> int:
        return int(np.prod(self._stored_size(region)))

    def _tiles(
        self, mosaic: Mosaic, region: Region, limits: Any, corners: list[Any], labels: shapely.STRtree | None
    ) -> Iterator[_Cut]:
        """Each tile that has imagery within `limits`, with its labels. Without `labels`, those are the masks'."""
        size, square = self.size, shapely.box(0, 0, self.size, self.size)
        masks, (width, height) = mosaic.masks() if labels is None else None, self._stored_size(region)

        def cut(corner: list[int]) -> _Cut | None:
            x, y = corner
            here, box = shift(-x, -y), moved(square, shift(x, y))
            if not (allowed := moved(limits.intersection(box), here)).area:
                return None
            image, valid = mosaic.read(x, y, size, size)
            if masks:
                mask, known = masks.read(x, y, size, size)
                valid &= known
            if not (outline := Window(image, valid).region().intersection(allowed)).area:
                return None
            if allowed.area < width * height - 0.5:
                valid[:height, :width] &= shapely.contains_xy(allowed, *(np.mgrid[:height, :width][::-1] + 0.5))
            if labels is None:
                tolerance = MASK_TOLERANCE if self.simplify is None else self.simplify
                shapes = mask_shapes(mask.max(2) > 127, self.geometry, tolerance, self.whole_pixels)
            else:
                shapes = self._simplified(moved(labels.geometries[np.sort(labels.query(box))], here))
            shapes = shapely.orient_polygons(clipped(shapes, outline, self.geometry), exterior_cw=True)
            pixels = np.dstack([image * valid[..., None], valid * np.uint8(255)])[:height, :width]
            return _Cut(x, y, pixels, shapes, moved(outline, shift(x, y)))

        yield from filter(None, stream_map(cut, corners, 8))
        mosaic.close()

    def _simplified(self, shapes: Shapes) -> Shapes:
        return shapely.simplify(shapes, self.simplify) if self.simplify else shapes

    def _whole_labels(self, labels: shapely.STRtree | None, cuts: list[_Cut], data: Any, starts: Any) -> Shapes:
        if labels is not None:
            shapely.prepare(data)
            shapes = labels.geometries[np.sort(labels.query(data, "intersects"))]
            return clipped(self._simplified(shapes), data, self.geometry)
        tiles = ((cut.x, cut.y, Detections(cut.shapes, np.ones(len(cut.shapes)))) for cut in cuts)
        stitcher = Stitcher(starts[0], starts[1], self.size, 1.0, self.geometry, 0)
        return as_shapes(shape for shape, _ in stitcher.stitch(tiles))


def core_box(x: int, y: int, xs: list[int], ys: list[int], size: int) -> Any:
    """The part of the tile at (x, y) that ends in the middle of its overlaps."""

    def ends(start: int, starts: list[int]) -> list[float]:
        seams = [starts[0], *((a + b + size) / 2 for a, b in itertools.pairwise(starts)), starts[-1] + size]
        return seams[starts.index(start) :][:2]

    (left, right), (top, bottom) = ends(x, xs), ends(y, ys)
    return shapely.box(left, top, right, bottom)


def _wkb(shapes: Shapes) -> bytes:
    return shapely.to_wkb(shapely.GeometryCollection(list(shapes)))


def _write_table(path: Path, names: Sequence[str], rows: list[tuple[Any, ...]]) -> None:
    columns = {name: [row[index] for row in rows] for index, name in enumerate(names)}
    table = pa.table(columns | {"labels": pa.array(columns["labels"], pa.large_binary())})
    with pa.ipc.new_file(str(path), table.schema) as file:
        file.write_table(table)
