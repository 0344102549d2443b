import csv
import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

import project
from project.data.decode import read_image
from project.data.windows import centre_view
from project.engine.backbones import IMAGENET_MEAN, IMAGENET_STD
from project.tasks.imagenet import ImageNet
from project.tasks.imagenet.wordnet import imagenet_ids
from tests.support import launch, metrics, photo, reference, run, weights, write_photos
from tests.workloads import TINY as ALL

TINY = [*ALL["imagenet"], "trainer.precision=32-true"]
CASES = {case["id"]: case for case in reference("simclr_imagenet")["cases"]}
NETWORKS = {
    "alexnet_1000": "alexnet",
    "vgg16_1000": "vgg16_original",
    "resnet18_1000": "resnet18",
    "resnet34_1000": "resnet34",
    "resnet50_1000": "resnet50",
    "mobilenet_v1_1000": "mobilenetv1_100",
    "mobilenet_v1_10": "mobilenetv1_100",
    "mobilenet_v2_1000": "mobilenetv2_100",
    "cifar_resnet20_10": "preact_resnet20",
    "cifar_resnet56_10": "preact_resnet56",
    "cifar_vgg16_10": "vgg16_cifar",
}


@pytest.mark.parametrize("case", NETWORKS)
def test_parameter_counts(case):
    classes, size = int(case.rpartition("_")[2]), 32 if "cifar" in case else 224
    network = {"backbone": NETWORKS[case], "backbone_args": None, "small_stem": False}
    with torch.device("meta"):
        model = ImageNet().create(
            {"classes": [""] * classes, "network": network, "sizes": [size] * 2, "resizes": False}
        )
        assert model(torch.empty(2, 3, size, size)).shape == (2, classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == CASES["parameter_counts"]["counts"][case]


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("eval_transform")])
def test_the_originals_validation_view(case, real_data):
    image = read_image(real_data / "classification/imagenet_sample" / CASES[case]["file"], exif=False)
    view = (centre_view(image, 224, 256) / 255 - IMAGENET_MEAN) / IMAGENET_STD
    assert view.mean((0, 1)) == pytest.approx(CASES[case]["imagenet"]["channel_mean"], abs=0.01)
    assert view[:112, :112].mean((0, 1)) == pytest.approx(CASES[case]["imagenet"]["top_left_quadrant_mean"], abs=0.01)


def test_scores_tables_predictions_and_onnx_agree():
    run("train", *TINY, "model.mirror=true", "run.dir=run").succeeded()
    rows = list(csv.DictReader(Path("run/predictions.csv").read_text().splitlines()))
    scores, last = metrics("run"), "run/checkpoints/last.ckpt"
    assert scores["val/top1"] == np.mean([row["label"] == row["truth"] for row in rows])
    assert scores["val/top5"] == np.mean([row["truth"] in [v for k, v in row.items() if "label" in k] for row in rows])
    matrix = np.loadtxt("run/confusion.csv", delimiter=",", skiprows=1, usecols=range(1, 7))
    assert matrix.sum() == 13 and matrix.trace() / 13 == scores["val/top1"]
    assert np.mean(matrix.diagonal() / matrix.sum(1)) == pytest.approx(scores["val/mean_class_top1"])
    run("predict", last, *(row["path"] for row in rows), "--output", "out.jsonl", "--top", 2).succeeded()
    found = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [(entry["path"], entry["label"], len(entry["top"])) for entry in found] == [
        (r["path"], r["label"], 2) for r in rows
    ]
    assert [entry["probability"] for entry in found] == pytest.approx([float(r["probability"]) for r in rows], abs=1e-4)
    run("export", last, "--output", "model.onnx").succeeded()
    images = torch.rand(5, 3, 16, 16)
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, project.load(last)(images).detach(), atol=1e-4)


def test_ema_is_the_running_average_and_answers_in_evaluation():
    model, data, trainer = project.build(*TINY, "model.ema=0.2", "model.ema_every=1")
    history, after_step = [], model.after_step
    model.after_step = lambda: (after_step(), history.append(model.net.backbone.fc.weight.detach().clone()))
    trainer.fit(model, data)
    average = history[0]
    for updates, weight in enumerate(history[1:], 2):
        average = torch.lerp(weight, average, min(0.2, (updates - 1) / (updates + 9)))
    torch.testing.assert_close(model.export_tensors()["fc.weight"], average)
    before = model.predict(photo())
    model.net.backbone.fc.weight.data.zero_()
    assert model.predict(photo()) == before


def test_compiled_step_is_whole_and_equal(traced):
    settings = [*TINY, "data.shift=2", "optimizer=sgd"]
    run("train", *settings, "run.dir=eager").succeeded()
    run("train", *settings, "run.dir=compiled", "run.compile=true").succeeded()
    assert len(traced) == 3  # the shift, the mix and the step
    torch.testing.assert_close(weights("compiled"), weights("eager"))


@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer=lamb", "model.loss=bce", "data.policy=rand"],
        ["model.backbone=preact_resnet20", "model.backbone_args=null", "data.augment=[HorizontalFlip]"],
        ["model.backbone=test_vit", "model.backbone_args=null", "data.image_size=32", "data.val_size=48"],
    ],
    ids=" ".join,
)
def test_options_train(settings):
    model, data, trainer = project.build(*TINY, *settings, "trainer.max_epochs=1")
    before = [parameter.detach().clone() for parameter in model.net.backbone.parameters()]
    trainer.fit(model, data)
    assert not any(map(torch.equal, before, model.net.backbone.parameters())) and model.scores["val/loss"] < 10


def test_simclr_then_a_linear_probe():
    run("train", *ALL["simclr"], "model.mean=[0.1,0.2,0.3]", "run.dir=simclr").succeeded()
    probe = ["recipe=imagenet/linear_probe", "data.demo=66", "data.image_size=16", "trainer.max_epochs=2"]
    run("train", *probe, "model.weights=simclr/checkpoints/last.ckpt", "run.dir=probe").succeeded()
    encoder, probed = weights("simclr"), weights("probe")
    assert {name for name in probed if name not in encoder} == {"net.backbone.fc.weight", "net.backbone.fc.bias"}
    assert all(torch.equal(probed[name], encoder[name]) for name in probed if name in encoder and "extra" not in name)
    run("train", *probe, "model.weights=simclr", "model.backbone=resnet18").refused("not the expected network")
    run("train", *probe).refused("model.weights")
    run("train", *TINY, "model.weights=simclr", "run.dir=tuned").succeeded()


@pytest.fixture
def published(monkeypatch):
    """A random ResNet-18 that stands in for the downloaded one."""
    network, create = timm.create_model("resnet18").eval(), timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **rest: network if pretrained else create(name, **rest)
    )
    return network


def test_a_pretrained_head_is_matched_by_wordnet_id(published):
    ids = imagenet_ids()
    published.fc.bias.data[700] = 100
    for name in (ids[700], ids[5]):
        write_photos(f"root/{name}", 3)
    common = ["task=imagenet", "model.weights=pretrained", "data.root=root", "data.image_size=32"]
    common.append("model.backbone=resnet18")
    run("evaluate", *common, "run.dir=scores").succeeded()
    assert metrics("scores")["val/top1"] == 0.5
    write_photos("root/zebra", 3)
    run("evaluate", *common).refused("zebra", "WordNet", "finetune")
    assert torch.equal(project.build(*common).model.net.backbone.fc.weight[:2], published.fc.weight[[5, 700]])


@pytest.mark.parametrize("network", [torchvision.models.resnet18, torchvision.models.resnet34])
def test_convert(network):
    original = network().eval()
    blocks = list(dict.fromkeys(re.findall(r"layer\d\.\d", " ".join(original.state_dict()))))

    def theirs(name):
        name = re.sub(r"layer\d\.\d", lambda match: f"layers.{blocks.index(match[0])}", name)
        return "module." + name.replace("downsample.0", "skip_conv").replace("downsample.1", "skip_bn")

    torch.save({theirs(name): tensor for name, tensor in original.state_dict().items()}, "checkpoint.t7")
    run("convert", "checkpoint.t7", "--task", "imagenet", "--output", "model.ckpt").succeeded()
    steps = [v2.Resize(256), v2.CenterCrop(224), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    view = v2.Compose([*steps, v2.Normalize(IMAGENET_MEAN, IMAGENET_STD)])(Image.fromarray(photo(300, 400)))
    probability, best = original(view[None])[0].softmax(0).max(0)
    (found,) = project.load("model.ckpt").predict(photo(300, 400))
    assert (found["label"], found["probability"]) == (imagenet_ids()[best], pytest.approx(probability.item(), rel=0.02))


@pytest.mark.slow
def test_demo_beats_the_majority_class():
    launch("train", "task=imagenet", "run.dir=run").succeeded()
    print(metrics("run"))
    assert metrics("run")["val/top1"] > 0.9 > 0.2 > metrics("run")["val/majority_top1"]


@pytest.mark.slow
@pytest.mark.parametrize(("exif", "slack"), [("false", 0), ("true", 1)])
def test_pretrained_resnet_on_real_images(real_data, exif, slack):
    model = ["task=imagenet", "model.backbone=resnet18.a1_in1k", "model.weights=pretrained"]
    model += ["data.val_resize=256", "data.interpolation=bilinear"]  # as the reference was measured
    root = real_data / "classification/imagenet_sample"
    run("evaluate", *model, f"data.root={root}", f"data.exif={exif}", "run.dir=run").succeeded()
    hits = [round(60 * metrics("run")[name]) for name in ("val/top1", "val/top5")]
    print(hits)
    assert hits == pytest.approx([45, 57], abs=slack)
