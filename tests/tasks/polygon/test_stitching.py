import itertools

import numpy as np
import pytest
import shapely

from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.shapes import as_shapes, moved, shift, vertex_count
from project.tasks.polygon.tokens import Detections
from tests.tasks.polygon.maps import iou, restitched, town


def terraces(rng):
    """Slanted rows of houses that share their walls."""
    walls = np.cumsum(rng.uniform(12, 40, 5)) - 5
    houses = [shapely.box(a, y, b, y + 25) for y in (5, 30, 90, 115) for a, b in itertools.pairwise(walls)]
    angle = rng.uniform(0, 90)
    return moved(as_shapes(shapely.affinity.rotate(h, angle, (80, 80)) for h in houses), shift(*rng.uniform(50, 70, 2)))


@pytest.mark.parametrize("seed", range(10))
def test_neighbours_that_touch_stay_apart_across_seams(seed):
    houses = terraces(np.random.default_rng(seed))
    found = restitched(houses, 300, 300)
    assert len(found) == len(houses) and shapely.is_valid(found).all()
    assert min(max(iou(house, shape) for shape in found) for house in houses) > 0.88
    assert vertex_count(found) <= 1.25 * vertex_count(houses)


@pytest.mark.parametrize("seed", range(5))
def test_tiles_that_disagree_by_a_pixel_or_two_still_give_one_polygon_each(seed):
    rng = np.random.default_rng(seed)
    houses = terraces(rng)
    found = restitched(
        houses, 300, 300, change=lambda f: f._replace(shapes=moved(f.shapes, shift(*rng.uniform(-1, 1, 2))))
    )
    assert len(found) == len(houses) and iou(found, houses) > 0.9


def test_a_building_of_many_tiles_keeps_its_courtyard_and_arms():
    ring = shapely.box(10, 10, 190, 120) - shapely.box(40, 40, 150, 90)
    comb = shapely.box(10, 130, 190, 190) - shapely.box(5, 140, 170, 148) - shapely.box(30, 160, 195, 175)
    found = restitched(as_shapes([ring, comb]), 200, 200)
    assert sorted(shapely.normalize(found), key=lambda s: s.bounds) == [ring.normalize(), comb.normalize()]


def test_walls_on_a_seam_part_buildings():
    houses = as_shapes([shapely.box(30, 30, 58, 58), shapely.box(58, 30, 90, 58), shapely.box(30, 58, 58, 90)])
    found = restitched(houses, 116, 116)
    assert sorted(shape.bounds for shape in found) == sorted(house.bounds for house in houses)


def test_roads_come_out_as_whole_lines():
    roads = as_shapes(map(shapely.LineString, [[(3, 20), (120, 45), (197, 190)], [(100, 2), (20, 197)]]))
    found = restitched(roads, 200, 200, geometry="lines")
    assert len(found) == 2
    assert max(min(road.hausdorff_distance(line) for line in found) for road in roads) < 1.5


def test_shapes_come_out_before_the_rows_below_are_read():
    starts, rows_read = list(range(0, 1000, 50)), []

    def tiles():
        for y in starts:
            rows_read.append(y)
            yield 0, y, Detections(town(32, 32), np.array([0.25]))

    shape, confidence = next(Stitcher([0], starts, 64, 1.0, "polygons", 10).stitch(tiles()))
    assert shape.bounds == (7, 9, 21, 19) and confidence == 0.25 and len(rows_read) <= 3
