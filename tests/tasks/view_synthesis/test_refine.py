"""The network that corrects the planes that need no training."""

import json
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import DataLoader, Subset

import project
from project.cli.config import compose
from project.tasks.view_synthesis import ViewSynthesis, ViewSynthesisData
from project.tasks.view_synthesis.disparity.estimator import ADAMPI_ESTIMATOR, DEFAULT_ESTIMATOR
from project.tasks.view_synthesis.slicing.corrector import corrected_view
from tests import support
from tests.tasks.view_synthesis.scenery import write_scenes, write_stereo
from tests.tasks.view_synthesis.tiny import REFINE, Scenes


def test_step_0_is_the_photo_without_training(refine_run):
    write_scenes("data", 1)
    fresh = ViewSynthesis(refine=True).create(ViewSynthesisData().facts())
    models = "view_synthesis", refine_run / "checkpoints/last.ckpt"
    untrained, trained = (project.load(model).predict("data")[0] for model in models)
    assert fresh.predict("data")[0].planes.equal(untrained.planes) and not trained.planes.equal(untrained.planes)
    assert np.array_equal(trained.view(), untrained.view())


def test_training_that_does_harm_leaves_the_start_as_the_best_checkpoint():
    support.run("train", *REFINE, "optimizer.lr=1", "run.dir=run").succeeded()
    last, best = support.metrics("run"), json.loads(Path("run/best.json").read_text())
    assert best["step"] == 0 and last["val/psnr"] < best["score"] == pytest.approx(last["val/untrained_psnr"])


def test_training_sees_the_view_that_predicting_renders():
    model, data, _ = project.build(*REFINE, "data.rotation=[0.02,0.02,0.02]")
    torch.nn.init.normal_(model.net.head.weight, std=0.02), torch.nn.init.constant_(model.net.head.bias[3:], 1)
    pair = data.fetch(data.validation, [0, 1, 2])
    with model.predicting():
        fast = corrected_view(model(pair["source"], pair["source_disparity"], pair["clues"]), pair).clamp(0, 1)
        plain = model._rendered(pair)
        torch.testing.assert_close(pair["untrained"], model._rendered(pair, trained=False))
    assert (fast - plain).abs().mean() < 0.1 * (pair["untrained"] - plain).abs().mean()


def test_the_step_compiles_whole_and_a_run_resumes_exactly(refine_run, traced):
    support.run("train", *REFINE, "run.compile=true", "run.dir=compiled").succeeded()
    assert len(traced) == 1
    torch.testing.assert_close(support.weights("compiled"), support.weights(refine_run))
    constant = [*REFINE, "schedule.name=constant", "schedule.warmup_fraction=0"]
    for folder, steps in (("whole", 4), ("parts", 2), ("parts", 4)):
        support.run("train", *constant, f"trainer.max_steps={steps}", f"run.dir={folder}").succeeded()
    torch.testing.assert_close(support.weights("parts"), support.weights("whole"), rtol=0, atol=0)


def test_two_devices_train_and_score_as_one_does(refine_run):
    support.run_on(2, "train", *REFINE, "run.dir=two").succeeded()
    support.run("evaluate", "checkpoint=two/checkpoints/last.ckpt", "run.dir=one").succeeded()
    scores = support.metrics("one")
    assert {name: support.metrics("two")[name] for name in scores} == pytest.approx(scores, rel=1e-5)
    torch.testing.assert_close(support.weights("two"), support.weights(refine_run), rtol=0, atol=2e-4)


def test_a_stock_trainer_with_the_users_loader():
    model, loader = ViewSynthesis(refine=True, width=0.25, lpips=False), DataLoader(Subset(Scenes(), range(2)), 2)
    trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, loader, loader)
    assert model.net.head.weight.any() and model.scores["val/psnr"] > model.scores["val/unmoved_psnr"]
    assert trainer.predict(model, loader)[0][0].size == (64, 64)


def test_the_untrained_planes_are_scored_and_are_every_runs_baseline(refine_run, synthesis_run):
    write_stereo("stereo/a")
    for number, checkpoint in enumerate(("view_synthesis", refine_run, synthesis_run)):
        command = [f"checkpoint={checkpoint}", "data.root=stereo", "model.lpips=false", f"run.dir=on{number}"]
        support.run("evaluate", *command).succeeded()
        assert support.metrics(f"on{number}")["val/untrained_psnr"] == support.metrics("on0")["val/psnr"]
    assert (
        list(support.metrics("on2"))[1] == "val/untrained_psnr" and list(support.metrics("on0"))[1] == "val/warp_psnr"
    )


def test_the_recipe_suits_the_users_keys(refine_run, synthesis_run):
    write_scenes("data", 2)
    for settings, recipe in [
        ([], "refine"),
        (["model.planes=8", f"model.weights={refine_run}"], "refine"),
        (["model.refine=false"], "adampi"),
        (["model.backbone=resnet34"], "adampi"),
        (["model.perceptual_weight=0"], "adampi"),
        (["model.weights=pretrained"], "adampi"),
        ([f"model.weights={synthesis_run}"], "adampi"),
    ]:
        assert compose("train", ["task=view_synthesis", "data.root=data", *settings])["recipe"].endswith(recipe)
    support.run("train", *REFINE, f"model.weights={synthesis_run}").refused("model.refine=false")
    support.run("train", *REFINE, "model.backbone=resnet34").refused("no backbone")


def test_old_runs_and_original_recipes_keep_their_estimator():
    stored = Path(__file__).parents[2] / "engine/format_1/view_synthesis"
    shutil.copytree(stored, "view_synthesis")
    arguments = (stored / "arguments.txt").read_text().split()
    assert compose("train", [*arguments, "run.dir=new"])["data"]["estimator"] == DEFAULT_ESTIMATOR
    support.run("train", *arguments, "trainer.max_epochs=2").succeeded()
    assert yaml.safe_load(Path("view_synthesis/config.yaml").read_text())["data"]["estimator"] == ADAMPI_ESTIMATOR
    assert project.load("view_synthesis").facts["estimator"] == ADAMPI_ESTIMATOR
    for recipe in ("view_synthesis/original", "view_synthesis/original_16", "inpainting/original"):
        assert compose("train", [f"recipe={recipe}", "data.root=."])["data"]["estimator"] == ADAMPI_ESTIMATOR


@pytest.mark.slow
def test_onnx(refine_run):
    import onnxruntime

    support.run("export", refine_run, "-o", "model.onnx").succeeded()
    session = onnxruntime.InferenceSession("model.onnx")
    inputs = {given.name: torch.rand(3, *given.shape[1:]) for given in session.get_inputs()}
    (output,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(output), project.load(refine_run)(*inputs.values()), atol=1e-4, rtol=0)
