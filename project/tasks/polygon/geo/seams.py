"""Joining the labels that were cut where two chips meet."""

from typing import Any

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, parts

_REACH = 0.2  # pixels, within which a cut lies on its chip's edge


def joined_at_seams(shapes: Shapes, footprints: Shapes, geometry: Geometry) -> Shapes:
    """Two pieces are one if they meet along a chip's edge. Neighbours whose wall only crosses it stay apart."""
    edges = shapely.STRtree(shapely.get_exterior_ring(footprints))
    near = np.unique(edges.query(shapes, "dwithin", _REACH)[0])
    pairs = near[shapely.STRtree(shapes[near]).query(shapes[near], "dwithin", _REACH)]
    cuts = {}
    for index in np.unique(pairs[:, pairs[0] != pairs[1]]):
        seams = shapely.union_all(shapely.buffer(edges.geometries[edges.query(shapes[index])], _REACH))
        cuts[index] = shapes[index].boundary & seams
    links = np.array([(i, j) for i, j in pairs.T if i < j and _meet(cuts[i], cuts[j], geometry)], int).reshape(-1, 2)
    if not len(links):
        return shapes
    groups = connected_components(coo_array((np.ones(len(links)), links.T), (len(shapes),) * 2), directed=False)[1]
    members: dict[int, list[Any]] = {}
    for group, shape in zip(groups, shapes, strict=True):
        members.setdefault(group, []).append(shape)
    whole = (pieces[0] if len(pieces) == 1 else _united(pieces, geometry) for pieces in members.values())
    return parts(as_shapes(whole), geometry)


def _meet(first: Any, second: Any, geometry: Geometry) -> bool:
    if geometry == "lines":
        return first.dwithin(second, _REACH)
    shared = first.intersection(second.buffer(_REACH)).length
    return shared > max(8 * _REACH, min(first.length, second.length) / 2)


def _united(pieces: list[Any], geometry: Geometry) -> Any:
    if geometry == "lines":
        for index in range(1, len(pieces)):
            pieces[index] = shapely.snap(pieces[index], shapely.MultiLineString(pieces[:index]), _REACH)
        return shapely.line_merge(shapely.MultiLineString(pieces)).simplify(_REACH)
    grown = shapely.union_all(shapely.buffer(pieces, _REACH, join_style="mitre"))
    return grown.buffer(-_REACH, join_style="mitre").simplify(_REACH)
