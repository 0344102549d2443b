import numpy as np
import pytest
import shapely

from project.tasks.polygon import coco, metrics
from project.tasks.polygon.shapes import as_shapes
from tests import support
from tests.tasks.polygon.maps import cases

MASKS = {"IoU": "iou", "F1": "f1", "PA": "accuracy"}
MASKS |= {f"{theirs}-topo": f"topo_{ours}" for theirs, ours in MASKS.items()}
NAMES = MASKS | {"C-IoU": "ciou", "N-ratio": "n_ratio", "PoLiS": "polis", "MTA": "mta"}
SIZES = ["_small", "_medium", "_large"]
COCO = ["ap", "ap50", "ap75", *(f"ap{size}" for size in SIZES), "ar1", "ar10", "ar", *(f"ar{size}" for size in SIZES)]


def inputs(found, truth, geometry):
    return [metrics.instances(found, 224, geometry, np.ones(len(found)))], [metrics.instances(truth, 224, geometry)]


def scores(tiles, published):
    metric = metrics.PublishedScores() if published else metrics.tile_metrics("polygons")
    for tile in tiles:
        found = as_shapes(map(shapely.Polygon, tile["pred"]))
        truth = as_shapes(shapely.Polygon(exterior, holes) for exterior, *holes in tile["truth"])
        metric.update(*inputs(found, truth, "polygons"))
    return {name: value.item() for name, value in metric.compute().items()}


def corrected(name):
    case = support.reference("polygon")["metrics"][name]
    return scores(case["input"]["tiles"], False), case["output"]["pred_closed_once"]


@cases("metrics")
def test_published_scoring_is_the_originals(given, expected, tolerance):
    ours, theirs = scores(given["tiles"], True), expected["pred_closed_twice"]
    for name in theirs.keys() & NAMES:
        assert ours[NAMES[name]] == pytest.approx(theirs[name], abs=0.01 if name == "MTA" else tolerance), name
    assert ("polis" in ours) == ("PoLiS" in theirs)
    if "COCO_stats" in theirs:
        assert [ours.get(name, -1) for name in COCO] == pytest.approx(theirs["COCO_stats"], abs=tolerance)


@pytest.mark.parametrize("name", ["shifted", "rotated", "extra_vertex", "two_tiles"])
def test_corrected_mask_scores_agree_where_no_fault_shows(name):
    ours, theirs = corrected(name)
    assert [ours[own] for own in MASKS.values()] == pytest.approx([theirs[their] for their in MASKS], abs=1e-5)


def test_corrected_scoring_mends_the_faults():
    perfect, _ = corrected("identical")
    assert [perfect[name] for name in ("iou", "ciou", "n_ratio", "polis")] == [1, 1, 1, 0]
    missed, theirs = corrected("missed_tile")
    assert missed["iou"] == pytest.approx(theirs["IoU"] / 2) and missed["n_ratio"] == 0.5
    assert missed["polis"] == pytest.approx(theirs["PoLiS"] * 5 / 4)
    assert corrected("courtyard")[0]["iou"] == pytest.approx(1 - 40**2 / 100**2)
    assert corrected("extra_vertex")[0]["n_ratio"] == pytest.approx(7 / 6)
    assert corrected("negative_tile")[0]["ap"] == pytest.approx(0.7)
    assert scores([{"truth": [], "pred": []}], False)["iou"] == 1


@cases("road_metrics")
def test_road_scores_are_the_originals(given, expected, tolerance):
    found, truth = (as_shapes(map(shapely.LineString, given[side])) for side in ("pred", "truth"))
    ours = {name: value.item() for name, value in metrics.IoU()(*inputs(found, truth, "lines")).items()}
    assert [ours["iou"], ours["accuracy"], ours["f1"]] == pytest.approx(list(expected.values()), abs=tolerance)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rasterising_is_pycocotools():
    from pycocotools import mask

    rng = np.random.default_rng(0)
    for trial in range(300):
        ring = rng.uniform(0, 40, (rng.integers(3, 9), 2)).round(trial % 3)
        theirs = mask.decode(mask.frPyObjects([ring.ravel().tolist()], 40, 40))[..., 0]
        assert (coco.rasterise(ring, 40) == theirs).all()


@pytest.mark.parametrize("seed", range(3))
def test_ap_and_ar_are_pycocotools(seed):
    from pycocotools import mask
    from pycocotools.coco import COCO as Dataset
    from pycocotools.cocoeval import COCOeval

    rng, tiles, sides = np.random.default_rng(seed), [], ([], [])
    for image in range(12):
        corners = rng.uniform(0, 100, (rng.integers(0, 9), 2))
        boxes = np.hstack([corners, corners + rng.uniform(10, 120, (len(corners), 1))])
        guesses = np.abs(np.repeat(boxes, 2, 0) + rng.normal(0, 4, (2 * len(boxes), 4)))[rng.integers(3) :]
        truth, found = (metrics.filled(shapely.box(*some.T), 224) for some in (boxes, guesses))
        confidence = rng.random(len(found)).round(1)
        tiles.append(coco.match(found, confidence, truth, truth.sum((1, 2))))
        for side, masks, ranks in zip(sides, (truth, found), (np.ones(len(truth)), confidence), strict=True):
            for pixels, score in zip(masks, ranks, strict=True):
                entry = {"id": len(side) + 1, "image_id": image, "category_id": 1, "iscrowd": 0, "score": score}
                side.append(entry | {"segmentation": mask.encode(np.asfortranarray(pixels)), "area": pixels.sum()})
    sets = Dataset(), Dataset()
    for dataset, side in zip(sets, sides, strict=True):
        images = [{"id": image, "height": 224, "width": 224} for image in range(12)]
        dataset.dataset = {"images": images, "annotations": side, "categories": [{"id": 1}]}
        dataset.createIndex()
    theirs = COCOeval(*sets, "segm")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [coco.summarise(tiles).get(name, -1) for name in COCO] == pytest.approx(theirs.stats)
