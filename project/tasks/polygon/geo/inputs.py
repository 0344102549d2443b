"""From what `predict` is given to the scenes that it maps."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from project.data.inputs import find_inputs, open_inputs
from project.errors import UserError, format_list
from project.files import PathLike
from project.tasks.polygon.geo.datasets import crs_text
from project.tasks.polygon.geo.grouping import adjoining, without_repeats
from project.tasks.polygon.geo.mosaic import ImageryProfile, Mosaic
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS, WGS84, is_overlay, open_raster
from project.tasks.polygon.geo.vectors import Vectors, read_vectors, span
from project.tasks.polygon.shapes import as_shapes

log = logging.getLogger(__name__)


def open_scenes(
    inputs: Any,
    facts: dict[str, Any],
    resolution: float | None = None,
    bands: Sequence[int] | None = None,
    *,
    mosaic: bool = True,
    nodata: float | None = None,
    area: PathLike | None = None,
    crs: str | None = None,
) -> list[Mosaic]:
    """Open `inputs` so that they look like the training data. The arguments are those of `Polygon.predict`."""
    profile, limits = ImageryProfile(**facts["look"]), None if area is None else _area(area)
    entries = [
        entry for entry in find_inputs(inputs, RASTER_ENDINGS) if not (entry.in_folder and is_overlay(entry.source))
    ]
    opened = open_inputs(entries, lambda entry: open_raster(entry, facts["exif"], nodata))
    rasters = without_repeats([raster for _, raster in opened])
    if not rasters:
        raise UserError("The inputs are only pictures that --draw made. Give the imagery itself.")
    for raster in rasters:
        raster.crs = raster.crs or (crs if raster.is_placed else None)
    if bands:
        if (given := replace(profile, bands=list(bands))).channels != profile.channels:
            raise UserError(f"This model takes {profile.channels} bands, and --bands names {len(bands)}.")
        profile = given
    if resolution and not profile.resolution:
        raise UserError("This model was trained without a ground resolution, so it cannot use --resolution.")
    if resolution:
        profile = replace(profile, shrink=float(np.mean(profile.resolution or 0)) / resolution)
    elif profile.resolution and (plain := next((raster for raster in rasters if raster.crs is None), None)):
        log.info(
            f"The input {plain.entry.name} has no CRS, so it is taken to have the model's "
            f"{np.mean(profile.resolution):.3g} m per pixel. If it has not, give its own with --resolution."
        )
    groups, rivals = adjoining(rasters) if mosaic else ([[raster] for raster in rasters], [])
    if rivals:
        names = format_list((f"{first.entry.name} and {second.entry.name}" for first, second in rivals), 2)
        log.warning(f"These overlap but differ, so each is mapped, and `source` tells their shapes apart: {names}.")
    scenes = [Mosaic(group, profile) for group in groups]
    if limits is not None:
        scenes = _within(scenes, limits)
    if stretched := [s.name for s in scenes if profile.values != "scene" and s.values != profile.values]:
        log.info(
            f"These are on another scale than in training, so each is stretched anew: {format_list(stretched, 3)}."
        )
    return scenes


def known_crs(crs: str | None) -> str | None:
    try:
        return crs and crs_text(crs)
    except UserError as error:
        if type(error) is not UserError:
            raise
        raise UserError(f"--crs {crs} is no CRS that PROJ knows. Give a code such as EPSG:32645.") from error


def _area(area: PathLike) -> Vectors:
    if (path := Path(area).expanduser()).is_file():
        return read_vectors([path])
    try:
        west, south, east, north = map(float, str(area).split(","))
    except ValueError:
        raise UserError(f"--area {area} is neither a vector file nor WEST,SOUTH,EAST,NORTH in degrees.") from None
    box = shapely.box(west, south, east, north)
    return Vectors(f"--area {area}", as_shapes([box.segmentize(max(box.length / 64, 1e-9))]), WGS84)


def _within(scenes: list[Mosaic], area: Vectors) -> list[Mosaic]:
    kept = [scene for scene in scenes if scene.restrict(shapely.union_all(area.on(scene, "polygons")))]
    if not kept:
        crs = scenes[0].crs
        raise UserError(
            f"No polygon of {area.name} lies on the imagery. It spans {area.span(crs)}, and {scenes[0].name} spans "
            f"{span(scenes[0].outline, crs)}."
        )
    return kept
