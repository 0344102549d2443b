"""Cutting scenes into labelled tiles, once, into the cache."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pyarrow as pa
import shapely
from tqdm import tqdm

from project.data.store.cache import make_room
from project.data.threads import stream_map
from project.errors import UserError, format_list
from project.files import write_json
from project.tasks.polygon.geo.layouts import Scene, SceneFinder
from project.tasks.polygon.geo.mosaic import ImageryProfile, Mosaic, Window, origins
from project.tasks.polygon.geo.rasters import value_range, value_sample
from project.tasks.polygon.geo.vectors import Vectors, read_vectors, span
from project.tasks.polygon.shapes import DIMENSION, Geometry, Shapes, clipped, mask_shapes, moved, shift, vertex_count

TABLE, IMAGES, SUMMARY = "tiles.arrow", "tiles.bin", "summary.json"

_TYPICAL_SHARE = 1 / 3  # of a tile's side, which the median building may span
_WORTH_RESAMPLING = 1.25
_FINEST_FOR_ROADS = 0.3  # metres per pixel
_MASK_TOLERANCE = 1.8
_ENOUGH_SCENES, _ENOUGH_BLOCKS, _LARGEST_BLOCK = 10, 40, 8
_STRETCH = 5  # tiles a side


class Tile(NamedTuple):
    """`unit` numbers the scene or block that is held out as one. No tile reaches into another unit."""

    scene: int
    unit: int
    x: int
    y: int


@dataclass
class Tiler:
    """The settings are the data module's. A checkpoint's `profile`, if given, replaces what the data suggests."""

    size: int
    overlap: int
    geometry: Any
    resolution: Any
    values: Any
    bands: list[int] | None
    simplify: float | None
    whole_pixels: bool
    hold_out: str
    profile: ImageryProfile | None

    def cut(self, finder: SceneFinder, folder: Path) -> None:
        scenes = finder.scenes()
        area = read_vectors([finder.area]) if finder.area else None
        geometry = self._geometry(scenes)
        profile = self.profile or self._profile(
            [scene for scene in scenes if scene.split in ("", "train")] or scenes, geometry
        )
        mosaics = [Mosaic(scene.rasters, profile) for scene in scenes]
        plans = self._plan(scenes, mosaics)
        count = sum(map(len, plans))
        make_room(count * 2 * self.size**2, finder.listing.root)
        rows, stretches = [], []
        progress = tqdm(
            None, f"Tiling {finder.listing.root.name}", count, leave=False, unit="tile", delay=1, disable=None
        )
        with (folder / IMAGES).open("wb") as blob, progress:
            for scene, mosaic, plan in zip(scenes, mosaics, plans, strict=True):
                empty = []
                for tile, image, shapes in self._tiles(scene, mosaic, plan, area, geometry):
                    labels = shapely.to_wkb(shapely.GeometryCollection(list(shapes)))
                    rows.append((*tile, blob.tell(), blob.write(image), vertex_count(shapes), labels))
                    empty += [tile] * (not len(shapes))
                stretches += self._stretches(empty, mosaic)
                progress.update(len(plan))
        columns = dict(
            zip([*Tile._fields, "offset", "length", "vertices", "labels"], zip(*rows, strict=True), strict=False)
        )
        if not any(columns.get("vertices", ())):
            raise _no_labels(scenes, mosaics, area if not rows else None, geometry)
        table = pa.table(columns | {"labels": pa.array(columns["labels"], pa.large_binary())})
        with pa.ipc.new_file(str(folder / TABLE), table.schema) as file:
            file.write_table(table)
        if stretches:
            finder.notes.append(
                f"Large stretches of imagery have no labels, and teach that nothing is there: "
                f"{format_list(stretches, 3)}. "
                "If they were never labelled, give the labelled region as data.area."
            )
        described = [_described(scene, mosaic) for scene, mosaic in zip(scenes, mosaics, strict=True)]
        summary = {"geometry": geometry, "look": asdict(profile), "scenes": described}
        write_json(folder / SUMMARY, summary | {"notes": finder.notes, "unreadable": finder.unreadable})

    def _geometry(self, scenes: list[Scene]) -> Geometry:
        if self.geometry != "auto":
            return self.geometry
        files = {scene.vectors for scene in scenes if scene.vectors}
        counts = sum((np.bincount(shapely.get_dimensions(v.shapes).clip(0), minlength=3) for v in files), np.zeros(3))
        return "lines" if counts[DIMENSION["lines"]] > counts[DIMENSION["polygons"]] else "polygons"

    def _profile(self, scenes: list[Scene], geometry: Geometry) -> ImageryProfile:
        values = self.values or value_range(value_sample([r for scene in scenes for r in scene.rasters], self.bands))
        scenes = scenes[:: max(1, len(scenes) // 50)]
        grounds = [ground for scene in scenes if (ground := scene.rasters[0].ground()) is not None]
        native = np.median(grounds, 0) if grounds else None
        if self.resolution == "native":
            return ImageryProfile(None if native is None else native.tolist(), 1.0, values, self.bands)
        if self.resolution != "auto":
            if native is None:
                raise UserError(
                    f"data.resolution is in metres, but {scenes[0].rasters[0].entry.name} has no CRS. "
                    "Set it to auto or native."
                )
            return ImageryProfile([self.resolution] * 2, 1.0, values, self.bands)
        metres = None if native is None else math.sqrt(native.prod())
        if geometry == "lines":
            shrink = _FINEST_FOR_ROADS / metres if metres else 1.0
        else:
            profile = ImageryProfile(None if metres is None else [metres] * 2)
            sides = np.concatenate([_sides(scene, Mosaic(scene.rasters, profile)) for scene in scenes])
            shrink = float(np.median(sides)) / (_TYPICAL_SHARE * self.size) if len(sides) else 1.0
        shrink = shrink if shrink > _WORTH_RESAMPLING else 1.0
        if metres is None:
            return ImageryProfile(None, shrink, values, self.bands)
        return ImageryProfile([metres * shrink] * 2, 1.0, values, self.bands)

    def _plan(self, scenes: list[Scene], mosaics: list[Mosaic]) -> list[list[Tile]]:
        areas = np.array([shapely.area(mosaic.footprints.geometries).sum() for mosaic in mosaics])
        few = len(scenes) < _ENOUGH_SCENES or areas.max() > areas.sum() / 4
        undivided = not any(scene.split in ("val", "test") for scene in scenes)
        by_block = undivided and (self.hold_out == "block" or (self.hold_out == "auto" and few))
        stride = self.size - self.overlap
        side = self.overlap + stride * int(
            np.clip(math.sqrt(areas.sum() / _ENOUGH_BLOCKS) // stride, 1, _LARGEST_BLOCK)
        )

        def blocks(length: int) -> list[list[int]]:
            edges = [0, *(range(side, length - self.size + 1, side) if by_block else ()), length]
            return [[a + o for o in origins(b - a, self.size, self.overlap)] for a, b in itertools.pairwise(edges)]

        plans, units = [], itertools.count()
        for number, mosaic in enumerate(mosaics):
            plan = []
            for (ys, xs), unit in zip(
                itertools.product(blocks(mosaic.height), blocks(mosaic.width)), units, strict=False
            ):
                plan += [Tile(number, unit, *c) for c in mosaic.covered(((x, y) for y in ys for x in xs), self.size)]
            plans.append(sorted(plan, key=lambda tile: (tile.y, tile.x)))
        return plans

    def _tiles(
        self, scene: Scene, mosaic: Mosaic, plan: list[Tile], area: Vectors | None, geometry: Geometry
    ) -> Iterator[tuple[Tile, bytes, Shapes]]:
        """Each tile that has imagery, as a PNG file, with its labels."""
        size, square = self.size, shapely.box(0, 0, self.size, self.size)
        masks = None if scene.vectors else mosaic.masks()
        labels = shapely.STRtree(scene.vectors.on(mosaic, geometry) if scene.vectors else [])
        limits = shapely.union_all(area.on(mosaic, "polygons")) if area else None

        def cut(tile: Tile) -> tuple[Tile, bytes, Shapes] | None:
            here, box = shift(-tile.x, -tile.y), moved(square, shift(tile.x, tile.y))
            allowed = square if limits is None else moved(limits.intersection(box), here)
            if not allowed.area:
                return None
            image, valid = mosaic.read(tile.x, tile.y, size, size)
            region = Window(image, valid).region().intersection(allowed)
            if not region.area:
                return None
            if allowed.area < square.area - 0.5:
                image[~shapely.contains_xy(allowed, *(np.mgrid[:size, :size][::-1] + 0.5))] = 0
            if masks:
                mask = masks.read(tile.x, tile.y, size, size).image.max(2) > 127
                tolerance = _MASK_TOLERANCE if self.simplify is None else self.simplify
                shapes = mask_shapes(mask, geometry, tolerance, self.whole_pixels)
            else:
                shapes = moved(labels.geometries[np.sort(labels.query(box))], here)
                shapes = shapely.simplify(shapes, self.simplify) if self.simplify else shapes
            shapes = shapely.orient_polygons(clipped(shapes, region, geometry), exterior_cw=True)
            return tile, cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes(), shapes

        yield from filter(None, stream_map(cut, plan, 8))
        mosaic.close()

    def _stretches(self, empty: list[Tile], mosaic: Mosaic) -> list[str]:
        if len(empty) < _STRETCH**2:
            return []
        bare = shapely.union_all([shapely.box(t.x, t.y, t.x + self.size, t.y + self.size) for t in empty])
        reach = _STRETCH * (self.size - self.overlap) / 2
        return [
            f"{part.area / self.size**2:,.0f} tiles' worth at {span(moved(part, mosaic.transform), mosaic.crs)}"
            + f" in {Path(mosaic.name).name}" * (len(mosaic.rasters) == 1)
            for part in sorted(shapely.get_parts(bare), key=lambda part: -part.area)
            if not part.buffer(-reach, join_style="mitre").is_empty
        ]


def _sides(scene: Scene, mosaic: Mosaic, most: int = 2048) -> np.ndarray:
    """The longer side of each building's box, in the mosaic's pixels. Masks are sampled at their middle."""
    if scene.vectors:
        shapes = scene.vectors.on(mosaic, "polygons")
    else:
        width, height = min(mosaic.width, most), min(mosaic.height, most)
        window = mosaic.masks().read((mosaic.width - width) // 2, (mosaic.height - height) // 2, width, height)
        shapes = mask_shapes(window.image.max(2) > 127, "polygons", _MASK_TOLERANCE)
    bounds = shapely.bounds(shapes)
    return (bounds[:, 2:] - bounds[:, :2]).max(1)


def _described(scene: Scene, mosaic: Mosaic) -> dict[str, Any]:
    mask = scene.rasters[0].mask if len(scene.rasters) == 1 and (mosaic.scale == 1).all() else None
    return {
        "name": mosaic.name,
        "split": scene.split,
        "files": len(scene.rasters),
        "size": [mosaic.height, mosaic.width],
        "crs": mosaic.crs,
        "transform": mosaic.transform.tolist(),
        "mask": mask and mask.entry.name,
    }


def _no_labels(scenes: list[Scene], mosaics: list[Mosaic], area: Vectors | None, geometry: Geometry) -> UserError:
    crs = mosaics[0].crs
    imagery = span([mosaic.outline for mosaic in mosaics if mosaic.crs == crs], crs)
    vectors = area or next((scene.vectors for scene in scenes if scene.vectors and len(scene.vectors.shapes)), None)
    if vectors is None:
        return UserError(
            f"The labels of {format_list((mosaic.name for mosaic in mosaics), 2)} are all empty. Check them."
        )
    return UserError(
        f"No {'polygons' if area else geometry} of {vectors.name} lie on the imagery. They span {vectors.span(crs)}, "
        f"and the imagery spans {imagery}. Check that both show one place, and that each file names its true CRS."
    )
