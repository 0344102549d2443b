"""Writing what `predict` finds as it comes, so that a map of any size takes little memory."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import shapely

from project.data.pictures import save_image
from project.errors import UserError, require
from project.files import atomic
from project.tasks.polygon.geo.mosaic import Mosaic
from project.tasks.polygon.geo.rasters import WGS84, reproject
from project.tasks.polygon.shapes import Geometry, as_shapes, draw, moved, parts, zoom
from project.tasks.polygon.tokens import Detections

# A scene, and its shapes in its own pixels, a part at a time. Use them up before asking for the next scene.
SceneDetections = tuple[Mosaic, Iterator[Detections]]

FOUND_COLOUR = (255, 230, 0)
_CATEGORY = {"id": 100, "name": "building"}
_OVERLAY_SIDE = 4096


def check_format(ending: str, mosaics: list[Mosaic], geometry: Geometry) -> None:
    if ending == ".gpkg":
        require("pyogrio", "geo")
    if ending == ".json" and geometry == "lines":
        raise UserError("COCO has no lines. Write a .geojson or .gpkg file.")
    if ending == ".geojson" and len({mosaic.crs is None for mosaic in mosaics}) > 1:
        plain = next(mosaic.name for mosaic in mosaics if mosaic.crs is None)
        raise UserError(f"{plain} has no CRS and other inputs have one, so they fit no one map. Predict them apart.")


def write(path: Path, scenes: Iterable[SceneDetections], geometry: Geometry) -> None:
    with atomic(path) as partial:
        if path.suffix.lower() == ".gpkg":
            _geopackage(partial, scenes, geometry)
        else:
            with partial.open("w", encoding="utf-8") as file:
                (_coco if path.suffix.lower() == ".json" else _geojson)(file, scenes)


def _write_list(file: TextIO, entries: Iterable[Any]) -> None:
    file.write("[")
    file.writelines(f"{',' * bool(index)}\n{json.dumps(entry)}" for index, entry in enumerate(entries))
    file.write("\n]")


def _source(mosaic: Mosaic, shapes: np.ndarray) -> list[str]:
    """The file that each shape lies on, or nearest to."""
    indices = mosaic.footprints.nearest(shapely.centroid(shapes)) if len(shapes) else []
    return [mosaic.rasters[index].entry.name.encode(errors="replace").decode() for index in indices]


def _valid(shapes: np.ndarray) -> np.ndarray:
    """Rounding in a change of coordinates can make rings that touched cross."""
    broken = ~shapely.is_valid(shapes)
    shapes[broken] = as_shapes(max(parts(s, "polygons"), key=shapely.area, default=s) for s in shapes[broken])
    return shapely.orient_polygons(shapes)


def _geojson(file: TextIO, scenes: Iterable[SceneDetections]) -> None:
    def features(mosaic: Mosaic, found: Detections) -> Iterator[dict[str, Any]]:
        shapes, crs = moved(found.shapes, mosaic.transform), mosaic.crs
        if crs:
            shapes = shapely.transform(shapes, lambda points: reproject(points, crs, WGS84, mosaic.name).round(9))
        for shape, score, name in zip(_valid(shapes), found.confidence, _source(mosaic, found.shapes), strict=True):
            properties = {"confidence": round(float(score), 4), "source": name}
            yield {"type": "Feature", "properties": properties, "geometry": shape.__geo_interface__}

    file.write('{"type": "FeatureCollection", "features": ')
    _write_list(file, (entry for mosaic, chunks in scenes for found in chunks for entry in features(mosaic, found)))
    file.write("}\n")


def _coco(file: TextIO, scenes: Iterable[SceneDetections]) -> None:
    images: list[dict[str, Any]] = []

    def annotations() -> Iterator[dict[str, Any]]:
        for number, (mosaic, chunks) in enumerate(scenes, 1):
            (raster,) = mosaic.rasters
            images.append({"id": number, "file_name": mosaic.name, "width": raster.width, "height": raster.height})
            for found in chunks:
                for shape, score in zip(moved(found.shapes, zoom(*mosaic.scale)), found.confidence, strict=True):
                    rings = [
                        shapely.get_coordinates(ring).round(2).ravel().tolist() for ring in shapely.get_rings(shape)
                    ]
                    left, top, right, bottom = shape.bounds
                    yield {
                        "image_id": number,
                        "category_id": _CATEGORY["id"],
                        "segmentation": rings,
                        "bbox": np.round([left, top, right - left, bottom - top], 2).tolist(),
                        "area": round(shape.area, 2),
                        "iscrowd": 0,
                        "score": round(float(score), 4),
                    }

    file.write('{"annotations": ')
    _write_list(file, ({"id": number} | entry for number, entry in enumerate(annotations(), 1)))
    file.write(f', "images": {json.dumps(images)}, "categories": {json.dumps([_CATEGORY])}}}\n')


def _geopackage(path: Path, scenes: Iterable[SceneDetections], geometry: Geometry) -> None:
    """A layer for each CRS among the inputs."""
    raw = require("pyogrio.raw", "geo")
    name, kind = ("buildings", "Polygon") if geometry == "polygons" else ("roads", "LineString")
    layers: dict[str | None, str] = {}

    def add(mosaic: Mosaic, found: Detections) -> None:
        known = mosaic.crs in layers
        layer = layers.setdefault(mosaic.crs, f"{name}_{len(layers) + 1}" if layers else name)
        shapes = shapely.to_wkb(_valid(moved(found.shapes, mosaic.transform)))
        columns = [found.confidence.round(4), np.array(_source(mosaic, found.shapes), object)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            options = {"layer": layer, "driver": "GPKG", "geometry_type": kind, "crs": mosaic.crs, "append": known}
            raw.write(str(path), shapes, columns, ["confidence", "source"], **options)

    for mosaic, chunks in scenes:
        for found in chunks:
            add(mosaic, found)
        if mosaic.crs not in layers:
            add(mosaic, Detections(as_shapes([]), np.empty(0)))


def with_overlays(scenes: Iterable[SceneDetections], folder: Path) -> Iterator[SceneDetections]:
    """Pass the scenes on, and save a picture of each with its shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    stems: Counter[str] = Counter()

    def drawn(mosaic: Mosaic, chunks: Iterator[Detections], path: Path) -> Iterator[Detections]:
        profile, factor = mosaic.profile, max(mosaic.width, mosaic.height) / _OVERLAY_SIDE
        if factor > 1:
            ground = mosaic.rasters[0].ground()
            metres = None if ground is None else (ground * mosaic.scale * factor).tolist()
            profile = replace(profile, resolution=metres, shrink=profile.shrink * factor)
        small = Mosaic(mosaic.rasters, profile)
        canvas = small.read(0, 0, small.width, small.height).image
        for found in chunks:
            draw(canvas, moved(found.shapes, np.linalg.solve(small.transform, mosaic.transform)), FOUND_COLOUR)
            yield found
        save_image(path, canvas)

    for mosaic, chunks in scenes:
        stems[stem := Path(mosaic.name).stem] += 1
        yield mosaic, drawn(mosaic, chunks, folder / f"{stem}-outlines{f'-{stems[stem]}' * (stems[stem] > 1)}.png")
