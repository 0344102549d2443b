import csv
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch

import project
from project.cli.config import compose
from project.engine.configs import CONF
from project.tasks.polygon.shapes import as_shapes
from tests import support
from tests.tasks.polygon import maps
from tests.tasks.polygon.tiny import TINY

TINY = TINY["polygon"]


def test_the_demo_trains_scores_and_predicts_without_extras(monkeypatch, tmp_path):
    monkeypatch.setenv("QUINTET_CACHE", str(tmp_path / "cache"))
    for name in [*sys.modules, "rasterio", "pyogrio", "pycocotools"]:
        if name.partition(".")[0] in ("rasterio", "pyogrio", "pycocotools"):
            monkeypatch.setitem(sys.modules, name, None)
    text = support.run("train", *TINY, "run.dir=run").succeeded().text
    assert text.count("Warning") == text.count("no better than a trivial method") == 1 and "95% interval" in text
    scores = support.metrics("run")
    assert list(scores)[:3] == ["val/iou", "val/baseline_iou", "val/building_f1"] and "val/ap" in scores
    with open("run/tiles.csv") as file:
        assert np.mean([float(row["iou"]) for row in csv.DictReader(file)]) == pytest.approx(
            scores["val/tile_iou"], abs=1e-4
        )
    assert Path("run/panel.png").exists()
    support.run("evaluate", "checkpoint=run/checkpoints/last.ckpt", "run.dir=again").succeeded()
    assert support.metrics("again") == scores
    (photo,) = support.write_photos("photos", 1)
    support.run("predict", "run", photo, "-o", "map.geojson", "--draw", "pictures").succeeded()
    support.run("predict", "run", photo, "-o", "map.json").succeeded()
    support.run("predict", "run", photo, "-o", "map.gpkg").refused("geo")


def test_a_compiled_step_is_one_graph_with_the_same_results(traced):
    for folder, setting in (("eager", "false"), ("compiled", "true")):
        overrides = ["trainer.max_epochs=1", "trainer.precision=bf16-mixed", f"run.compile={setting}"]
        support.run("train", *TINY, *overrides, f"run.dir={folder}").succeeded()
    assert len(traced) == 1
    torch.testing.assert_close(support.weights("compiled"), support.weights("eager"))


@pytest.mark.parametrize("geometry", ["polygons", "lines"])
def test_the_originals_settings_train_and_add_published_scores(geometry):
    maps.write_town("root")
    if geometry == "lines":
        maps.write_labels(
            "root/houses.geojson", as_shapes(shapely.LineString([(0, y), (160, y + 9)]) for y in range(5, 120, 20))
        )
    overrides = ["recipe=polygon/original", "model.backbone=small", "model.weights=null", *TINY[2:], "model.bins=32"]
    support.run("train", *overrides, "data.root=root", "trainer.max_epochs=1", "run.dir=run").succeeded()
    scores = support.metrics("run")
    assert "val/iou" in scores and any(name.startswith("val/published_") for name in scores)
    assert project.load("run").facts["look"]["resolution"] == pytest.approx([0.5, 0.5], rel=0.01)


def test_evaluating_elsewhere_uses_the_labels_there_at_the_models_resolution():
    houses = maps.write_town("root")
    own = ["data.root=root", "data.labels_path=houses.geojson", "data.resolution=auto", "trainer.max_epochs=1"]
    support.run("train", *TINY, *own, "run.dir=run").succeeded()
    elsewhere = maps.grid(0.25, east=600_000)
    maps.write_raster("other/town.tif", maps.painted(houses, 160, 128), elsewhere)
    maps.write_labels("other/roofs.geojson", houses, elsewhere)
    result = support.run("evaluate", "checkpoint=run", "data.root=other", "data.split=all", "run.dir=scored")
    metres = project.load("run").facts["look"]["resolution"][0]
    assert f"{metres:.3g} m per pixel" in result.succeeded().text and "all/iou" in support.metrics("scored")
    assert result.text.count("Reading polygons") == 1


@pytest.mark.parametrize("recipe", sorted(path.stem for path in CONF.glob("recipe/polygon/*.yaml")))
def test_recipes_compose(recipe):
    config = compose("train", [f"recipe=polygon/{recipe}", "data.root=."])
    assert config["model"]["_target_"] == "project.tasks.polygon.Polygon"


@pytest.mark.slow
def test_the_demo_learns():
    before = os.times()
    support.launch("train", "task=polygon", "run.dir=run").succeeded()
    scores, seconds = support.metrics("run"), sum(os.times()[2:4]) - sum(before[2:4])
    print(scores, f"in {seconds:.0f} CPU-seconds")
    assert scores["val/iou"] >= 0.6 > 3 * scores["val/baseline_iou"]


@pytest.mark.slow
def test_a_pretrained_trunk_trains():
    maps.write_town("root")
    overrides = ["model.backbone=vit_small_patch16_224.dino", "data.image_size=64", "data.overlap=8", "model.slots=32"]
    short = ["data.batch_size=2", "trainer.max_steps=2", "model.sinkhorn_steps=5"]
    model, data, trainer = project.build("recipe=polygon/full", "data.root=root", "run.dir=run", *overrides, *short)
    assert model.net.backbone.norm.weight.std() > 0.05  # all ones in an untrained one
    trainer.fit(model, data)
    assert "val/iou" in support.metrics("run")
