"""From perfect maps to shapes, and the scores of whole maps."""

import numpy as np
import pytest
import shapely
from shapely.affinity import rotate

from project.tasks.polygon.apls import apls, path_agreement
from project.tasks.polygon.dense.buildings import buildings
from project.tasks.polygon.dense.roads import roads
from project.tasks.polygon.dense.targets import dense_targets
from project.tasks.polygon.map_scores import MapScorer, summarise
from project.tasks.polygon.shapes import as_shapes, paths, vertex_count
from tests.tasks.polygon import maps


def perfect(shapes, geometry="polygons", size=160):
    return dense_targets(as_shapes(shapes), size, geometry) / np.float32(255)


def lines(*points):
    return as_shapes(map(shapely.LineString, points))


@pytest.mark.parametrize("degrees", [0, 17, 45, 71])
@pytest.mark.parametrize("cut", [None, (80, 80, 130, 130), (62, 66, 98, 94)], ids=["box", "corner", "courtyard"])
def test_square_buildings_come_out_square(degrees, cut):
    shape = shapely.box(40, 45, 120, 115)
    shape = rotate(shape - shapely.box(*cut) if cut else shape, degrees, (80, 80))
    found, confidence = buildings(perfect([shape]) * 0.9, 50)
    assert vertex_count(found) == vertex_count(as_shapes([shape])) and maps.iou(found, shape) > 0.96
    assert confidence == pytest.approx([0.9])
    for ring in paths(found[0]):
        walls = np.roll(ring, -1, 0) - ring
        assert (walls * np.roll(walls, 1, 0)).sum(1) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("shape", [shapely.Point(80, 80).buffer(45), shapely.Polygon([(20, 20), (140, 40), (60, 130)])])
def test_other_buildings_keep_their_form(shape):
    found = buildings(perfect([shape]), 50).shapes
    assert maps.iou(found, shape) > 0.9 and vertex_count(found) <= 16


def test_terraced_houses_stay_apart_and_specks_go():
    row = [rotate(shapely.box(x, 60, x + 20, 100), 20, (80, 80)) for x in range(30, 130, 20)]
    found = buildings(perfect([*row, shapely.box(2, 2, 7, 7)]), 50).shapes
    assert len(found) == 5 and all(max(maps.iou(ours, house) for ours in found) > 0.85 for house in row)
    assert shapely.area(found).sum() == pytest.approx(shapely.union_all(found).area, rel=0.01)


def test_roads_become_a_connected_graph_across_a_gap():
    truth = lines([(0, 50), (160, 60)], [(80, 55), (70, 160)])
    probabilities = perfect(truth, "lines")
    probabilities[:, 100:112] = 0
    found = roads(probabilities).shapes
    ends = [line.coords[end] for line in found for end in (0, -1)]
    assert len(found) == 3 and max(map(ends.count, ends)) == 3 and apls(path_agreement(found, truth)) > 0.97


def test_apls():
    road = lines([(0, 0), (100, 0)])
    assert apls(path_agreement(lines([(0, 2), (100, 2)]), road)) == pytest.approx(1)
    assert apls(path_agreement(lines([(0, 5), (100, 5)]), road)) == apls(path_agreement(road[:0], road)) == 0
    # Of the three true routes between 0, 50 and 100 m, the gap leaves one. Both found routes are right.
    broken = lines([(0, 0), (50, 0)], [(60, 0), (100, 0)])
    assert apls(path_agreement(broken, road)) == pytest.approx(2 * (1 / 3) / (1 / 3 + 1))


def test_map_scores_count_each_building_once():
    truth = as_shapes([shapely.box(x, 10, x + 20, 30) for x in (10, 40, 70)] + [shapely.box(98, 40, 120, 50)])
    found = as_shapes([shapely.box(10, 10, 30, 30), shapely.box(40, 10, 48, 30), shapely.box(48, 10, 60, 30)])
    scorer, outline = MapScorer("polygons", 50, None), shapely.box(0, 0, 100, 100)
    comparison = scorer.compare(0, found, truth, outline)
    expected = {"iou": 800 / 1220, "baseline_iou": 0.122, "corners": 4, "true_corners": 4}
    assert summarise([comparison]) == pytest.approx(
        expected | dict.fromkeys(["building_f1", "building_precision", "building_recall"], 2 / 3)
    )
    assert list(comparison.missed) == [truth[2]] and list(comparison.false) == [found[1]]
    nothing = [scorer.compare(0, found[:0], shapes, outline) for shapes in (truth, truth[:0], truth[:0])]
    assert summarise(nothing)["iou"] == 0
