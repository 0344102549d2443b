"""Imagery that nobody labelled is neither trained on nor scored."""

from pathlib import Path

import numpy as np
import pytest
import shapely

from project.cli.config import compose, published_data
from project.engine.builder import build_evaluation
from project.tasks.polygon.geo.coverage import labelled_region
from project.tasks.polygon.shapes import as_shapes, moved, shift
from tests.support import run
from tests.tasks.polygon.maps import agreement, grid, read, town, write_geojson, write_labels, write_raster, write_town
from tests.workloads import TINY

SCENE = shapely.box(0, 0, 4000, 3000)
PATCH = moved(town(400, 300), shift(700, 200))


def test_labelled_patches_are_outlined_tightly():
    patches = [PATCH, moved(PATCH, shift(2500, 2000))]
    region = labelled_region(np.concatenate(patches), SCENE)
    boxes = shapely.union_all([shapely.box(*shapely.total_bounds(patch)) for patch in patches])
    assert region.covers(boxes) and boxes.buffer(16, join_style="mitre").covers(region)


def test_a_fully_labelled_town_keeps_its_park_and_its_edges():
    houses = town(4000, 3000, 100)
    assert labelled_region(houses[~shapely.box(1000, 1000, 1900, 1900).intersects(houses)], SCENE) is None


@pytest.mark.parametrize("label", [shapely.box(2000, 1500, 2020, 1520), shapely.LineString([(0, 100), (4000, 2900)])])
def test_a_lone_building_or_road_keeps_its_surroundings(label):
    region = labelled_region(as_shapes([label]), SCENE)
    assert region.covers(label.buffer(490) & SCENE) and label.buffer(800).covers(region)


def test_small_images_are_kept_whole():
    assert labelled_region(PATCH, shapely.box(0, 0, 1200, 800)) is None


@pytest.mark.parametrize("own_files", [False, True])
def test_a_scene_without_labels_is_used_only_if_it_has_a_label_file_of_its_own(own_files):
    write_town("root")
    write_raster("root/far.tif", np.full((1100, 1100, 3), 40, np.uint8), grid(east=600_000))
    if own_files:
        Path("root/houses.geojson").rename("root/town.geojson")
        write_geojson("root/far.geojson", [])
    data = read("root", image_size=128, resolution="native", val_fraction=0)
    used = {Path(data.scenes[number]["name"]).stem for number in data.training.column("scene")}
    assert used == ({"town", "far"} if own_files else {"town"})


def write_partly_labelled(root):
    pixels = np.full((1100, 1300, 3), 40, np.uint8)
    houses = town(1300, 1100)
    for left, top, right, bottom in shapely.bounds(houses).astype(int):
        pixels[top:bottom, left:right] = 220
    write_raster(f"{root}/town.tif", pixels)
    write_labels(f"{root}/houses.geojson", houses[shapely.box(320, 160, 736, 480).contains(houses)])


def test_unlabelled_houses_do_not_teach_that_nothing_is_there(messages):
    write_partly_labelled("root")
    data = read("root", image_size=128, resolution="native")
    assert agreement(data.training) == agreement(data.validation) == 1
    assert any("91% of town.tif" in line and "data.area=null" in line for line in messages)
    assert agreement(read("root", image_size=128, resolution="native", area=None).training) < 0.2


@pytest.mark.parametrize(("trained_with", "expected"), [("auto", "auto"), ("null", None), ("area.geojson", "auto")])
def test_evaluating_another_place_forgets_only_the_file(trained_with, expected):
    for root in ("here", "there"):
        write_raster(f"{root}/town.tif", np.random.default_rng(len(root)).integers(0, 255, (128, 160, 3), np.uint8))
        write_labels(f"{root}/houses.geojson", town())
    write_labels("area.geojson", as_shapes([shapely.box(0, 0, 150, 128)]))
    run("train", *TINY["polygon"], "data.root=here", f"data.area={trained_with}", "run.dir=run").succeeded()
    config = compose("evaluate", ["checkpoint=run", "data.root=there"])
    assert build_evaluation(config, published_data).data.area == expected
