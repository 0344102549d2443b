"""BYOL, DINO and distillation, starting from weights, and what can be done with embeddings."""

import csv
import json
import math
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

import project
from project.engine.recipes import Situation
from project.tasks.simclr import Embeddings, SimCLR
from project.tasks.simclr.loss import balanced_assignments, byol_loss, dino_loss, distillation_loss
from tests.engine.test_resume import check_kill
from tests.support import metrics, run, run_on, weights, write_photos
from tests.tasks.simclr.test_data import names, read, write_video
from tests.tasks.simclr.tiny import TINY, Photos

SMALL = [*TINY["simclr"], "trainer.precision=32-true"]
TEACHER = ["model.method=distill", "model.teacher=teacher.pth", "model.queue_size=20"]
METHODS = {
    "byol": ["model.method=byol"],
    "dino": ["model.method=dino", "model.prototypes=32", "model.local_views=3", "data.image_size=20"],
    "distill": [*TEACHER, "model.cache_teacher=false"],
    "cached distill": TEACHER,
}
each_method = pytest.mark.parametrize("method", METHODS)


@pytest.fixture(autouse=True)
def _teacher(_in_own_folder):
    torch.manual_seed(0)
    torch.save(timm.create_model("test_resnet").state_dict(), "teacher.pth")
    Path("config.json").write_text(json.dumps({"architecture": "test_resnet"}))


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def test_byol_against_the_obvious_way():
    predictions, targets = draw(6, 4), draw(6, 4)
    terms = [2 - 2 * F.cosine_similarity(predictions[row], targets[(row + 3) % 6], 0) for row in range(6)]
    assert byol_loss(predictions, targets) == pytest.approx(sum(terms) / 6)


@pytest.mark.parametrize("views", [2, 5])
def test_dino_against_the_obvious_way(views):
    student, teacher = draw(views, 3, 7), draw(2, 3, 7)
    pairs = [(given, wanted) for wanted in range(2) for given in range(views) if given != wanted]
    terms = [F.cross_entropy(student[given], teacher[wanted].softmax(1)) for given, wanted in pairs]
    assert dino_loss(student, teacher) == pytest.approx(sum(terms) / len(terms))


def test_balanced_assignments_against_the_obvious_way():
    logits = draw(12, 5)
    shares = logits.exp()
    for _ in range(3):
        shares /= shares.sum(0, keepdim=True)
        shares /= shares.sum(1, keepdim=True)
    torch.testing.assert_close(balanced_assignments(logits).exp(), shares)


def test_assignments_use_all_prototypes_although_all_images_favour_one():
    logits = draw(200, 5) + torch.tensor([100, 0, 0, 0, 0])
    assert balanced_assignments(logits).exp().mean(0).tolist() == pytest.approx([0.2] * 5, abs=0.01)


def test_dinos_prototypes_start_to_learn_after_the_first_steps(monkeypatch):
    monkeypatch.setattr("project.tasks.simclr.methods._FROZEN_PROTOTYPE_STEPS", 2)
    for steps in (2, 4):
        model, data, trainer = project.build(*SMALL, *METHODS["dino"], f"trainer.max_steps={steps}")
        start = model.net.method.prototypes.weight.clone()
        trainer.fit(model, data)
        assert torch.equal(start, model.net.method.prototypes.weight) == (steps == 2)


def test_distillation_against_the_obvious_way():
    student, teacher, queue = (F.normalize(draw(count, 4)) for count in (3, 3, 9))
    total = 0
    for pair in zip(student, teacher, strict=True):
        given, wanted = ([math.exp(side @ entry / 0.07) for entry in queue] for side in pair)
        total += sum(
            p / sum(wanted) * math.log(p / sum(wanted) * sum(given) / q) for p, q in zip(wanted, given, strict=True)
        )
    assert distillation_loss(student, teacher, queue, 0.07) == pytest.approx(total / 3)


@each_method
@pytest.mark.slow
def test_two_ranks_give_one_ranks_weights(method):
    settings = [*SMALL, *METHODS[method], "optimizer.name=sgd", "optimizer.lr=0.002", "trainer.max_epochs=1"]
    run("train", *settings, "run.dir=one").succeeded()
    run_on(2, "train", *settings, "run.dir=two").succeeded()
    torch.testing.assert_close(weights("one"), weights("two"), rtol=1e-3, atol=1e-4)


@each_method
@pytest.mark.slow
def test_a_killed_run_resumes_exactly_and_predicts_without_its_teacher(method):
    check_kill([*SMALL, *METHODS[method]])
    Path("teacher.pth").unlink()
    assert project.load("cut").predict(write_photos("photos", 2)).embeddings.shape == (2, 16)


@pytest.mark.parametrize("method", ["byol", "dino", "distill"])
def test_the_step_is_whole_graphs(method, traced):
    run("train", *SMALL, *METHODS[method], "run.compile=true", "trainer.max_steps=2").succeeded()
    assert traced


@pytest.mark.parametrize("method", ["byol", "dino", "distill"])
def test_the_users_own_loader(method):
    model = SimCLR("test_resnet", method=method, teacher="teacher.pth", head_width=16, prototypes=8, queue_size=8)
    trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False)
    trainer.fit(model, torch.utils.data.DataLoader(Photos(), 4))
    assert math.isfinite(model.loss_log.means["loss"])


def test_the_target_starts_as_the_weights_and_then_trails_them():
    run("train", *SMALL, "run.dir=first").succeeded()
    model, data, trainer = project.build(
        *SMALL, *METHODS["byol"], "model.weights=first", "trainer.max_steps=2", "model.momentum=0.99"
    )
    start, target = weights("first", "best")["net.backbone.conv1.weight"], model.net.method.target[0].conv1.weight
    assert torch.equal(target, start) and torch.equal(model.net.backbone.conv1.weight, start)
    trainer.fit(model, data)
    assert 0 < (target - start).norm() < 0.02 * (model.net.backbone.conv1.weight - start).norm()


def test_small_crops_leave_the_running_statistics_alone():
    for count in (0, 3):
        settings = [*SMALL, *METHODS["dino"], f"model.local_views={count}", "trainer.max_steps=1"]
        run("train", *settings, f"run.dir=run{count}").succeeded()
    assert torch.equal(*(weights(name)["net.backbone.bn1.running_var"] for name in ("run0", "run3")))


def test_the_best_checkpoint_is_never_worse_than_the_start():
    settings = ["data.demo=120", "data.image_size=32", "model.weights=teacher.pth", "trainer.max_epochs=1"]
    assert "At the start" in run("train", "recipe=simclr/finetune", *settings, "run.dir=run").succeeded().text
    assert json.loads(Path("run/best.json").read_text())["score"] >= metrics("run")["val/untrained_knn_top1"]
    run("evaluate", "recipe=simclr/finetune", *settings[:3], "run.dir=scored").succeeded()
    assert "val/probe_top1" in metrics("run").keys() - metrics("scored").keys()


@pytest.mark.parametrize(("images", "batch", "rate"), [(5000, 256, 1.2), (5000, 1024, 2.4), (64, 256, 0.6)])
def test_the_rate_follows_the_batch(images, batch, rate):
    settings = {"model.backbone": None, "model.weights": None, "model.method": "simclr", "optimizer.name": "lars"}
    settings |= {"data.root": None, "data.demo": images, "data.batch_size": batch}
    settings |= {"recipe": "simclr/scratch", "trainer.max_epochs": 100}
    assert SimCLR.suggest_settings(Situation(Path(), "cpu", {}, settings)) == {"optimizer.lr": rate}


def test_photos_and_videos_share_a_folder():
    photos = {path.name for path in write_photos("root", 9, name="IMG_{:04}.jpg")}
    write_video("root/walk.mp4")
    data = read()
    sides = [names(data.training), names(data.validation)]
    assert sorted(sides[0] + sides[1]) == [*sorted(photos), *["walk.mp4"] * 8]
    assert not set(sides[0]) & set(sides[1])


def test_neighbours_and_duplicates_against_the_obvious_way(monkeypatch):
    monkeypatch.setattr("project.engine.embeddings._SIMILARITIES_AT_ONCE", 100)
    vectors = torch.randn(30, 64)
    vectors[[7, 21]], vectors[12] = 2 * vectors[3] + 0.01 * vectors[[7, 21]], vectors[11]
    found = Embeddings(np.arange(30).astype(str), np.full(30, np.nan), vectors.numpy())
    similarities = (F.normalize(vectors) @ F.normalize(vectors).T).fill_diagonal_(-1)
    assert found.neighbours(3)[1] == pytest.approx(similarities.topk(3).values.numpy(), abs=1e-6)
    assert found.duplicates() == [[3, 7, 21], [11, 12]]


def test_predict_with_a_timm_name(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **arguments: create(name, **arguments))
    shutil.copy(write_photos("photos", 4)[0], "photos/copy.jpg")
    lists = ["--neighbours", "near.csv", "--duplicates", "same.csv", "--min-similarity", "0.99999"]
    run("predict", "test_resnet.r160_in1k", "photos", "--output", "out.npz", *lists).succeeded()
    assert np.load("out.npz")["embeddings"].shape == (5, 96)
    near, same = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("near.csv", "same.csv"))
    assert [Path(row["path"]).name for row in same] == ["000.jpg", "copy.jpg"]
    assert len(near) == 20 and Path(near[0]["neighbour"]).name == "copy.jpg"
    run("predict", "test_resnet.r160_in1k", "photos", "--output", "new.npz", *lists).refused("near.csv", "exists")
    assert not Path("new.npz").exists()
