"""Training and evaluating."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import project
from project.cli.config import compose
from project.tasks.grounding import Grounding
from project.tasks.grounding.metrics import paired_iou
from tests import support
from tests.tasks.grounding.formulas import case, close
from tests.tasks.grounding.test_data import ROWS, table
from tests.tasks.grounding.tiny import TINY

TINY = TINY["grounding"]
SHORT = [*TINY, "trainer.max_steps=2"]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_a_run_scores_and_saves_every_expression(trained):
    rows, scores = lines(trained / "predictions.jsonl"), support.metrics(trained)
    annotations = lines(Path(rows[0]["image"]).parents[1] / "annotations.jsonl")
    expected = [
        (row["phrase"], [row[key] for key in ("x1", "y1", "x2", "y2")]) for row in annotations if row["split"] == "val"
    ]
    assert [(row["phrase"], row["truth"]) for row in rows] == expected
    ious = paired_iou(*(np.array([row[key] for row in rows]) for key in ("box", "truth")))
    close([row["iou"] for row in rows], ious, 2e-3)
    close([scores["val/mean_iou"], scores["val/pr50"]], [ious.mean(), (ious > 0.5).mean()], 1e-3)
    assert next(iter(scores)) == "val/pr50" and {"val/pr90", "val/shuffled_pr50", "val/fixed_box_pr50"} < scores.keys()
    short = [len(row["phrase"].split()) in (3, 4, 5) for row in rows]
    close(scores["val/pr50_3_to_5_words"], (ious[short] > 0.5).mean(), 1e-6)
    baseline = json.loads((trained / "best.json").read_text())["baseline"]
    assert baseline in ("val/shuffled_pr50", "val/fixed_box_pr50")
    assert json.loads((trained / "best.json").read_text())["monitor"] == "val/pr50"
    assert (trained / "panel.png").exists()


def test_evaluation_runs_the_trunk_once_an_image_and_agrees_with_predict(trained, monkeypatch):
    model, seen = project.load(trained / "checkpoints/last.ckpt"), []
    encode = type(model.net).encode_image
    monkeypatch.setattr(
        type(model.net), "encode_image", lambda net, images: seen.append(len(images)) or encode(net, images)
    )
    support.run("evaluate", f"checkpoint={trained}/checkpoints/last.ckpt", "run.dir=scored").succeeded()
    rows = lines("scored/predictions.jsonl")
    assert sum(seen) == len({row["image"] for row in rows}) < len(rows)
    assert support.metrics("scored") == support.metrics(trained)
    close([match.box for match in model.predict("scored/predictions.jsonl")], [row["box"] for row in rows], 0.011)


@pytest.mark.parametrize("name", ["lr_100", "lr_30"])
def test_the_original_recipe_has_the_published_rates(name, monkeypatch):
    given, expected, tolerance = case(name)
    config = compose("train", ["recipe=grounding/original_bert"])
    model = Grounding(lagged_schedule=config["model"]["lagged_schedule"], schedule=config["schedule"])
    monkeypatch.setattr(Grounding, "steps_per_epoch", 3)
    monkeypatch.setattr(Grounding, "total_steps", 3 * given["epochs"])
    rates = [config["optimizer"]["lr"] * model.lr_factor(step) for step in range(model.total_steps)]
    close(rates, np.repeat(expected["lr"], 3), tolerance)
    assert config["model"]["text_lr"] == config["optimizer"]["lr"] and "bert" in config["model"]["text_encoder"]


@pytest.mark.parametrize(
    "context", ["p4", *(pytest.param(c, marks=pytest.mark.slow) for c in ("p8", "nonlocal", "null"))]
)
def test_the_step_is_whole_graphs_without_host_syncs_and_gives_the_eager_weights(context, traced, tiny_bert):
    text = [f"model.text_encoder={tiny_bert}"] if context == "null" else []
    for name in ("true", "false"):
        support.run(
            "train", *SHORT, *text, f"model.context={context}", f"run.compile={name}", f"run.dir=is_{name}"
        ).succeeded()
    assert len(traced) == 2 + bool(text)  # the colours, the network with its loss, and a transformer
    torch.testing.assert_close(support.weights("is_true"), support.weights("is_false"))


def test_training_in_bfloat16_reaches_every_parameter():
    model, data, trainer = project.build(*SHORT, "trainer.precision=bf16-mixed", "optimizer.weight_decay=0")
    reached = set()
    for name, parameter in model.named_parameters():
        parameter.register_hook(lambda _, name=name: reached.add(name))
    trainer.fit(model, data)
    assert reached == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("frozen", [False, True])
def test_a_hugging_face_encoder_starts_pretrained_has_its_own_rate_and_is_carried_by_the_checkpoint(
    tiny_bert, trained, frozen
):
    from safetensors.torch import load_file

    shutil.copytree(tiny_bert, "bert")
    settings = "model.text_encoder=bert", f"model.weights={trained}", f"model.freeze_text={frozen}", "run.dir=run"
    model, data, trainer = project.build(*SHORT, *settings)
    published = load_file("bert/model.safetensors")["embeddings.word_embeddings.weight"]
    trained_table = model.net.text.model.embeddings.word_embeddings.weight
    assert torch.equal(trained_table, published)
    trainer.fit(model, data)
    assert torch.equal(trained_table, published) == frozen == (not model.train().net.text.training)
    assert {group["initial_lr"] for group in trainer.optimizers[0].param_groups} == (
        {0.004} if frozen else {0.004, 0.0004}
    )
    shutil.rmtree("bert")
    image = support.photo()
    assert project.load("run").predict(image, "the red square")[0][2:] == model.predict(image, "The RED square")[0][2:]


def test_a_warm_start_keeps_the_known_words_anchors_and_channel_order_and_adds_new_words(trained, tmp_path):
    before = project.load(trained)
    model = project.build(
        *TINY, f"data.root={table(tmp_path / 'own')}", f"model.weights={trained}", "model.bgr=true"
    ).model
    known, words = before.facts["text"]["vocabulary"], model.facts["text"]["vocabulary"]
    assert words[: len(known)] == known and "kite" in words and "grass" not in words
    assert torch.equal(model.net.text.embedding.weight[: len(known)], before.net.text.embedding.weight)
    assert model.facts["anchors"] == before.facts["anchors"] and model.net.bgr == before.net.bgr


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext", "test_vit"])
def test_a_simclr_checkpoint_fills_the_trunk(backbone, tmp_path):
    from project.tasks.simclr import SimCLR

    source = SimCLR(backbone, head_width=4).create({"image_size": 64, "classes": []})
    source.save("simclr.ckpt")
    settings = f"model.backbone={backbone}", "model.weights=simclr.ckpt", "data.image_size=64"
    trunk = project.build("task=grounding", f"data.root={table(tmp_path / 'own')}", *settings).model.net.backbone
    for loaded, given in zip(trunk.parameters(), source.net.backbone.parameters(), strict=False):
        assert torch.equal(loaded, given)


def test_another_root_is_scored_on_its_own_table_and_images(tmp_path):
    old = table(tmp_path / "old")
    places = f"data.root={old}", f"data.file={old}/annotations.jsonl", f"data.image_folder={old}"
    support.run("train", *SHORT, *places, "run.dir=run").succeeded()
    new = table(tmp_path / "new", [ROWS[4] | {"phrase": "new"}])
    support.run("evaluate", "checkpoint=run", f"data.root={new}", "run.dir=scored").succeeded()
    assert [(row["image"], row["phrase"]) for row in lines("scored/predictions.jsonl")] == [(str(new / "2.jpg"), "new")]


def test_published_anchors_are_scaled_unless_told_otherwise():
    for scaled, width in ((True, 329 * 64 / 416), (False, 329)):
        model = project.build(*TINY, "model.anchors=referit", f"model.scale_anchors={scaled}").model
        assert model.facts["anchors"][0][0] == pytest.approx(width)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.image_size=100", ["multiple of 32"]),
        ("data.batch_size=1", ["data.batch_size", "two expressions"]),
        ("model.context=p3", ["model.context", "p4x"]),
        ("model.anchors=[[1,2]]", ["model.anchors", "9"]),
        ("model.weights=yolov3.weights", ["model.backbone=yolov3"]),
        ("model.text_encoder=./no/such/folder", ["model.text_encoder", "no/such/folder"]),
        ("data.root=.", ["annotations.jsonl", "data.dataset"]),
    ],
)
def test_mistaken_settings(setting, words):
    support.run("train", *TINY, setting).refused(*words)


def test_an_overlong_training_phrase_and_another_image_size_are_refused(trained, tmp_path):
    root = table(tmp_path / "own", [*ROWS, ROWS[0] | {"phrase": "very " * 200}])
    support.run("train", *TINY, f"data.root={root}").refused("line 9", "201 tokens", "128")
    support.run("evaluate", f"checkpoint={trained}", "data.image_size=96").refused("data.image_size=64")


@pytest.mark.slow
def test_the_demo_uses_the_words():
    support.run("train", "task=grounding", "run.dir=run").succeeded()
    scores = support.metrics("run")
    print(scores)
    assert scores["val/pr50"] >= 0.6 and scores["val/shuffled_pr50"] < scores["val/pr50"] / 2


@pytest.mark.slow
def test_resnet_and_bert_fit_real_photos_and_predict_offline_away_from_them(real_data):
    shutil.copytree(real_data / "grounding/coco_mini", "coco", copy_function=shutil.copyfile)
    data = "data.root=coco", "data.file=expressions.jsonl", "data.phrase_column=expression", "data.box_columns=box_xywh"
    plain = "data.split=train", "data.image_size=128", "data.batch_size=18", "data.flip=0", "data.warp=false"
    model = "model.backbone=resnet18.a1_in1k", "model.text_encoder=google-bert/bert-base-uncased", "model.width=128"
    run = "optimizer.lr=0.001", "model.text_lr=2e-5", "trainer.max_steps=150", "trainer.check_val_every_n_epoch=75"
    support.run(
        "train", "recipe=grounding/lbyl", *data, *plain, *model, *run, "run.checkpoint_every=150", "run.dir=run"
    ).succeeded()
    scores, rows = support.metrics("run"), lines("run/predictions.jsonl")
    print(f"\n{len(rows)} training expressions: {scores}")
    assert scores["train/pr50"] >= 0.9

    os.mkdir("away")
    shutil.move("run/checkpoints/best.ckpt", "away")
    asked = [{"image": Path(shutil.copy(row["image"], "away")).name, "phrase": row["phrase"]} for row in rows]
    Path("away/asked.jsonl").write_text("\n".join(map(json.dumps, asked)))
    os.rename("coco", "gone")
    offline = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": "empty",
        "HF_HUB_CACHE": "empty",
        "QUINTET_CACHE": "empty",
    }
    command = "best.ckpt", "asked.jsonl", "--output", "found.jsonl", "--draw", "drawn"
    support.launch("predict", *command, cwd="away", env=offline).succeeded()
    found = lines("away/found.jsonl")
    gap = np.abs(np.array([row["box"] for row in found]) - [row["box"] for row in rows]).max()
    print(f"predict differs from evaluation by at most {gap:.2f} pixels")
    assert gap < 0.05 and len(os.listdir("away/drawn")) == len({row["image"] for row in rows})
