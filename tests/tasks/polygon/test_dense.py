"""The dense head and random crops, in training."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
import torch
from torch.utils.data import DataLoader

import project
from project.cli.config import compose
from project.data.samples import Request
from project.engine.recipes import Situation
from project.tasks.polygon import Polygon, PolygonData, collate
from project.tasks.polygon.dense.detection import DenseDetector
from project.tasks.polygon.geo.vectors import read_vectors
from project.tasks.polygon.shapes import as_shapes, moved
from tests import support
from tests.engine.test_habits import same_weights, stock
from tests.tasks.polygon import maps
from tests.tasks.polygon.tiny import TINY, Roofs, backbone

NETWORK = {"backbone": "small", "backbone_args": {"channels": [16] * 4}, "dense_width": 32, "weights": None}
DATA = {"image_size": 64, "overlap": None, "crops": 16, "crop_size": 32, "batch_size": 4, "val_batch_size": 1}
SHORT = [
    "task=polygon",
    "data.root=root",
    "model.backbone=small",
    "model.backbone_args={channels:[16,16,16,16]}",
    "model.dense_width=32",
    "model.views=1",
    "data.image_size=64",
    "data.crop_size=32",
    "data.resolution=native",
    "trainer.precision=32-true",
    "trainer.max_epochs=1",
]


def dense(**changes):
    torch.manual_seed(0)
    return Polygon(**NETWORK | {"head": "dense", "views": 2} | changes)


def test_the_default_learns_a_town_and_lists_its_errors():
    houses = maps.write_town("root", 320, 256)
    text = support.run("train", *SHORT, "data.crops=640", "optimizer.lr=0.01", "run.dir=run").succeeded().text
    scores = support.metrics("run")
    assert "recipe=polygon/dense_scratch" in text and scores["val/iou"] > 0.75 and scores["val/building_f1"] > 0.9
    (found,) = project.load("run").predict("root/town.tif")
    assert len(found.shapes) == len(houses) and maps.iou(found.shapes, moved(houses, maps.grid())) > 0.75
    maps.write_labels("root/houses.geojson", np.append(houses[2:], shapely.box(24, 22, 36, 38)))
    support.run("evaluate", "checkpoint=run", "data.split=all", "run.dir=scores").succeeded()
    features = json.loads(Path("scores/errors.geojson").read_text())["features"]
    assert [feature["properties"]["error"] for feature in features] == ["missed", "false", "false"]
    assert (
        maps.iou(read_vectors([Path("scores/errors.geojson")]).to(maps.UTM)[1:], moved(houses[:2], maps.grid())) > 0.7
    )


def test_roads_train_on_five_bands_and_get_apls():
    roads = as_shapes(shapely.LineString([(0, y), (160, y + 9)]) for y in range(15, 120, 30))
    maps.write_raster("root/a.tif", maps.painted(shapely.buffer(roads, 4), 160, 128).repeat(2, 2)[..., :5].astype("u2"))
    maps.write_labels("root/roads.geojson", roads)
    support.run("train", *SHORT, "data.crops=320", "optimizer.lr=0.01", "data.bands=all", "run.dir=run").succeeded()
    assert project.load("run").net.bands == 5 and support.metrics("run")["val/apls"] > 0.8
    support.run("predict", "run", "root", "-o", "roads.gpkg", "--draw", "pictures").succeeded()
    assert len(read_vectors([Path("roads.gpkg")]).shapes) == len(roads)


def test_crops_show_their_labels_and_no_held_out_pixel():
    houses = maps.write_town("root", 320, 256)
    pixels = maps.painted(houses, 320, 256)
    data = maps.read("root", crops=200, crop_size=40, val_fraction=0.3)
    held = [data.validation.tiles.region(number).outline for number in set(data.validation.column("region"))]
    pixels[maps.painted(held, 320, 256)[..., 0] > 130] = (0, 255, 0)
    # Marked in the file, the blocks are others. So the marked file is cut by the regions of the plain one.
    maps.write_raster("marked/town.tif", pixels)
    maps.write_labels("marked/houses.geojson", houses)
    regions = [data.training.tiles.region(number) for number in sorted(set(data.training.column("region")))]
    marked = PolygonData("marked", image_size=48, overlap=8, augment=[], crops=200, crop_size=40)
    marked._regions = lambda *_: (regions, [])
    marked.setup("fit")
    marked.training.with_maps = True
    batch = marked.training.load(Request(np.arange(200), epoch=0))
    assert batch["image"][:, 1].equal(batch["image"][:, 0]) and (batch["image"][:, 0] == 0).any()
    bright, labelled = batch["image"][:, 0] > 130, batch["maps"][:, 0] > 0
    assert (bright & labelled).sum() / (bright | labelled).sum() > 0.9
    again, later = (marked.training.load(Request(np.array([7]), epoch=epoch))["image"][0] for epoch in (0, 1))
    assert again.equal(batch["image"][7]) and not later.equal(again)


def test_resuming_is_exact_and_scores_are_equal_on_two_devices():
    def data():
        return PolygonData("root", val_fraction=0.4, **DATA)

    class Save(Polygon):
        def after_step(self):
            if self.global_step == 3:
                self.trainer.save_checkpoint("half.ckpt")

    def score(devices):
        model = project.load("whole.ckpt")
        stock(limit_val_batches=None, devices=devices, strategy="ddp").validate(model, data(), verbose=False)
        return model.scores

    maps.write_town("root", 256, 256)
    limits, settings = {"max_epochs": 6, "limit_train_batches": None}, {"optimizer": {"lr": 0.01}, "min_area": 4}
    torch.manual_seed(0)
    (trainer := stock(**limits)).fit(whole := Save(**NETWORK, head="dense", views=2, **settings), data())
    stock(**limits).fit(resumed := dense(**settings), data(), ckpt_path="half.ckpt")
    same_weights(whole, resumed)
    trainer.save_checkpoint("whole.ckpt")
    one, two = (support.Forked(lambda count=count: score(count), count).wait()[0] for count in (1, 2))
    assert one == two and one["val/iou"] > 0


def test_a_compiled_step_is_one_graph_and_the_export_gives_the_maps(traced):
    import onnxruntime

    maps.write_town("root")
    for folder, setting in (("eager", "false"), ("compiled", "true")):
        support.run("train", *SHORT, "data.crops=16", f"run.compile={setting}", f"run.dir={folder}").succeeded()
    assert len(traced) == 1
    torch.testing.assert_close(support.weights("compiled"), support.weights("eager"))
    support.run("export", "eager", "-o", "model.onnx").succeeded()
    images = torch.rand(3, 3, 64, 64)
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(["maps"], {"images": images.numpy()})
    np.testing.assert_allclose(exported, project.load("eager")(images).sigmoid().detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("trunk", "arguments"),
    [
        (backbone(), None),
        ("test_convnext", None),
        ("test_vit", {"depth": 3}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 16, "depths": [1] * 4, "num_heads": [1] * 4}),
    ],
    ids=["module", "convnext", "vit", "swin"],
)
def test_any_trunk_trains_on_your_own_loader_and_maps_any_size(trunk, arguments):
    model, loader = (
        dense(backbone=trunk, backbone_args=arguments, freeze_depthwise=True),
        DataLoader(Roofs(), 4, collate_fn=collate),
    )
    stock(limit_val_batches=1).fit(model, loader, loader)
    assert "val/building_f1" in model.scores
    with model.predicting():
        assert model.detector.maps(torch.rand(3, 45, 19)).shape == (3, 45, 19)


def test_every_view_is_turned_back():
    class Identity(torch.nn.Module):
        narrow, fixed_size, size = torch.nn.Conv2d(1, 1, 1), False, 16

        def forward(self, images):
            seen.append(images.clone())
            return (images if images.is_floating_point() else images / 255).logit()

    seen, ramp = [], (torch.arange(128)[:, None] + torch.arange(256) // 2).byte().expand(3, -1, -1)
    detector = DenseDetector(Identity(), "polygons", 8, 0, True)
    assert np.abs(detector.maps(ramp).astype(int) - ramp.numpy()).max() <= 1  # zooming keeps a ramp as it is
    assert len({view.numpy().tobytes() for view in seen}) == 8
    assert {min(view.shape[2:]) for view in seen} == {96, 128, 160}
    detector.net.fixed_size, image = True, torch.randint(256, (3, 32, 64), dtype=torch.uint8)
    assert (detector.maps(image) == image.numpy()).all()


def test_pix2poly_takes_crops_maps_a_dense_trunk_and_slots_from_the_data(messages):
    maps.write_town("root")
    support.run("train", *SHORT, "data.crops=8", "run.dir=dense").succeeded()
    settings = ["model.backbone_args={channels:[16,16,16,16]}", "model.weights=dense", "model.dense_weight=1"]
    model, data, trainer = project.build(
        *TINY["polygon"], *settings, "data.root=root", "data.crops=24", "model.slots=auto", "run.dir=run"
    )
    same_weights(model.net.backbone, project.load("dense").net.backbone)
    assert 4 < data.training.vertex_counts().max() <= model.facts["slots"] <= 32
    trainer.fit(model, data)
    assert model.loss_log.means["maps"] > 0 and not any("lose whole shapes" in line for line in messages)


@pytest.mark.parametrize(
    ("given", "recipe"),
    [
        ({}, "small"),
        ({"model.backbone": "resnet34.a1_in1k"}, "dense"),
        ({"model.weights": None}, "dense_scratch"),
        ({"model.slots": 64}, "pix2poly"),
        ({"model.head": "sequence", "model.backbone": "small"}, "pix2poly_scratch"),
        ({"model.weights": str(Path(__file__).parents[2] / "engine/format_1/polygon/checkpoints/last.ckpt")}, "full"),
    ],
)
def test_the_recipe_suits_the_users_keys(given, recipe):
    assert Polygon.choose_recipe(Situation(Path(), "cpu", given)).recipe == f"polygon/{recipe}"
    assert compose("train", [f"recipe=polygon/{recipe}", "data.root=."])["task"] == "polygon"


def test_a_city_on_a_gpu_gets_pix2poly():
    with open("city.tif", "wb") as file:
        file.truncate(3 * 10**9)
    chosen = [Polygon.choose_recipe(Situation(Path(), device, {})).recipe for device in ("cuda", "cpu")]
    assert chosen == ["polygon/pix2poly", "polygon/small"]


@pytest.mark.parametrize(("label_bytes", "recipe"), [(10**5, "small"), (10**8, "pix2poly")])
def test_a_large_raster_with_few_labels_gets_the_dense_head(label_bytes, recipe):
    for name, size in (("city.tif", 3 * 10**9), ("buildings.geojson", label_bytes)):
        with open(name, "wb") as file:
            file.truncate(size)
    assert Polygon.choose_recipe(Situation(Path(), "cuda", {})).recipe == f"polygon/{recipe}"
