"""The user's own Dataset, backbone, transforms and metrics."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchmetrics.detection import IntersectionOverUnion
from torchvision.transforms import v2

import project
from project.errors import UserError
from project.tasks.grounding import Grounding, GroundingData
from project.tasks.grounding.network.darknet import _HEADER_BYTES, YOLOv3
from tests.engine.test_habits import new_data, new_model, stock
from tests.tasks.grounding.formulas import close
from tests.tasks.grounding.test_data import ROWS, table
from tests.tasks.grounding.tiny import Squares


def bounds(mask):
    rows, columns = torch.nonzero(mask).T
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize("count", [3, 4])
def test_boxes_follow_the_letterbox_under_default_collation(trained, count):
    batch = project.load(trained).as_batch(default_collate([Squares(64, 128)[2 * i] for i in range(count)]))
    close(batch["box"], [bounds(image[0] > 0.9) for image in batch["image"]], 1e-6)


def test_images_of_several_sizes_without_boxes_are_predicted_as_files_are(trained):
    model = project.load(trained)
    samples = [((255 * Squares(*size)[0][0]).byte(), "the red square") for size in [(64, 128), (90, 70)]]
    (found,) = stock().predict(model, DataLoader(samples, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True))))
    expected = model.predict([image.permute(1, 2, 0).numpy() for image, _ in samples], "the red square")
    close(torch.cat([image["boxes"] for image in found]), [match.box for match in expected], 0.011)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"box": [30, 30, 10, 10]}, "is empty"),
        ({"box": [0.1, 0.1, 0.5, 0.5]}, "in pixels"),
        ({"box": [1, 2, 3]}, "four numbers"),
        ({"phrase": 3}, "one string"),
        ({"image": torch.zeros(64, 64, 3)}, r"\(3, H, W\)"),
    ],
)
def test_other_forms_are_refused(changes, words):
    sample = dict(zip(Grounding.batch_keys, Squares()[0], strict=True)) | changes
    with pytest.raises(UserError, match=words):
        stock().fit(new_model("grounding"), DataLoader([sample] * 2, 2))


def test_a_detection_metric_agrees_with_the_mean_iou(trained):
    model = project.load(trained)
    model.metrics["box"] = IntersectionOverUnion()
    stock(limit_val_batches=None).validate(model, new_data("grounding"), verbose=False)
    assert model.scores["val/box_iou"] == pytest.approx(model.scores["val/mean_iou"], abs=1e-6)
    assert model.scores["val/mean_iou"] > 0


def test_a_test_split_is_what_is_tested(trained, tmp_path):
    root = table(tmp_path / "data", [*ROWS, ROWS[0] | {"split": "test", "phrase": "the only one"}])
    stock().test(model := project.load(trained), GroundingData(root, image_size=64), verbose=False)
    assert "test/pr50" in model.scores and model.data.validation.split.phrases.tolist() == ["the only one"]


def test_torchvision_transforms_move_the_box_and_swap_left_and_right(tmp_path):
    root = table(tmp_path / "data", [row | {"phrase": "the left one"} for row in ROWS])

    def first_batch(step):
        model, data = new_model("grounding"), GroundingData(root, image_size=64, batch_size=2, augment=[step])
        model.prepare(data)
        data.follow(model.facts)
        return next(iter(data.train_dataloader())), model.tokeniser

    (unchanged, _), (flipped, tokeniser) = first_batch(v2.Identity()), first_batch(v2.RandomHorizontalFlip(1))
    close(flipped["box"][:, [2, 0]], 64 - unchanged["box"][:, [0, 2]], 1e-4)
    close(flipped["box"][:, 1::2], unchanged["box"][:, 1::2], 1e-4)
    assert torch.equal(flipped["tokens"], tokeniser(["the right one"] * 2))


def test_darknet_weights_are_loaded_for_a_dataloader():
    arguments = {"width": 2}
    count = sum(
        layer if isinstance(layer, int) else layer[0].weight.numel() + 4 * layer[0].out_channels
        for layer in YOLOv3(**arguments).layers()
    )
    content = bytes(_HEADER_BYTES) + np.full(count, 0.01, "<f4").tobytes()
    Path("yolov3.weights").write_bytes(content)
    model = new_model("grounding", backbone="yolov3", backbone_args=arguments, weights="yolov3.weights")
    model.lr = 0
    stock(limit_train_batches=1).fit(model, DataLoader(Squares(), 4))
    assert all((parameter == 0.01).all() for parameter in model.net.backbone.parameters())
    assert model.facts["darknet_sha256"] == hashlib.sha256(content).hexdigest()
