"""Telling from where the labels lie which part of a scene has been labelled."""

import math
from typing import Any

import cv2
import numpy as np
import shapely

from project.tasks.polygon.shapes import Shapes, moved, trace, zoom

_GAP = 1024  # pixels; a narrower stretch between labels, such as a park or a river, counts as labelled
_SETTLEMENT = 128  # pixels; the side of a square that fits between the labels of a settlement
_CELL, _MAX_CELLS = 16, 4096  # the grid's step in pixels, and its longest side
_MIN_SHARE = 0.1  # of the imagery; less than this is worth no holes in a scene


def labelled_region(labels: Shapes, imagery: Any) -> Any | None:
    """The part of `imagery`, a polygon in pixels, that `labels` cover; or `None` if they cover about all of it.

    A settlement is outlined tightly, since its edge may be where the labelling stopped. A lone building or road keeps
    its surroundings, since whoever drew it has looked at those.
    """
    if imagery.area < _GAP**2:
        return None
    width, height = imagery.bounds[2:]
    cell = max(_CELL, math.ceil(max(width, height) / _MAX_CELLS))
    gap, settlement = (np.ones((side // cell | 1,) * 2, np.uint8) for side in (_GAP, _SETTLEMENT))
    margin = len(gap)  # so that the scene's edges do not act as labels
    points = shapely.get_coordinates(shapely.segmentize(shapely.clip_by_rect(labels, *imagery.bounds), cell))
    columns, rows = (points // cell).astype(int).T + margin
    marked = np.zeros([int(side // cell) + 1 + 2 * margin for side in (height, width)], np.uint8)
    marked[rows, columns] = 1

    near = cv2.dilate(marked, gap)
    between = cv2.erode(near, gap)
    clusters = cv2.connectedComponents(near)[1]
    settlements = np.unique(clusters[cv2.erode(between, settlement) > 0])
    covered = (between > 0) | ((near > 0) & ~np.isin(clusters, settlements))
    region = shapely.union_all(moved(trace(covered[margin:-margin, margin:-margin], 0.1), zoom(cell, cell)))
    return region if imagery.difference(region).area >= max(_GAP**2, _MIN_SHARE * imagery.area) else None
