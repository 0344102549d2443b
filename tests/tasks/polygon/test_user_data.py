import numpy as np
import pytest
import shapely
import torch
from torch.utils.data import DataLoader, default_collate
from torchmetrics.detection import MeanAveragePrecision
from torchvision.transforms import v2

from project.data.datasets import named_parts
from project.errors import UserError
from project.tasks.polygon import collate, metrics
from project.tasks.polygon.samples import TileSamples, pipeline
from project.tasks.polygon.shapes import as_shapes
from project.tasks.polygon.user_data import tile_images, tile_shapes
from tests.engine.test_habits import new_data, new_model, stock
from tests.tasks.polygon import maps

IMAGE = torch.zeros(3, 32, 32)
BOXES = [shapely.box(2, 3, 12, 9), shapely.box(15, 15, 30, 28)]
CORNERS = np.array([box.exterior.coords[:-1] for box in BOXES])


def read(samples, collate_fn):
    return tile_shapes(named_parts(collate_fn(samples), ("image", "shapes")), "polygons", 32)


@pytest.mark.parametrize(
    ("shapes", "collate_fn"),
    [
        (BOXES, collate),
        (shapely.MultiPolygon(BOXES), collate),
        (CORNERS.tolist(), collate),
        (BOXES, lambda samples: tuple(zip(*samples, strict=True))),
        (list(CORNERS), default_collate),
        (np.pad(CORNERS, ((0, 1), (0, 2), (0, 0)), constant_values=np.nan), default_collate),
    ],
)
def test_each_form_gives_the_same_shapes(shapes, collate_fn):
    assert [list(tile) for tile in read([(IMAGE, shapes)] * 3, collate_fn)] == [BOXES] * 3


def test_other_forms_are_refused():
    for shapes, message in [([[2, 3, 12, 9]], "arrays"), (7, "arrays"), ([BOXES[0].exterior], "another kind")]:
        with pytest.raises(UserError, match=message):
            read([(IMAGE, shapes)], collate)
    with pytest.raises(UserError, match="collate_fn"):
        read([(IMAGE, list(CORNERS))] * 2, default_collate)
    with pytest.raises(UserError, match="40 x 40"):
        tile_images({"image": IMAGE[None]}, 40)


@pytest.mark.parametrize(("line", "geometry"), [(shapely.LineString(CORNERS[0]), None), (CORNERS[0], "lines")])
def test_lines_train_score_and_predict_without_labels(line, geometry):
    loader = DataLoader([(IMAGE, []), (IMAGE, [line])] * 2, 2, collate_fn=collate)
    model = new_model("polygon", geometry=geometry, scoring="published")
    stock(limit_val_batches=None).fit(model, loader, loader)
    assert model.facts["geometry"] == "lines" and model.scores["val/published_iou"] == model.scores["val/tile_iou"]
    assert [len(batch) for batch in stock().predict(model, DataLoader([IMAGE] * 3, 2))] == [2, 1]


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomHorizontalFlip(1),
        v2.RandomVerticalFlip(1),
        v2.RandomRotation((30, 30)),
        v2.RandomAffine(0, translate=(0.3, 0.3)),
        v2.CenterCrop(96),
        v2.Resize(200),
    ],
)
def test_torchvision_moves_the_vertices_with_the_image(step):
    image, shapes = np.zeros((128, 128, 3), np.uint8), as_shapes([shapely.box(8, 20, 70, 90)])
    image[20:90, 8:70] = 255
    tiles = TileSamples(None, [], "polygons", training=True, augment=pipeline([step], False))
    after, moved = tiles._augmented(image, shapes, 0)
    assert metrics.mask_scores(after[..., 0] > 127, metrics.filled(moved, 128).any(0))["iou"] > 0.97
    assert len(tiles._augmented(image, shapes[:0], 0)[1]) == 0


def test_torchmetrics_ap_takes_the_same_inputs_and_agrees():
    found = as_shapes([shapely.box(2, 3, 12, 10), shapely.box(0, 20, 9, 30), shapely.box(16, 15, 30, 27)])
    preds = [metrics.instances(found, 32, "polygons", np.array([0.9, 0.8, 0.7]))]
    target = [metrics.instances(as_shapes(BOXES), 32, "polygons")]
    ours, theirs = metrics.MaskAP()(preds, target), MeanAveragePrecision(iou_type="segm")(preds, target)
    assert 0 < ours["ap"].item() == pytest.approx(theirs["map"].item())


def test_a_test_split_is_what_is_tested():
    for number, split in enumerate(("train", "val", "test")):
        maps.write_town(f"root/{split}", 160 + number)
    data = new_data("polygon", root="root")
    stock().fit(model := new_model("polygon"), data)
    assert "test/iou" in stock().test(model, data, verbose=False)[0]
    assert {data.scenes[scene]["split"] for scene in data.for_testing().validation.column("scene")} == {"test"}
