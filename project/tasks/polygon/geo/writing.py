"""Writing what `predict` finds as it comes, so that a map of any size takes little memory."""

import json
import tempfile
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
from project.files import atomic, refuse_existing
from project.tasks.polygon.geo.mosaic import Mosaic
from project.tasks.polygon.geo.raster_writing import numbered, write_mask
from project.tasks.polygon.geo.rasters import WGS84, reprojected
from project.tasks.polygon.shapes import Geometry, as_shapes, draw, moved, parts, zoom
from project.tasks.polygon.tokens import Detections

# A scene, and its shapes in its own pixels, a part at a time. Use them up before asking for the next scene.
SceneDetections = tuple[Mosaic, Iterator[Detections]]

FOUND_COLOUR = (255, 230, 0)
_CATEGORY = {"id": 100, "name": "building"}
_OVERLAY_SIDE = 4096
_DRIVERS = {".gpkg": "GPKG", ".shp": "ESRI Shapefile", ".fgb": "FlatGeobuf"}
_RASTERS = (".tif", ".tiff")
_SHAPEFILE_PARTS = (".shx", ".dbf", ".prj", ".cpg")


def check_format(output: Path, mosaics: list[Mosaic], geometry: Geometry, crs: str | None, maps: Path | None) -> None:
    """Refuse what cannot be written, before the work is done. `maps` is the file for the probabilities."""
    ending, systems = output.suffix.lower(), {mosaic.crs and (crs or mosaic.crs) for mosaic in mosaics}
    if ending in _DRIVERS:
        require("pyogrio", "geo")
    if ending in _RASTERS or maps:
        require("rasterio", "geo")
    if maps and (maps.suffix.lower() not in _RASTERS or maps.resolve() == output.resolve()):
        raise UserError(f"--probabilities {maps} should end in .tif, and be another file than --output.")
    if ending == ".json" and geometry == "lines":
        raise UserError("COCO has no lines. Write a .geojson or .gpkg file.")
    plain = next((mosaic.name for mosaic in mosaics if mosaic.crs is None), None)
    if plain and crs:
        raise UserError(f"{plain} has no georeference, so --crs cannot place it. Give it a world file.")
    if ending in (*_RASTERS, ".json") and crs and {mosaic.crs for mosaic in mosaics} != {crs}:
        raise UserError(f"A {ending} file lies on the imagery's own grid. Leave out --crs, or write a .gpkg file.")
    if ending in (".geojson", ".shp", ".fgb") and plain and len(systems) > 1:
        raise UserError(f"{plain} has no CRS and other inputs have one, so they fit no one map. Predict them apart.")
    if ending in (".shp", ".fgb") and len(systems) > 1:
        raise UserError(f"A {ending} file has one CRS, and the inputs have {len(systems)}. Choose one with --crs.")
    rasters = [path for path in (output, maps) if path and path.suffix.lower() in _RASTERS]
    written = [numbered(path, number) for path in rasters for number in range(1, len(mosaics) + 1)]
    sources = {Path(raster.entry.name).resolve() for mosaic in mosaics for raster in mosaic.rasters}
    for path in written + [output.with_suffix(part) for part in _SHAPEFILE_PARTS if ending == ".shp"]:
        if path.resolve() in sources:
            raise UserError(f"{path} is an input. Choose another name for the output.")
        refuse_existing(path)


def write(path: Path, scenes: Iterable[SceneDetections], geometry: Geometry, crs: str | None = None) -> None:
    ending = path.suffix.lower()
    if ending in _RASTERS:
        for number, (mosaic, chunks) in enumerate(scenes, 1):
            write_mask(numbered(path, number), mosaic, chunks, geometry)
    elif ending in (".shp", ".fgb"):
        _converted(path, scenes, geometry, crs)
    else:
        with atomic(path) as partial:
            if ending == ".gpkg":
                _geopackage(partial, scenes, geometry, crs)
            else:
                with partial.open("w", encoding="utf-8") as file:
                    _coco(file, scenes) if ending == ".json" else _geojson(file, scenes, geometry, crs or WGS84)


def _attributes(mosaic: Mosaic, found: Detections, geometry: Geometry) -> dict[str, np.ndarray]:
    """Areas and lengths are in metres on the ground, whatever the CRS."""
    if geometry == "polygons":
        size = {"area": shapely.area(found.shapes) * mosaic.pixel_area}
    else:
        ground = mosaic.rasters[0].ground()
        to_units = mosaic.transform if ground is None else zoom(*ground * mosaic.scale)
        size = {"length": shapely.length(moved(found.shapes, to_units))}
    source = np.array(_source(mosaic, found.shapes), object)
    return {"confidence": found.confidence.round(4), "source": source} | {k: v.round(2) for k, v in size.items()}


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


def _geojson(file: TextIO, scenes: Iterable[SceneDetections], geometry: Geometry, crs: str) -> None:
    def features(mosaic: Mosaic, found: Detections) -> Iterator[dict[str, Any]]:
        shapes = reprojected(moved(found.shapes, mosaic.transform), mosaic.crs, crs, mosaic.name)
        columns = {name: column.tolist() for name, column in _attributes(mosaic, found, geometry).items()}
        for row, shape in enumerate(_valid(shapely.transform(shapes, lambda points: points.round(9)))):
            properties = {name: column[row] for name, column in columns.items()}
            yield {"type": "Feature", "properties": properties, "geometry": shape.__geo_interface__}

    named = "" if crs == WGS84 else f'"crs": {json.dumps({"type": "name", "properties": {"name": crs}})}, '
    file.write(f'{{"type": "FeatureCollection", {named}"features": ')
    _write_list(file, (entry for mosaic, chunks in scenes for found in chunks for entry in features(mosaic, found)))
    file.write("}\n")


def _coco(file: TextIO, scenes: Iterable[SceneDetections]) -> None:
    images: list[dict[str, Any]] = []

    def annotations() -> Iterator[dict[str, Any]]:
        for number, (mosaic, chunks) in enumerate(scenes, 1):
            (raster,) = mosaic.rasters
            images.append({"id": number, "file_name": mosaic.name, "width": raster.width, "height": raster.height})
            for found in chunks:
                to_file = np.linalg.solve(raster.transform, mosaic.transform)
                for shape, score in zip(moved(found.shapes, to_file), found.confidence, strict=True):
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


def _geopackage(path: Path, scenes: Iterable[SceneDetections], geometry: Geometry, target: str | None) -> None:
    """A layer for each CRS among the inputs."""
    raw = require("pyogrio.raw", "geo")
    name, kind = ("buildings", "Polygon") if geometry == "polygons" else ("roads", "LineString")
    layers: dict[str | None, str] = {}

    def add(mosaic: Mosaic, found: Detections) -> None:
        known = (crs := target or mosaic.crs) in layers
        layer = layers.setdefault(crs, f"{name}_{len(layers) + 1}" if layers else name)
        shapes = shapely.to_wkb(
            _valid(reprojected(moved(found.shapes, mosaic.transform), mosaic.crs, crs, mosaic.name))
        )
        columns = _attributes(mosaic, found, geometry)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "'crs' was not provided")
            options = {"layer": layer, "driver": "GPKG", "geometry_type": kind, "crs": crs, "append": known}
            raw.write(str(path), shapes, list(columns.values()), list(columns), **options)

    for mosaic, chunks in scenes:
        for found in chunks:
            add(mosaic, found)
        if (target or mosaic.crs) not in layers:
            add(mosaic, Detections(as_shapes([]), np.empty(0)))


def _converted(path: Path, scenes: Iterable[SceneDetections], geometry: Geometry, crs: str | None) -> None:
    """FlatGeobuf sorts its features and a shapefile is several files, so both are made from a finished GeoPackage."""
    raw = require("pyogrio.raw", "geo")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        _geopackage(source := Path(folder, "source.gpkg"), scenes, geometry, crs)
        meta, _, shapes, columns = raw.read(str(source))
        source.unlink()
        options = {"driver": _DRIVERS[path.suffix.lower()], "geometry_type": meta["geometry_type"], "crs": meta["crs"]}
        raw.write(str(Path(folder, path.stem + path.suffix.lower())), shapes, columns, meta["fields"], **options)
        for part in Path(folder).iterdir():
            with atomic(path if part.suffix == path.suffix.lower() else path.with_suffix(part.suffix)) as partial:
                part.replace(partial)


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
        if mosaic.area is not None:
            small.restrict(moved(mosaic.area, np.linalg.solve(small.transform, mosaic.transform)))
        canvas = np.ascontiguousarray(small.read(0, 0, small.width, small.height).image[..., :3])
        for found in chunks:
            draw(canvas, moved(found.shapes, np.linalg.solve(small.transform, mosaic.transform)), FOUND_COLOUR)
            yield found
        save_image(path, canvas)

    for mosaic, chunks in scenes:
        stems[stem := Path(mosaic.name).stem] += 1
        yield mosaic, drawn(mosaic, chunks, folder / f"{stem}-outlines{f'-{stems[stem]}' * (stems[stem] > 1)}.png")
