"""What a root holds, found once and kept in the cache: its scenes, their blocks, and how to show its imagery."""

import json
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from project.data.threads import stream_map
from project.errors import UserError, format_list
from project.files import write_arrays, write_json
from project.tasks.polygon.geo.blocks import block_boxes, block_fingerprint, file_fingerprint
from project.tasks.polygon.geo.coverage import labelled_region
from project.tasks.polygon.geo.layouts import Scene, SceneFinder
from project.tasks.polygon.geo.mosaic import ImageryProfile, Mosaic
from project.tasks.polygon.geo.rasters import value_range, value_sample
from project.tasks.polygon.geo.vectors import Vectors, span
from project.tasks.polygon.shapes import DIMENSION, MASK_TOLERANCE, Geometry, Shapes, mask_shapes, moved, parts

_SUMMARY, _BLOCKS = "summary.json", "blocks.npz"
_TYPICAL_SHARE = 1 / 3  # of a training image's side, which the median building may span
_WORTH_RESAMPLING = 1.25
_FINEST_FOR_ROADS = 0.3  # metres per pixel, for a side of 224
_OVERVIEW_SIDE = 512
_COLUMNS = ("scene", "raster", "number", "corners", "labelled", "labels", "digest", "perceptual")


def read_survey(folder: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The summary, and the columns of `Blocks`."""
    with np.load(folder / _BLOCKS) as columns:
        summary = json.loads((folder / _SUMMARY).read_text(encoding="utf-8", errors="surrogateescape"))
        return summary, dict(columns) | {"group": np.arange(len(columns["scene"]))}


@dataclass
class Surveyor:
    """The settings are the data module's. A checkpoint's `profile`, if given, replaces what the data suggests.

    size, cropped: the side of a training image, and whether that is a crop with a size of its own.
    infers_area: whether to leave out what lies far from every label.
    """

    size: int
    cropped: bool
    geometry: Any
    resolution: Any
    values: Any
    bands: Any
    profile: ImageryProfile | None
    infers_area: bool

    def write(self, finder: SceneFinder, folder: Path) -> None:
        scenes, area = finder.scenes, finder.labelled_area
        geometry = self._geometry(scenes)
        profile = self.profile or self._profile(
            [scene for scene in scenes if scene.split in ("", "train")] or scenes, geometry
        )
        rasters = [raster for scene in scenes for raster in scene.rasters]
        if self.bands is None and (most := max(raster.kind.bands for raster in rasters)) > 3:
            finder.notes.append(f"Only three of the imagery's {most} bands are used. data.bands chooses them, or all.")
        if enclosing := _enclosing_labels(scenes) if geometry == "polygons" else None:
            finder.notes.append(
                f"A label of {enclosing} contains several others, as land use or the mapped region would. Leave it out "
                "with data.where."
            )
        files = enumerate(stream_map(file_fingerprint, rasters, 8))
        mosaics = [Mosaic(scene.rasters, profile) for scene in scenes]
        rows, described, left_out = [], [], []
        users = Counter(scene.vectors for scene in scenes if scene.vectors)
        for number, (scene, mosaic) in enumerate(zip(scenes, mosaics, strict=True)):
            labels = scene.vectors.on(mosaic, geometry) if scene.vectors else _mask_overview(mosaic)
            # An empty label file or mask of a scene's own says that there is nothing to label.
            infers = self.infers_area and (len(labels) or (scene.vectors and users[scene.vectors] > 1))
            imagery = shapely.union_all(mosaic.footprints.geometries)
            inferred = labelled_region(labels, imagery) if infers else None
            if inferred is not None:
                left_out.append(
                    f"{1 - inferred.intersection(imagery).area / imagery.area:.0%} of {Path(mosaic.name).name}"
                )
            limits = shapely.union_all(area.on(mosaic, "polygons")) if area else inferred
            rows += [(number, *row) for row in _blocks(scene, mosaic, labels, limits, files)]
            described.append(_described(scene, mosaic) | {"labelled": shapely.to_wkt(inferred)})
        columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=False))
        if not any(columns.get("labelled", ())):
            raise _no_labels(scenes, mosaics, area if not rows else None, geometry)
        hashes = {name: np.array(columns[name], np.uint64) for name in ("digest", "perceptual")}
        write_arrays(folder / _BLOCKS, {name: np.array(values) for name, values in columns.items()} | hashes)
        if left_out:
            finder.notes.append(
                f"Imagery far from every label is taken as unlabelled, and left out: {format_list(left_out, 3)}. "
                "If there is really nothing to label there, set data.area=null to learn from it too."
            )
        names = [raster.entry.name.removeprefix(f"{finder.listing.root}/") for raster in rasters]
        summary = {"geometry": geometry, "look": asdict(profile), "scenes": described, "files": names}
        write_json(folder / _SUMMARY, summary | {"notes": finder.notes, "unreadable": finder.unreadable})

    def _geometry(self, scenes: list[Scene]) -> Geometry:
        if self.geometry != "auto":
            return self.geometry
        files = {scene.vectors for scene in scenes if scene.vectors}
        counts = sum((np.bincount(shapely.get_dimensions(v.shapes).clip(0), minlength=3) for v in files), np.zeros(3))
        return "lines" if counts[DIMENSION["lines"]] > counts[DIMENSION["polygons"]] else "polygons"

    def _profile(self, scenes: list[Scene], geometry: Geometry) -> ImageryProfile:
        bands, counts = self.bands, sorted({raster.kind.bands for scene in scenes for raster in scene.rasters})
        if bands == "all":
            if len(counts) > 1:
                raise UserError(f"data.bands=all, but the files have {format_list(counts)} bands. List the bands.")
            bands = list(range(1, counts[0] + 1))
        values = self.values or value_range(value_sample([r for scene in scenes for r in scene.rasters], bands))
        scenes = scenes[:: max(1, len(scenes) // 50)]
        grounds = [ground for scene in scenes if (ground := scene.rasters[0].ground()) is not None]
        native = np.median(grounds, 0) if grounds else None
        if self.resolution == "native":
            return ImageryProfile(None if native is None else native.tolist(), 1.0, values, bands)
        if self.resolution != "auto":
            if native is None:
                raise UserError(
                    f"data.resolution is in metres, but {scenes[0].rasters[0].entry.name} has no CRS. "
                    "Set it to auto or native."
                )
            return ImageryProfile([self.resolution] * 2, 1.0, values, bands)
        metres = None if native is None else math.sqrt(native.prod())
        if geometry == "lines":
            finest = _FINEST_FOR_ROADS * (224 / self.size if self.cropped else 1)
            shrink = finest / metres if metres else 1.0
        else:
            profile = ImageryProfile(None if metres is None else [metres] * 2)
            sides = np.concatenate([_sides(scene, Mosaic(scene.rasters, profile)) for scene in scenes])
            shrink = float(np.median(sides)) / (_TYPICAL_SHARE * self.size) if len(sides) else 1.0
        shrink = shrink if shrink > _WORTH_RESAMPLING else 1.0
        if metres is None:
            return ImageryProfile(None, shrink, values, bands)
        return ImageryProfile([metres * shrink] * 2, 1.0, values, bands)


def _blocks(
    scene: Scene, mosaic: Mosaic, labels: Shapes, limits: Any, files: Iterator[tuple[int, Any]]
) -> Iterator[tuple[Any, ...]]:
    """A row of `_COLUMNS`, less the scene, for each block that reaches into `limits`, the labelled area."""
    coordinates = shapely.get_coordinates([*labels, limits]).round(1)
    code, tree = zlib.crc32(np.sort(coordinates, 0).tobytes()), shapely.STRtree(labels)
    for raster, (file, fingerprint) in zip(scene.rasters, files, strict=False):
        boxes = moved(block_boxes(raster), np.linalg.solve(mosaic.transform, raster.transform))
        inside = boxes if limits is None else shapely.intersection(boxes, limits)
        for number in np.flatnonzero(shapely.area(inside)).tolist():
            labelled = len(tree.query(inside[number], "intersects")) > 0
            corners = shapely.get_coordinates(boxes[number])[:4]
            yield file, number, corners, labelled, code, *block_fingerprint(fingerprint, number)


def _enclosing_labels(scenes: list[Scene]) -> str | None:
    for vectors in dict.fromkeys(scene.vectors for scene in scenes if scene.vectors):
        polygons = parts(vectors.shapes, "polygons")
        if np.bincount(shapely.STRtree(polygons).query(polygons, "contains")[0], minlength=1).max() > 3:
            return vectors.name
    return None


def _mask_overview(mosaic: Mosaic) -> Shapes:
    """Roughly where the masks mark something: a point in each marked square of 16 pixels."""
    masks = mosaic.masks()
    points: list[np.ndarray] = [np.empty((0, 2))]
    corners = ((x, y) for y in range(0, mosaic.height, _OVERVIEW_SIDE) for x in range(0, mosaic.width, _OVERVIEW_SIDE))
    for x, y in mosaic.covered(corners, _OVERVIEW_SIDE):
        size = min(_OVERVIEW_SIDE, mosaic.width - x), min(_OVERVIEW_SIDE, mosaic.height - y)
        marked = np.argwhere(masks.read(x, y, *size).image[..., 0] > 127)[:, ::-1]
        first = np.unique(marked // 16 @ (1, _OVERVIEW_SIDE), return_index=True)[1]
        points.append(marked[first] + (x + 0.5, y + 0.5))
    return shapely.points(np.concatenate(points))


def _sides(scene: Scene, mosaic: Mosaic, most: int = 2048) -> np.ndarray:
    """The longer side of each building's box, in the mosaic's pixels. Masks are sampled at their middle."""
    if scene.vectors:
        shapes = scene.vectors.on(mosaic, "polygons")
    else:
        width, height = min(mosaic.width, most), min(mosaic.height, most)
        window = mosaic.masks().read((mosaic.width - width) // 2, (mosaic.height - height) // 2, width, height)
        shapes = mask_shapes(window.image.max(2) > 127, "polygons", MASK_TOLERANCE)
    bounds = shapely.bounds(shapes)
    return (bounds[:, 2:] - bounds[:, :2]).max(1)


def _described(scene: Scene, mosaic: Mosaic) -> dict[str, Any]:
    mask = scene.rasters[0].mask if len(scene.rasters) == 1 and (mosaic.scale == 1).all() else None
    if mask and not np.array_equal(mask.corners, scene.rasters[0].corners):
        mask = None
    return {
        "name": mosaic.name,
        "split": scene.split,
        "files": len(scene.rasters),
        "size": [mosaic.height, mosaic.width],
        "area": shapely.area(mosaic.footprints.geometries).sum(),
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
