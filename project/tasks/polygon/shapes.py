"""Arrays of polygons or lines, and the affine maps that move them.

Pixel coordinates are (x, y) from the top-left corner, so the first pixel's centre is (0.5, 0.5).
"""

from collections.abc import Iterable
from typing import Any, Literal

import cv2
import numpy as np
import shapely

Geometry = Literal["polygons", "lines"]
Shapes = np.ndarray  # of shapely geometries

DIMENSION = {"polygons": 2, "lines": 1}
MASK_TOLERANCE = 1.8  # pixels, by which traced labels are simplified
_FIRST_MULTIPLE = int(shapely.GeometryType.MULTIPOINT)
_SPECK = 1.0  # pixels of area or length
_SMALLEST_HOLE, _SMALLEST_SIDE = 10, 5


def shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], float)


def zoom(x: float, y: float) -> np.ndarray:
    return np.diag([x, y, 1.0])


def apply(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:2, :2].T + matrix[:2, 2]


def moved(shapes: Any, matrix: np.ndarray) -> Any:
    return shapely.transform(shapes, lambda points: apply(matrix, points))


def as_shapes(shapes: Iterable[Any]) -> Shapes:
    return np.fromiter(shapes, object)


def parts(shapes: Any, geometry: Geometry) -> Shapes:
    """The single, valid polygons or lines in `shapes`, in order. Anything else in them is dropped."""
    return indexed_parts(shapes, geometry)[0]


def indexed_parts(shapes: Any, geometry: Geometry) -> tuple[Shapes, np.ndarray]:
    """As `parts`, with the index in `shapes` that each came from."""
    shapes = np.array(shapes, object, ndmin=1)
    sources = np.arange(len(shapes))
    broken = ~shapely.is_valid(shapes)
    if broken.any():
        shapes[broken] = shapely.make_valid(shapes[broken], method="structure", keep_collapsed=False)
    while (shapely.get_type_id(shapes) >= _FIRST_MULTIPLE).any():
        shapes, indices = shapely.get_parts(shapes, return_index=True)
        sources = sources[indices]
    kept = (shapely.get_dimensions(shapes) == DIMENSION[geometry]) & ~shapely.is_empty(shapes)
    return shapes[kept], sources[kept]


def extent(shapes: Any, geometry: Geometry) -> Any:
    return shapely.area(shapes) if geometry == "polygons" else shapely.length(shapes)


def clipped(shapes: Shapes, region: Any, geometry: Geometry) -> Shapes:
    """What lies in `region`, without specks. A shape that is wholly inside keeps its first vertex."""
    shapes = shapes.copy()
    crossing = ~shapely.covers(region, shapes)
    shapes[crossing] = shapely.intersection(shapes[crossing], region)
    if geometry == "lines":
        # An intersection also cuts a line where it crosses itself or runs along the region's edge.
        shapes[crossing] = shapely.line_merge(shapes[crossing], directed=True)
    shapes = parts(shapes, geometry)
    return shapes[extent(shapes, geometry) >= _SPECK]


def paths(shape: Any) -> list[np.ndarray]:
    """A line's points, or a polygon's rings (the exterior first) without their closing points."""
    if not isinstance(shape, shapely.Polygon):
        return [shapely.get_coordinates(shape)]
    rings = shapely.get_rings(shape) if shapely.get_num_interior_rings(shape) else [shape]
    return [shapely.get_coordinates(ring)[:-1] for ring in rings]


def vertex_count(shapes: Shapes) -> int:
    closing = (shapely.get_dimensions(shapes) == 2) * (1 + shapely.get_num_interior_rings(shapes))
    return int((shapely.get_num_coordinates(shapes) - closing).sum())


def trace(mask: np.ndarray, tolerance: float, centres: bool = False) -> Shapes:
    """A mask's regions as polygons that follow the pixels' outer edges, simplified by `tolerance` pixels.

    With `centres` they run through the border pixels' indices, as the original's do, and so are a pixel smaller.
    """
    grid, step = mask.astype(np.uint8), 1.0
    if not centres:
        # On a lattice of half pixels, mark every point that touches the mask. Gaps of one pixel stay open.
        grid, step = np.zeros((2 * mask.shape[0] + 1, 2 * mask.shape[1] + 1), np.uint8), 0.5
        grid[1::2, 1::2] = mask
        grid = cv2.dilate(grid, np.ones((3, 3), np.uint8))
    contours, tree = cv2.findContours(np.pad(grid, 1), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(-1, -1))
    rings: dict[int, list[np.ndarray]] = {}
    for number, contour in enumerate(contours):
        parent = tree[0, number, 3]
        if len(contour) > 3 and parent < 0:
            rings[number] = [contour[:, 0] * step]
        elif len(contour) > 3 and parent in rings and cv2.contourArea(contour) * step**2 > _SMALLEST_HOLE:
            rings[parent].append(contour[:, 0] * step)
    polygons = as_shapes(shapely.Polygon(outer, holes) for outer, *holes in rings.values())
    return parts(shapely.simplify(polygons, tolerance, preserve_topology=not centres), "polygons")


def mask_shapes(mask: np.ndarray, geometry: Geometry, tolerance: float, centres: bool = False) -> Shapes:
    """The labels that a mask stands for: its regions without the tiny ones, or their centre lines."""
    if geometry == "lines":
        return _centre_lines(mask, tolerance)
    polygons = trace(mask, tolerance, centres)
    bounds = shapely.bounds(polygons)
    large = (bounds[:, 2:] - bounds[:, :2] > _SMALLEST_SIDE).all(1)
    cut = ((bounds[:, :2] <= 0) | (bounds[:, 2:] >= mask.shape[::-1])).any(1)  # so perhaps part of something large
    return polygons[large if centres else large | cut]


def _centre_lines(mask: np.ndarray, tolerance: float) -> Shapes:
    from skimage.morphology import skeletonize

    margin = 16  # a skeleton stops short of the edge, unless the road goes on beyond it
    thin = np.pad(skeletonize(np.pad(mask, margin, mode="edge")), 1)
    y, x = np.nonzero(thin)
    links = []
    for dx, dy in ((1, 0), (0, 1), (1, 1), (-1, 1)):
        linked = thin[y + dy, x + dx]
        if dx and dy:  # a diagonal beside two straight links would close a triangle
            linked &= ~thin[y, x + dx] & ~thin[y + dy, x]
        start = np.stack([x[linked], y[linked]], 1) - margin - 0.5
        links.append(np.stack([start, start + np.array([dx, dy])], 1))
    lines = parts(shapely.line_merge(shapely.multilinestrings(shapely.linestrings(np.concatenate(links)))), "lines")
    return shapely.simplify(clipped(lines, shapely.box(0, 0, *mask.shape[::-1]), "lines"), tolerance)


def draw(image: np.ndarray, shapes: Shapes, colour: Any, thickness: int = 1) -> np.ndarray:
    """Draw smooth outlines and their vertices into `image`."""
    for shape in shapes:
        for path in paths(shape):
            points = np.round((path - 0.5) * 16).astype(np.int32)
            cv2.polylines(image, [points], isinstance(shape, shapely.Polygon), colour, thickness, cv2.LINE_AA, 4)
            for point in points.tolist():
                cv2.circle(image, point, 16 * (thickness + 1), colour, -1, cv2.LINE_AA, 4)
    return image


def warped(image: np.ndarray, matrix: np.ndarray, size: tuple[int, int], **options: Any) -> np.ndarray:
    """`cv2.warpAffine` for any number of bands."""
    groups = [np.ascontiguousarray(image[..., start : start + 4]) for start in range(0, image.shape[2], 4)]
    return np.dstack([cv2.warpAffine(bands, matrix, size, **options) for bands in groups])
