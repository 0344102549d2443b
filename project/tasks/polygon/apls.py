"""Average Path Length Similarity (Van Etten et al., 2018): how well two road graphs agree on the lengths of routes."""

import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from project.tasks.polygon.shapes import Shapes, parts

SNAP = 4.0  # metres, as are all lengths here
_CONTROL_SPACING, _SHORTEST_ROUTE, _STEP = 50.0, 10.0, 1.0
_MOST_CONTROLS = 500


class _Graph:
    """Roads as nodes a metre apart. They connect where they cross, and where one ends within a metre of another."""

    def __init__(self, lines: Shapes) -> None:
        lines = parts(shapely.line_merge(shapely.union_all(lines)), "lines")
        points, line = shapely.get_coordinates(shapely.segmentize(lines, _STEP), return_index=True)
        self.nodes, node = np.unique(points.round(4), axis=0, return_inverse=True)
        self.tree = KDTree(self.nodes)
        links = np.column_stack([node[:-1], node[1:]])[line[:-1] == line[1:]]
        ends = np.unique(node[(np.diff(line, prepend=-1) != 0) | (np.diff(line, append=-1) != 0)])
        joints = [(end, near) for end in ends for near in self.tree.query_ball_point(self.nodes[end], _STEP)]
        links = np.unique(np.sort(np.vstack([links, joints]), 1), axis=0)
        lengths = np.hypot(*(self.nodes[links[:, 0]] - self.nodes[links[:, 1]]).T)
        self.edges = coo_array((lengths, links.T), (len(self.nodes),) * 2).tocsr()
        between = [
            road.interpolate(share, normalized=True).coords[0]
            for road in lines
            for share in np.linspace(0, 1, int(np.ceil(road.length / _CONTROL_SPACING)) + 1)[1:-1]
        ]
        controls = np.union1d(ends, self.tree.query(np.reshape(between, (-1, 2)))[1])
        self.controls = controls[:: -(-len(controls) // _MOST_CONTROLS)]

    def routes(self, nodes: np.ndarray) -> np.ndarray:
        return np.stack([dijkstra(self.edges, directed=False, indices=node)[nodes] for node in nodes])


def path_agreement(found: Shapes, truth: Shapes) -> np.ndarray:
    """For the true routes and then for the found ones, the sum of their agreements and their number: (2, 2)."""
    graphs = [_Graph(lines) if len(lines) else None for lines in (truth, found)]
    sums = np.zeros((2, 2))
    for row, source, other in zip(sums, graphs, graphs[::-1], strict=True):
        if source is None:
            continue
        lengths = source.routes(source.controls)
        counted = np.isfinite(lengths) & (lengths >= _SHORTEST_ROUTE)
        row[1] = counted.sum()
        if other is not None:
            distances, nearest = other.tree.query(source.nodes[source.controls])
            theirs = np.where((distances[:, None] <= SNAP) & (distances <= SNAP), other.routes(nearest), np.inf)
            row[0] = (1 - np.abs(theirs[counted] / lengths[counted] - 1)).clip(0).sum()
    return sums


def apls(sums: np.ndarray) -> float:
    """The harmonic mean of both directions, from the sum of any number of `path_agreement`."""
    first, second = sums[:, 0] / np.maximum(sums[:, 1], 1)
    return float(2 * first * second / (first + second)) if first + second else 0.0
