import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import project
from tests.support import metrics, photo, run, weights, write_photos
from tests.workloads import TINY

STORED = Path(__file__).parent / "format_1/simclr"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run("train", *TINY["simclr"], f"run.dir={folder}", "trainer.log_every_n_steps=2").succeeded()
    return folder


def test_run_folder(trained):
    assert {"config.yaml", "train.log", "metrics.json", "panel.png", "best.json"} <= set(os.listdir(trained))
    events = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("train/lr")] == [1, 3, 5, 7, 9]
    assert events.Scalars("train/loss") and events.Images("panel")
    assert events.Scalars("val/loss")[-1].value == pytest.approx(metrics(trained)["val/loss"])


def test_format_1_still_opens_predicts_and_resumes():
    shutil.copytree(STORED, "run")
    found = project.load("run").predict(photo(16, 16)).embeddings
    np.testing.assert_allclose(found, np.load("run/embeddings.npy"), rtol=1e-3, atol=1e-4)
    run("evaluate", "checkpoint=run").succeeded()
    arguments = Path("run/arguments.txt").read_text().split()
    assert "from step 5" in run("train", *arguments, "trainer.max_epochs=2").succeeded().text


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("format_*/*/best.json")), ids=lambda path: "/".join(path.parts[-3:-1])
)
def test_stored_runs_score_the_same_and_resume_with_their_best_score(stored):
    arguments = stored.with_name("arguments.txt").read_text().split()
    folder = Path(arguments[-1].removeprefix("run.dir="))
    shutil.copytree(stored.parent, folder)
    shutil.copy(folder / "checkpoints/last.ckpt", folder / "checkpoints/best.ckpt")  # one epoch made both
    run("evaluate", f"checkpoint={folder}", "run.dir=scores").succeeded()
    # Processors differ in their rounding.
    expected = {name: value for name, value in metrics(folder).items() if name.startswith("val/")}
    assert {name: metrics("scores")[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    best = json.loads(stored.read_text())
    assert f"from step {best['step']}" in run("train", *arguments, "trainer.max_epochs=2").succeeded().text
    chosen = json.loads((folder / "best.json").read_text())
    last, better = metrics(folder)[best["monitor"]], max if best["mode"] == "max" else min
    assert chosen["score"] == pytest.approx(better(best["score"], last), rel=1e-3)


def test_a_loaded_model_has_every_stored_weight_and_no_longer_needs_its_file(trained):
    shutil.copy(trained / "checkpoints/last.ckpt", "model.ckpt")
    stored, model = torch.load("model.ckpt")["state_dict"], project.load("model.ckpt")
    Path("model.ckpt").write_bytes(bytes(Path("model.ckpt").stat().st_size))
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    assert torch.nn.Linear(3, 3).weight.any()  # new layers are initialised again


def test_a_run_folder_named_like_a_task_is_that_run():
    shutil.copytree(STORED, "view_synthesis")
    assert project.load("view_synthesis").name == "simclr"


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_bad_checkpoints_get_a_clear_message(trained):
    write_photos(".", 1)
    good = trained / "checkpoints/last.ckpt"
    newer, other = torch.load(good), torch.load(good)
    newer["quintet"]["format"] += 1
    other["quintet"]["class"] = "os.mkdir"
    files = {"newer": newer, "other": other, "foreign": {"weight": torch.ones(1)}, "pickle": Payload()}
    for name, content in files.items():
        torch.save(content, name)
    Path("cut").write_bytes(good.read_bytes()[:5000])
    causes = {"newer": "Upgrade", "other": "not a subclass", "foreign": "project.convert", "pickle": "plain values"}
    for name, cause in (causes | {"cut": "cut short", "absent": "does not exist"}).items():
        run("predict", name, "000.jpg", "--output", "out.npz").refused(cause)
        run("evaluate", f"checkpoint={name}").refused(cause)
    assert not Path("ran").exists()


def test_predict_keeps_an_existing_output_and_checks_its_inputs(trained):
    write_photos("photos", 2)
    Path("out.npz").write_text("mine")
    run("predict", trained, "photos", "--output", "out.npz").refused("--overwrite")
    run("predict", trained, "photos", "--output", "out.txt").refused(".npz")
    run("predict", trained, "missing.jpg", "--output", "new.npz").refused("missing.jpg")
    run("predict", trained, "photos", "--output", "new.npz", "--batch-size", 0).refused("--batch-size")
    Path("photos/001.jpg").write_text("broken")
    run("predict", trained, "photos/001.jpg", "--output", "out.npz", "--overwrite").refused("001.jpg")
    assert Path("out.npz").read_text() == "mine"
    text = run("predict", trained, "photos", "--output", "out.npz", "--overwrite").succeeded().text
    assert "001.jpg" in text and "demo" in text and len(np.load("out.npz")["paths"]) == 1


def test_warm_start_has_a_fresh_optimiser_and_lists_what_did_not_load(trained):
    write_photos("photos", 30)
    start = [*TINY["simclr"], f"model.weights={trained}/checkpoints/last.ckpt", "data.root=photos"]
    text = run("train", *start, "optimizer.lr=0", "run.dir=run").succeeded().text
    assert "not used: probe.weight, probe.bias" in text
    name = "net.backbone.conv1.weight"
    assert torch.equal(weights("run")[name], weights(trained)[name])
    run("train", *start, "model.backbone=resnet18", "model.backbone_args=null").refused("model.backbone")


def test_another_split_changes_the_prefix(trained):
    run("evaluate", f"checkpoint={trained}", "task=simclr", "data.split=train", "run.dir=run").succeeded()
    assert "train/knn_top1" in metrics("run")
    run("evaluate", f"checkpoint={trained}", "data.rot=x").refused("Did you mean root")
    run("evaluate", f"checkpoint={trained}", "task=imagenet").refused("checkpoint of simclr")
