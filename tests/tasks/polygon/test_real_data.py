import json
from pathlib import Path

import numpy as np
import pytest
import shapely

import project
from project.tasks.polygon import PolygonData, metrics, predict
from project.tasks.polygon.decoding.decode import Decoded
from project.tasks.polygon.geo.vectors import read_vectors
from project.tasks.polygon.shapes import moved, parts, vertex_count
from tests import support
from tests.tasks.polygon import maps

SMALL = ["recipe=polygon/demo", "data.image_size=224", "data.overlap=34", "model.bins=null", "model.min_area=50"]


@pytest.mark.slow
def test_banepas_labels_survive_tiles_tokens_and_stitching(real_data, monkeypatch):
    root = real_data / "polygon/banepa"
    data = PolygonData(root, hold_out="scene", resolution="native", augment=[])
    data.setup("fit")
    tiles, model = data.training, maps.small_model(224, slots=192)
    model.facts["overlap"] = data.overlap
    labels = {tiles.image(index).tobytes(): tiles.shapes(index) for index in range(len(tiles))}

    def perfect(net, images, search):
        for image in images.permute(0, 2, 3, 1).numpy():
            tokens, successors = net.vocabulary.encode(labels[image.tobytes()])
            yield Decoded(tokens, np.ones(192), np.eye(192)[successors])

    monkeypatch.setattr(predict, "decode", perfect)
    model.predict_to([str(root / "images")], Path("map.geojson"))
    (scene,) = data.scenes
    imagery = moved(shapely.box(0, 0, *scene["size"][::-1]), np.array(scene["transform"]))
    found, truth = (read_vectors([file]).to(scene["crs"]) for file in (Path("map.geojson"), root / "buildings.geojson"))
    truth = parts(shapely.intersection(parts(truth, "polygons"), imagery), "polygons")
    print(f"IoU {maps.iou(found, truth):.4f}; {len(found)} of {len(truth)} buildings;", end=" ")
    print(f"{vertex_count(found)} of {vertex_count(truth)} vertices")
    assert maps.iou(found, truth) >= 0.95 and abs(len(found) / len(truth) - 1) <= 0.03


@maps.cases("spacenet_preparation")
def test_spacenet_tiles_are_the_originals(real_data, given, expected, tolerance):
    """The original drops multi-part features and holes and merges neighbours, so these labels are made to match."""
    root = real_data / "polygon/spacenet2_vegas"
    features = json.loads((root / "geojson/buildings" / given["labels"]).read_text())["features"]
    single = [feature["geometry"]["coordinates"][0] for feature in features if feature["geometry"]["type"] == "Polygon"]
    maps.write_geojson("labels.geojson", shapely.get_parts(shapely.union_all(list(map(shapely.Polygon, single)))))
    data = PolygonData(root, labels_path="labels.geojson", hold_out="scene", resolution="native", augment=[])
    data.setup("fit")
    for index, tile in enumerate(expected["tiles"]):
        shapes = data.training.shapes(index)
        assert (len(shapes), vertex_count(shapes)) == (tile["rings"], tile["vertices"])
        assert shapely.area(shapes).sum() == pytest.approx(tile["area"], abs=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["spacenet2_vegas", "spacenet3_vegas_roads"])
def test_spacenet_chips_train_and_score_as_they_are(real_data, name):
    short = ["model.slots=96", "data.batch_size=4", "data.augment=null", "trainer.max_epochs=2", "run.dir=run"]
    text = support.run("train", *SMALL, f"data.root={real_data / 'polygon' / name}", *short).succeeded().text
    print(text)
    assert 0 <= support.metrics("run")["val/iou"] <= 1
    assert json.loads(Path("run/split.json").read_text())["held_out"]
    support.run("predict", "run", real_data / "polygon" / name, "-o", "map.gpkg").succeeded()


@pytest.mark.slow
def test_the_model_fits_banepas_training_tiles(real_data):
    overrides = ["model.slots=48", "data.batch_size=4", "trainer.max_epochs=500", "run.dir=run"]
    overrides += ["trainer.check_val_every_n_epoch=10000", "trainer.enable_checkpointing=false"]
    model, data, trainer = project.build(*SMALL, f"data.root={real_data / 'polygon/banepa'}", *overrides)
    tiles, counts = data.training, data.training.column("vertices")
    tiles.tiles.table = tiles.tiles.table.take(np.flatnonzero((counts >= 30) & (counts <= 48))[::10][:4])
    trainer.fit(model, data)
    tiles.training = False
    with model.predicting():
        rows = model.measure(data.fetch(tiles, range(4)))
    fitted = metrics.IoU()(rows["preds"], rows["target"])
    print("training tiles:", fitted, "held out:", support.metrics("run"))
    assert fitted["iou"] >= 0.8
