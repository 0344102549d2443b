"""Starting from weights, the shape of the input, and unbalanced classes."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file

import project
from project.data.decode import read_image
from project.data.framing import Framing
from project.data.samples import Request
from project.engine.backbones import DEFAULT_PRETRAINED
from project.engine.pretrained import LARGE_SET
from project.engine.recipes import Situation
from project.tasks.imagenet import ImageNet, ImageNetData
from project.tasks.imagenet.loss import balancing_weights
from project.tasks.imagenet.metrics import macro_auc, macro_f1
from project.tasks.imagenet.probe import cross_validated_error, logistic_regression
from tests.support import metrics, photo, run, run_on, weights, write_photos
from tests.tasks.imagenet.tiny import TINY

SMALL = ["data.demo=48", "data.image_size=32", "trainer.max_epochs=1", "trainer.precision=32-true"]
FROM_FILE = ["recipe=imagenet/finetune", "model.backbone=test_resnet", "model.weights=w.pth", *SMALL]


def write_classes(counts, **size):
    for seed, (name, count) in enumerate(counts.items()):
        write_photos(f"root/{name}", count, seed=seed, **size)


def read(**settings):
    data = ImageNetData("root", **{"image_size": 16} | settings)
    data.setup("fit")
    return data


def save_network(name="test_resnet", **arguments):
    torch.manual_seed(0)
    tensors = timm.create_model(name, **arguments).state_dict()
    torch.save(tensors, "w.pth")
    return tensors


@pytest.mark.parametrize(
    ("given", "images", "recipe"),
    [
        ({}, 200, "finetune"),
        ({"model.backbone": "resnet50"}, 200, "finetune"),
        ({"model.weights": "some.ckpt"}, LARGE_SET, "finetune"),
        ({}, LARGE_SET, "scratch"),
        ({"model.weights": None}, 200, "scratch"),
        ({"model.backbone": "preact_resnet20"}, 200, "scratch"),
        ({"model.small_stem": True}, 200, "scratch"),
        ({"model.backbone_args.channels": [8] * 4}, 200, "scratch"),
        ({"model.backbone_args.drop_path_rate": 0.1}, 200, "finetune"),
        ({"optimizer.lr": 0.1}, 200, "scratch"),
    ],
)
def test_the_recipe_follows_the_data_and_the_settings(given, images, recipe):
    situation = Situation(Path(), "cpu", given, {"data.root": None, "data.demo": images})
    assert ImageNet.choose_recipe(situation).recipe == f"imagenet/{recipe}"


def test_pretrained_weights_bring_their_input_settings():
    def suggested(backbone, training=True, **given):
        settings = {"model.backbone": backbone, "model.weights": "pretrained", "recipe": "imagenet/finetune"}
        settings |= {"trainer.max_epochs": None, "data.root": None, "data.demo": 500}
        return ImageNet.suggest_settings(Situation(Path(), "cpu", given, settings, training))

    assert suggested(None)["model.backbone"] == DEFAULT_PRETRAINED and suggested(None)["data.resize"] == "squash"
    expected = {"data.image_size": 299, "data.val_resize": 341, "data.interpolation": "bicubic", "data.resize": "crop"}
    assert suggested("inception_v3.tv_in1k", training=False) == expected
    assert suggested("vit_small_patch14_dinov2")["data.image_size"] == 224
    assert suggested("resnet18.a1_in1k", **{"data.image_size": 95})["data.val_resize"] == 100


@pytest.mark.parametrize("form", ["pth", "safetensors", "as the backbone", "export"])
def test_files_of_weights(form):
    tensors = save_network()
    save_file(tensors, "w.safetensors")
    source = ["model.backbone=test_resnet", f"model.weights=w.{form}"]
    if form == "as the backbone":
        Path("config.json").write_text(json.dumps({"architecture": "test_resnet"}))
        source = ["model.backbone=w.safetensors"]
    elif form == "export":
        run("train", *FROM_FILE, "optimizer.lr=0", "run.dir=first").succeeded()
        run("export", "first", "--output", "ours.safetensors").succeeded()
        source = ["model.weights=ours.safetensors"]
    run("train", "recipe=imagenet/finetune", *source, *SMALL, "optimizer.lr=0", "run.dir=run").succeeded()
    for name, tensor in project.load("run").net.backbone.state_dict().items():
        assert name.startswith("fc.") or torch.equal(tensor, tensors[name]), name


def test_a_bare_file_needs_the_networks_name():
    save_network()
    run("train", "recipe=imagenet/finetune", "model.weights=w.pth", *SMALL).refused("model.backbone")


def test_a_transformers_positions_follow_the_input_size():
    tensors = save_network("test_vit")
    model, _, _ = project.build(*FROM_FILE, "model.backbone=test_vit", "data.image_size=[32,64]", "run.dir=run")
    positions = model.net.backbone.pos_embed
    assert positions.shape[1] == 1 + 2 * 4 and torch.equal(positions[:, 0], tensors["pos_embed"][:, 0])


def test_the_head_is_fitted_first_and_the_first_layers_stay():
    tensors = save_network()
    settings = [*FROM_FILE, "data.split=train", "optimizer.lr=0.001"]
    assert "At the start" in run("train", *settings, "run.dir=run").succeeded().text
    assert json.loads(Path("run/best.json").read_text())["score"] > 0.6
    same = {name: torch.equal(weights("run")[f"net.backbone.{name}"], tensor) for name, tensor in tensors.items()}
    assert same["conv1.0.weight"] and not same["layer4.0.conv1.weight"]
    assert all(equal for name, equal in same.items() if "running_" in name)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_cross_validated_error_is_of_images_that_the_head_never_saw(multi_label):
    generator, hot = torch.Generator().manual_seed(0), torch.eye(4).repeat(25, 1)
    noise = torch.randn(100, 400, generator=generator)  # a head fits this perfectly
    assert cross_validated_error(noise, hot, multi_label, None, multi_label) > 0.6
    assert cross_validated_error(hot.repeat(1, 100) + noise / 10, hot, multi_label, None, multi_label) == 0


def test_the_learning_rate_follows_the_fitted_heads_error_also_after_a_resume(monkeypatch):
    save_network()
    monkeypatch.setattr("project.tasks.imagenet.probe.cross_validated_error", lambda *_: 0.03)
    constant = ["optimizer.lr=0.001", "schedule.name=constant", "schedule.warmup_fraction=0"]
    for name, extra, expected in [
        ("run", [], 0.0002),
        ("run", ["trainer.max_epochs=2"], 0.0002),
        ("full", ["model.full_lr_error=null"], 0.001),
    ]:
        model, data, trainer = project.build(*FROM_FILE, *constant, *extra, f"run.dir={name}")
        trainer.fit(model, data)
        assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(expected)


def test_fine_tuning_on_two_ranks():
    save_network()
    settings = [*FROM_FILE, "optimizer.name=sgd", "optimizer.lr=0.001", "model.class_weights=balanced"]
    run("train", *settings, "data.balanced=true", "run.dir=one").succeeded()
    run_on(2, "train", *settings, "data.balanced=true", "run.dir=two").succeeded()
    torch.testing.assert_close(weights("one"), weights("two"), rtol=1e-3, atol=1e-5)


def test_rates_fall_towards_the_input():
    save_network()
    settings = ["model.frozen_share=0", "model.backbone_lr=0.001", "model.layer_decay=0.5", "optimizer.lr=0.005"]
    model, _, _ = project.build(*FROM_FILE, *settings, "run.dir=run")
    groups = model.optimizer_settings.create(model.parameter_groups(), False).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    net = model.net.backbone
    layers = net.fc, net.layer4[0].conv1, net.layer3[0].conv1, net.conv1[0]
    assert [rates[layer.weight] for layer in layers] == [0.005, 0.001, 0.0005, 0.001 / 16]
    assert len(rates) == len(list(net.parameters()))


def test_logistic_regression_reaches_its_optimum_at_any_scale():
    generator = torch.Generator().manual_seed(0)
    features, hot = torch.randn(30, 5, generator=generator), torch.eye(3).repeat(10, 1)
    features = (features - features.mean(0)) / (features - features.mean(0)).square().mean().sqrt()
    weight, bias = logistic_regression(features, hot, False, None)
    logits = features @ weight.T + bias
    torch.testing.assert_close(20 * weight, (hot - logits.softmax(1)).T @ features, atol=0.01, rtol=0)
    weight, bias = logistic_regression(100 * features + 7, hot, False, None)
    torch.testing.assert_close((100 * features + 7) @ weight.T + bias, logits, atol=1e-3, rtol=0)


def test_squashing_and_padding_keep_the_whole_image():
    image = photo(96, 24)
    image[:12] = 255
    assert Framing(16).view(image)[0].min() < 255 == Framing(16, resize="squash").view(image)[0].min()
    padded = Framing((16, 32), resize="pad").view(image)
    assert (padded[0, 14:18] == 255).all() and (padded[:, :14] == padded[0, 0]).all()


@pytest.mark.parametrize("resize", ["crop", "squash", "pad"])
def test_scoring_predicting_and_the_export_see_the_same_view(resize):
    write_classes({"x": 10, "yy": 10}, height=80, width=30)
    settings = ["data.root=root", f"data.resize={resize}", "data.image_size=[24,16]", "data.interpolation=bicubic"]
    model, data, trainer = project.build(*TINY["imagenet"], *settings, "data.shift=2", "run.dir=run")
    trainer.fit(model, data)
    model, path = project.load("run"), data.validation.path(0)
    view = data.fetch(data.validation, [0])["image"]
    assert np.array_equal(view[0].permute(1, 2, 0), model.plain_view(read_image(path))) and view.shape[2:] == (24, 16)
    assert model.predict(path)[0]["probability"] == pytest.approx(model(view).softmax(1).max().item(), abs=1e-5)
    if resize == "pad":
        run("export", "run", "--output", "model.onnx").succeeded()
        session = onnxruntime.InferenceSession("model.onnx")
        assert session.run(None, {"images": view.numpy() / np.float32(255)})[0] == pytest.approx(
            model(view).detach(), abs=1e-4
        )
        assert json.loads(session.get_modelmeta().custom_metadata_map["facts"])["resize"] == "pad"


@pytest.mark.parametrize(("height", "resize"), [(40, "crop"), (90, "squash")])
def test_tall_images_are_not_cropped_by_default(height, resize):
    write_classes({"x": 4, "yy": 4}, height=height, width=30)
    assert read().framing.resize == resize


@pytest.mark.parametrize(("names", "flip"), [(("turnLeft", "turn_right"), 0), (("bright", "leftovers"), 0.5)])
def test_sides_are_not_flipped_by_default(names, flip):
    write_classes(dict.fromkeys(names, 4))
    assert read().training.augmentation.flip == flip


def test_some_training_views_are_the_scored_ones():
    write_classes({"x": 20, "yy": 20})
    data = read(resize="squash", crop_chance=0.5, flip=0, val_fraction=0)
    views, plain = (data.fetch(samples, range(40))["image"] for samples in (data.training, data.plain_training()))
    assert 12 <= (views == plain).flatten(1).all(1).sum() <= 28


def test_balanced_sampling_and_weights():
    write_classes({"common": 36, "rare": 4})
    samples = read(balanced=True, val_fraction=0).training
    drawn = torch.cat([samples.load(Request(np.arange(40), epoch=epoch))["label"] for epoch in range(10)])
    assert drawn.float().mean() == pytest.approx(0.5, abs=0.08)
    assert balancing_weights(torch.tensor([0, 0, 0, 1]), 3) == pytest.approx([2 / 3, 2, 1])
    run("train", *TINY["imagenet"], "data.root=root", "model.class_weights={rar:3}").refused("rar", "common")


def test_macro_scores():
    assert macro_f1(torch.tensor([0, 0, 0, 1]), torch.tensor([0, 0, 1, 1]), 3) == pytest.approx((4 / 5 + 2 / 3) / 2)
    shares = torch.tensor([0.1, 0.4, 0.35, 0.8])
    assert macro_auc(torch.stack([1 - shares, shares], 1), torch.eye(2)[[0, 0, 1, 1]]) == {"auc": 0.75}


def test_embeddings_from_a_classifier():
    run("train", *TINY["imagenet"], "run.dir=run").succeeded()
    paths = write_photos("photos", 3)
    run("predict", "run", "photos", "--output", "out.npz").succeeded()
    model = project.load("run")
    shares = model.net.final.fc(torch.from_numpy(np.load("out.npz")["embeddings"])).softmax(1).amax(1)
    assert shares.tolist() == pytest.approx([result["probability"] for result in model.predict(paths)], abs=1e-5)


@pytest.mark.slow
def test_the_default_on_real_photos(real_data):
    run("train", "task=imagenet", f"data.root={real_data / 'classification/fruit'}", "run.dir=run").succeeded()
    print(metrics("run"))
    assert metrics("run")["val/top1"] > 0.93
