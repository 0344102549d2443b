import numpy as np
import pytest
import shapely

from project.tasks.polygon.geo.mosaic import origins
from project.tasks.polygon.geo.rasters import to_bytes, value_range
from project.tasks.polygon.shapes import as_shapes, mask_shapes, paths, trace, vertex_count
from project.tasks.polygon.tokens import Vocabulary, cycles
from tests.tasks.polygon.maps import cases, iou, through_tokens


def as_original(shapes, slots):
    whole = shapely.transform(as_shapes(shapes), lambda points: points.clip(0, 223).round())
    tokens, successors = Vocabulary(224, 224, slots).encode(whole, sort=False)
    return tokens[tokens != 226].tolist(), [[slot, successor] for slot, successor in enumerate(successors)]


@cases("tokeniser")
def test_tokens_are_the_originals(given, expected, tolerance):
    vocabulary = Vocabulary(224, given.get("bins", 224), 8)
    lines = [shapely.LineString(np.array(given["yx"])[:, ::-1])] if given["yx"] else []
    tokens, _ = vocabulary.encode(as_shapes(lines), sort=False)
    assert tokens[tokens != vocabulary.pad].tolist() == expected["tokens"]
    decoded = np.reshape(expected.get("decoded_yx", []), (-1, 2))
    np.testing.assert_allclose(vocabulary.vertices(tokens)[:, ::-1], decoded, atol=tolerance)


@cases("sequence_to_vertices")
def test_tokens_after_the_end_are_ignored(given, expected, tolerance):
    vertices = Vocabulary(224, 224, 4).vertices(np.array(given["tokens"]))
    np.testing.assert_allclose(vertices[:, ::-1], expected["yx"], atol=tolerance)


@cases("building_target")
def test_building_targets(given, expected, tolerance):
    rings = [[np.reshape(ring, (-1, 2)) for ring in own] for own in given["segmentations"] if own]
    tokens, ones = as_original([shapely.Polygon(exterior, holes) for exterior, *holes in rings], given["N"])
    if len(expected["ones"]) == given["N"]:
        assert (tokens, ones) == (expected["tokens"], expected["ones"])
    else:  # the original cuts the second ring short; here it is dropped
        assert tokens == [*expected["tokens"][:9], 225]
        assert ones == [*expected["ones"][:4], [4, 4], [5, 5], [6, 6]]


@cases("road_target")
def test_road_targets(given, expected, tolerance):
    assert as_original(map(shapely.LineString, given["lines"]), given["N"]) == (expected["tokens"], expected["ones"])


@cases("assembly")
def test_cycles_are_the_originals(given, expected, tolerance):
    points = np.array(given["vertices_yx"])[:, ::-1]
    rings = [points[[*ring, ring[0]]].tolist() for ring in cycles(np.array(given["successor"]), len(points))]
    assert rings == expected["rings_xy"]


@cases("tiling")
def test_tile_origins(given, expected, tolerance):
    overlap = given.get("overlap") or int(given["tile"] * given["overlap_ratio"])
    assert origins(given["size"], given["tile"], overlap) == expected["origins"]


@cases("mask_to_polygons")
def test_masks_trace_as_the_originals(given, expected, tolerance):
    mask = np.zeros((224, 224), bool)
    for value, boxes in ((True, given["set"]), (False, given["clear"])):
        for top, bottom, left, right in boxes:
            mask[top:bottom, left:right] = value
    theirs = shapely.MultiPolygon([(exterior, holes) for exterior, *holes in expected["polygons"]])
    assert shapely.MultiPolygon(list(trace(mask, 1.8, centres=True))).normalize() == theirs.normalize()
    assert shapely.area(trace(mask, 1.8)).sum() == pytest.approx(mask.sum(), rel=0.015)


@cases("to_8_bit")
def test_deep_values_stretch_as_the_originals(given, expected, tolerance):
    values = np.array(given["values"], np.uint16)[:, None]
    np.testing.assert_allclose(to_bytes(values, value_range(values, 0))[:, 0], expected["values"], atol=tolerance)


def test_a_mask_keeps_a_gap_of_one_pixel_and_loses_specks():
    mask = np.zeros((40, 40), bool)
    mask[5:20, 5:15] = mask[5:20, 16:30] = mask[30:33, 30:33] = True
    assert sorted(s.bounds for s in mask_shapes(mask, "polygons", 1.8)) == [(5, 5, 15, 20), (16, 5, 30, 20)]


def test_a_road_mask_gives_centre_lines():
    mask = np.zeros((64, 64), bool)
    assert not len(mask_shapes(mask, "lines", 1.8))
    mask[28:35] = mask[30:, 10:17] = True
    truth = shapely.MultiLineString([[(0, 31.5), (64, 31.5)], [(13.5, 31.5), (13.5, 64)]])
    lines = mask_shapes(mask, "lines", 1.8)
    assert len(lines) == 3 and shapely.union_all(lines).hausdorff_distance(truth) < 2


def random_shapes(rng):
    """Stars in the quarters of a tile, some with a hole."""
    for centre in rng.permutation([(25, 25), (75, 25), (25, 75), (75, 75)])[: rng.integers(1, 5)]:
        count = rng.integers(5, 9)
        angles = (np.arange(count) + rng.random(count) / 2) * 2 * np.pi / count * rng.choice([-1, 1])
        star = centre + np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(15, 24, (count, 1))
        yield shapely.Polygon(star.round(), [shapely.box(*centre - 3, *centre + 3).exterior] * rng.integers(2))


@pytest.mark.parametrize("seed", range(20))
def test_targets_are_permutations_that_give_back_whole_shapes(seed):
    rng = np.random.default_rng(seed)
    shapes, vocabulary = as_shapes(random_shapes(rng)), Vocabulary(100, 101, int(rng.integers(4, 50)))
    tokens, successors = vocabulary.encode(shapes)
    assert sorted(successors) == list(range(vocabulary.slots))
    for target in ((tokens, successors), vocabulary.shuffled(tokens, successors, rng)):
        found = vocabulary.assemble(*target, np.ones(vocabulary.slots), "polygons").shapes
        assert all(shapely.equals(shapes, shape).any() for shape in found)
        assert (len(found) == len(shapes)) == (vertex_count(shapes) <= vocabulary.slots)
    rolled = [shapely.Polygon(np.roll(ring, 2, 0)[::-1], holes) for ring, *holes in map(paths, shapes[::-1])]
    assert vocabulary.encode(as_shapes(rolled))[0].tolist() == tokens.tolist()


def test_a_building_in_a_courtyard_is_a_building():
    shapes = as_shapes([shapely.box(0, 0, 60, 60) - shapely.box(10, 10, 50, 50), shapely.box(20, 20, 30, 30)])
    found = through_tokens(shapes, Vocabulary(64, 65, 16)).shapes
    assert len(found) == 2 and iou(found, shapes) == 1


@pytest.mark.parametrize("seed", range(30))
def test_any_tokens_assemble_into_valid_shapes(seed):
    rng = np.random.default_rng(seed)
    vocabulary = Vocabulary(32, 5, 20)
    tokens = np.array([vocabulary.bos, *rng.integers(0, 5, 2 * rng.integers(21)), vocabulary.eos])
    for geometry, kind in (("polygons", "Polygon"), ("lines", "LineString")):
        found = vocabulary.assemble(tokens, rng.permutation(20), rng.random(20), geometry)
        assert len(found.shapes) == len(found.confidence)
        assert all(shape.is_valid and shape.geom_type == kind for shape in found.shapes)


def test_a_line_opens_at_the_link_that_jumps_back():
    vocabulary = Vocabulary(64, 65, 4)
    tokens = np.array([65, 0, 10, 0, 20, 0, 0, 0, 30, 66])
    (line,) = vocabulary.assemble(tokens, np.array([2, 0, 3, 1]), np.ones(4), "lines").shapes
    assert shapely.get_coordinates(line)[:, 0].tolist() == [20, 10, 0, 30]
