"""Reading labels from GeoJSON, GeoPackage, shapefiles and COCO."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape as from_geojson

from project.data.formats.tables import read_text
from project.data.scan import ending
from project.errors import UserError, format_list, require
from project.tasks.polygon.geo.mosaic import Mosaic
from project.tasks.polygon.geo.rasters import WGS84, crs_name, reprojected
from project.tasks.polygon.geo.seams import joined_at_seams
from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, moved, parts, trace
from project.tasks.polygon.tokens import nest

VECTOR_ENDINGS = frozenset({".geojson", ".json", ".gpkg", ".shp", ".fgb"})

# What an OpenStreetMap export holds besides buildings and roads.
_OSM_KEYS = (  # noqa: SIM905
    "building highway landuse natural leisure amenity waterway water railway aeroway barrier boundary place power "
    "man_made tourism military"
).split()
_MALFORMED = (KeyError, TypeError, ValueError, IndexError, AttributeError, shapely.errors.ShapelyError)


@dataclass(eq=False)
class Vectors:
    """Shapes in the coordinates of `crs`. Without one they are in the imagery's, or with `in_pixels` in its pixels."""

    name: str
    shapes: Shapes
    crs: str | None = None
    in_pixels: bool = False
    tags: list[set[str]] = field(default_factory=list)  # each shape's OpenStreetMap keys
    left_out: int = 0  # features that are neither buildings nor roads
    _trees: dict[str | None, shapely.STRtree] = field(default_factory=dict)

    def to(self, crs: str | None) -> Shapes:
        return reprojected(self.shapes, self.crs, crs, self.name)

    def on(self, mosaic: Mosaic, geometry: Geometry) -> Shapes:
        """The shapes that may reach into `mosaic`, in its pixels and in the file's order."""
        to_pixels = np.linalg.inv(mosaic.transform)
        if self.in_pixels:
            return parts(moved(self.shapes, to_pixels @ mosaic.rasters[0].transform), geometry)
        if mosaic.crs not in self._trees:
            shapes = self.to(mosaic.crs)
            self._trees[mosaic.crs] = shapely.STRtree(shapes[np.isfinite(shapely.bounds(shapes)).all(1)])
        tree = self._trees[mosaic.crs]
        shapes = parts(moved(tree.geometries[np.sort(tree.query(mosaic.outline))], to_pixels), geometry)
        return joined_at_seams(shapes, mosaic.footprints.geometries, geometry) if len(mosaic.rasters) > 1 else shapes

    def span(self, crs: str | None) -> str:
        """Where the shapes lie, in words: in their own CRS and in `crs`."""
        native = span(self.shapes, self.crs)
        return native if None in (crs, self.crs) or crs == self.crs else f"{native}, which is {span(self.to(crs), crs)}"


def span(shapes: Any, crs: str | None) -> str:
    left, bottom, right, top = shapely.total_bounds(shapes)
    return f"x {left:.9g} to {right:.9g}, y {bottom:.9g} to {top:.9g} ({crs_name(crs)})"


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}. Export it again.") from error


def read_vectors(paths: Sequence[Path], layer: str | None = None, where: str | None = None) -> Vectors:
    """The shapes of one file or several, without their heights and without repeats.

    `where` is an SQL condition on their attributes. Without one, an OpenStreetMap export gives its buildings and roads.
    """
    files = [_geojson(p) if ending(p.name).endswith("json") and not where else _ogr(p, layer, where) for p in paths]
    for file in files:
        if not np.isfinite(shapely.get_coordinates(file.shapes)).all():
            raise UserError(f"{file.name} has a coordinate that is not a finite number. Export it again.")
    crs = next((file.crs for file in files if len(file.shapes)), None)
    shapes = shapely.force_2d(np.concatenate([file.to(crs) for file in files]))
    kept = np.ones(len(shapes), bool) if where else _buildings_and_roads(shapes, [t for f in files for t in f.tags])
    distinct = as_shapes(dict(zip(shapely.to_wkb(shapes[kept]), shapes[kept], strict=True)).values())
    return Vectors(format_list(paths, 2), distinct, crs, left_out=int((~kept).sum()))


def _buildings_and_roads(shapes: Shapes, tags: list[set[str]]) -> np.ndarray:
    """Where some features are tagged as buildings or roads, those that are tagged only as something else go."""
    kept, dimensions = np.ones(len(shapes), bool), shapely.get_dimensions(shapes)
    if any(keys & {"building", "highway"} for keys in tags):
        for dimension, key in ((2, "building"), (1, "highway")):
            kept &= (dimensions != dimension) | np.array([not keys or key in keys for keys in tags])
    return kept


def _tags(attributes: Any) -> set[str]:
    attributes = attributes["tags"] if isinstance(attributes.get("tags"), dict) else attributes
    values = {key: attributes.get(key) for key in _OSM_KEYS}
    return {key if value != "no" else f"no {key}" for key, value in values.items() if isinstance(value, str) and value}


def _geojson(path: Path) -> Vectors:
    content, where = read_json(path), "its header"
    try:
        crs = content["crs"]["properties"]["name"] if content.get("crs") else WGS84
        shapes, tags = [], []
        for number, feature in enumerate(content.get("features", [content]), 1):
            where = f"feature {number}"
            if geometry := feature.get("geometry", feature):
                shapes.append(from_geojson(geometry))
                tags.append(_tags(feature.get("properties") or {}))
    except _MALFORMED as error:
        raise UserError(f"{path} is not valid GeoJSON, at {where} ({error!r}). Export it again.") from error
    return Vectors(str(path), as_shapes(shapes), WGS84 if str(crs).endswith("CRS84") else str(crs), tags=tags)


def _ogr(path: Path, layer: str | None, where: str | None) -> Vectors:
    pyogrio = require("pyogrio", "geo")
    errors = (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError)
    try:
        layers = [name for name, kind in pyogrio.list_layers(path) if kind]
        if layer not in layers and (layer or len(layers) != 1):
            raise UserError(f"{path} has the layers {format_list(layers, 20)}. Name one with data.layer.")
        info = pyogrio.read_info(path, layer := layer or layers[0])
    except errors as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    # A chip without labels has no attributes either.
    options = {"where": where} if where and info["features"] else {"columns": _OSM_KEYS}
    try:
        meta, _, shapes, columns = pyogrio.raw.read(path, layer=layer, force_2d=True, **options)
    except (*errors, ValueError) as error:
        unfit = f"data.where={where} does not fit {path}, whose attributes are: {format_list(info['fields'], 20)}."
        raise UserError(unfit if where else f"Cannot read {path}: {error}") from error
    shapes = shapely.from_wkb(shapes, on_invalid="fix")
    present = np.flatnonzero(~shapely.is_missing(shapes))
    tags = [_tags({name: column[row] for name, column in zip(meta["fields"], columns, strict=True)}) for row in present]
    return Vectors(str(path), shapes[present], meta["crs"], tags=tags)


def is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations"} <= content.keys()


def has_outlines(content: dict[str, Any]) -> bool:
    """Whether a COCO file has more than boxes."""
    annotations = content["annotations"]
    return not isinstance(annotations, list) or any(
        not isinstance(a, dict) or a.get("segmentation") for a in annotations
    )


def coco_labels(path: Path, content: dict[str, Any]) -> dict[str, Vectors]:
    """Each image's polygons, by file name. Of an annotation's rings, one that lies inside another is a hole."""
    where = "its images"
    try:
        names = {str(image["id"]): image["file_name"].replace("\\", "/") for image in content["images"]}
        shapes: dict[str, list[Any]] = {name: [] for name in names.values()}
        for number, annotation in enumerate(content["annotations"], 1):
            where = f"annotation {number}"
            outline, outlines = annotation["segmentation"], shapes[names[str(annotation["image_id"])]]
            if isinstance(outline, dict):
                outlines.extend(trace(_run_lengths(outline), 1.0))
            else:
                rings = [np.array(ring, float).reshape(-1, 2) for ring in outline]
                outlines.extend(nest([ring for ring in rings if len(ring) > 2], by_direction=False).values())
    except _MALFORMED as error:
        raise UserError(f"{path} is not COCO with segmentations, at {where} ({error!r}). Export it again.") from error
    return {name: Vectors(str(path), as_shapes(outlines), in_pixels=True) for name, outlines in shapes.items()}


def _run_lengths(code: dict[str, Any]) -> np.ndarray:
    masks = require("pycocotools.mask", "geo")
    return masks.decode(masks.frPyObjects(code, *code["size"]) if isinstance(code["counts"], list) else code)
