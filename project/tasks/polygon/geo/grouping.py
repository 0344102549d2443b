"""Which rasters form one mosaic, and which only repeat others."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from project.tasks.polygon.geo.rasters import Raster, Reader
from project.tasks.polygon.shapes import moved

_SAME_SCALE = 0.02
_COMPARED_SIDE = 64
_NOISE, _CHANGE, _CHANGED_SHARE = 0.03, 0.12, 0.002  # the first two are shares of the brightest value


class Neighbours(NamedTuple):
    first: int
    second: int
    overlap: shapely.Geometry | None  # `None` if they only touch


def neighbours(rasters: Sequence[Raster]) -> Iterator[Neighbours]:
    """The pairs of rasters that share a CRS, and touch or overlap."""
    for crs in sorted({raster.crs for raster in rasters if raster.crs}):
        indices = [index for index, raster in enumerate(rasters) if raster.crs == crs]
        outlines = shapely.polygons([rasters[index].corners for index in indices])
        pixel = [np.abs(rasters[index].transform[:2, :2]).max() for index in indices]
        for i, j in shapely.STRtree(outlines).query(outlines, "dwithin", pixel).T:
            if i < j:
                shared = outlines[i] & outlines[j]
                wide = shared.area > 0.75 * max(pixel[i], pixel[j]) * shared.length
                yield Neighbours(indices[i], indices[j], shared if wide else None)


def adjoining(rasters: Sequence[Raster]) -> tuple[list[list[Raster]], list[tuple[Raster, Raster]]]:
    """The mosaics, in the order given, and the overlapping pairs that are kept apart because they differ.

    A mosaic's rasters have the same bands and type, and show the same picture wherever they overlap.
    """
    links, conflicts = [], []
    for i, j, overlap in neighbours(rasters):
        if overlap is not None and not _agree(rasters[i], rasters[j], overlap):
            conflicts.append((i, j))
        elif rasters[i].kind == rasters[j].kind:
            links.append((i, j))
    groups, rivals = [{index} for index in range(len(rasters))], [set[int]() for _ in rasters]
    for i, j in conflicts:
        rivals[i].add(j)
        rivals[j].add(i)
    # The tiles of one date have more of their names in common than those of two.
    for i, j in sorted(links, key=lambda link: -_common_start(*(rasters[k].entry.name for k in link))):
        small, large = sorted((groups[i], groups[j]), key=len)
        if small is not large and not any(rivals[member] & large for member in small):
            large |= small
            for member in small:
                groups[member] = large
    distinct = {id(group): group for group in groups}.values()
    return [[rasters[i] for i in sorted(group)] for group in distinct], [(rasters[i], rasters[j]) for i, j in conflicts]


def _common_start(first: str, second: str) -> int:
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def _agree(first: Raster, second: Raster, overlap: shapely.Geometry) -> bool:
    scale = np.abs(first.transform[:2, :2] - second.transform[:2, :2]).max() / np.abs(first.transform[:2, :2]).max()
    if first.kind != second.kind or scale > _SAME_SCALE:
        return False
    views, size = [], None
    for raster in (first, second):
        box = np.round(moved(overlap, np.linalg.inv(raster.transform)).bounds).reshape(2, 2)
        low, high = box.clip(0, (raster.width, raster.height))
        size = np.clip((high - low) // 2, 1, _COMPARED_SIDE) if size is None else size
        values, valid = Reader(raster).read(low, high, size)
        views.append(np.where((valid & values.any(2))[..., None], values, np.nan))  # black is the usual fill
    both = np.isfinite(views[0] + views[1]).all(2)
    if not both.any():
        return True
    differences = np.abs(views[0] - views[1])[both].max(1) / np.abs(views[0][both]).max()
    return bool(differences.mean() < _NOISE and (differences > _CHANGE).mean() < _CHANGED_SHARE)


def without_repeats(rasters: Sequence[Raster]) -> list[Raster]:
    """Without the sources of a VRT that is among them, and without map tiles that a deeper zoom level shows too."""
    sources = {source for raster in rasters for source in raster.sources}
    kept = [r for r in rasters if not sources or not r.windowed or r.entry.source.resolve() not in sources]
    tiles = [raster for raster in kept if raster.zoom is not None]
    pairs = [(tiles[i], tiles[j]) for i, j, overlap in neighbours(tiles) if overlap is not None]
    coarse = {min(pair, key=lambda tile: tile.zoom or 0) for pair in pairs if pair[0].zoom != pair[1].zoom}
    return [raster for raster in kept if raster not in coarse]


def other_products(rasters: Sequence[Raster], last_band: int) -> set[Raster]:
    """Those that lie over imagery of a more suitable kind, as a height model does over a colour image."""

    def suitability(raster: Raster) -> tuple[bool, ...]:
        count = raster.kind.bands
        return count >= last_band, count >= 3, count <= 4

    pairs = [(rasters[i], rasters[j]) for i, j, overlap in neighbours(rasters) if overlap is not None]
    return {min(pair, key=suitability) for pair in pairs if suitability(pair[0]) != suitability(pair[1])}
