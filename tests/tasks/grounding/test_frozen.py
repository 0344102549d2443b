"""The head on frozen encoders, at a tiny size. What holds for every task holds for it too."""

import shutil

import numpy as np
import pytest
import torch

import project
from project.cli.config import compose
from project.data.samples import Request
from project.engine import features
from project.errors import UserError
from project.tasks.grounding import recipes
from project.tasks.grounding.network.context import BRANCHES, pool
from project.tasks.grounding.network.frozen import LandmarkPooling, vote
from project.tasks.grounding.words import PADDING, mirrored
from tests import support, workloads
from tests.engine import test_every_task, test_habits, test_resume
from tests.tasks.grounding.formulas import close
from tests.tasks.grounding.test_data import table
from tests.tasks.grounding.test_module import lines

SIZES = "data.image_size=64", "data.batch_size=6", "data.val_batch_size=4", "data.min_epoch=0", "model.width=16"


@pytest.fixture(scope="module")
def tiny(tiny_siglip):
    """The run's arguments, which the engine's tests know as the task `frozen`."""
    run = "data.demo=18", "trainer.max_epochs=2", "trainer.check_val_every_n_epoch=1"
    arguments = ["recipe=grounding/small", f"model.backbone={tiny_siglip}", *SIZES, *run]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(workloads.TINY, "frozen", arguments)
        for registry in (workloads.HABITS, workloads.PREDICT):
            patch.setitem(registry, "frozen", registry["grounding"])
        yield arguments


@pytest.fixture(scope="module")
def frozen(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen") / "run"
    support.run("train", *tiny, f"run.dir={folder}").succeeded()
    return folder


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_killed_run_resumes_exactly(tiny, ranks):
    test_resume.check_kill(tiny, ranks)


def test_scores_are_equal_on_one_and_three_devices(frozen):
    test_every_task.test_scores_are_equal_on_one_and_three_devices("frozen", lambda _: frozen)


def test_a_checkpoint_is_enough_to_predict_and_export(frozen, tiny_siglip, monkeypatch):
    shutil.move(tiny_siglip, "away")
    try:
        test_every_task.test_a_checkpoint_is_enough_to_predict_and_export("frozen", lambda _: frozen, monkeypatch)
    finally:
        shutil.move("away", tiny_siglip)


@pytest.mark.parametrize(
    "habit",
    [
        test_habits.test_own_dataloader,
        test_habits.test_own_dataset_resumes_exactly,
        test_habits.test_weight_averaging_is_what_is_scored_and_saved,
        test_habits.test_torchvision_transforms_are_applied_and_seeded,
        pytest.param(test_habits.test_own_data_module_counts_each_sample_once_on_two_devices, marks=pytest.mark.slow),
    ],
)
def test_lightnings_habits(tiny, habit):
    habit("frozen")


@pytest.mark.parametrize(
    "habit",
    [
        test_habits.test_test_and_predict_with_the_data_module,
        test_habits.test_a_loaded_model_takes_on_the_settings_of_its_new_data,
    ],
)
def test_lightnings_habits_with_a_checkpoint(frozen, habit):
    habit("frozen", lambda _: frozen / "checkpoints/last.ckpt")


def test_the_step_is_one_graph_without_host_syncs(tiny, traced):
    for name in ("true", "false"):
        support.run("train", *tiny, "trainer.max_steps=2", f"run.compile={name}", f"run.dir=is_{name}").succeeded()
    assert len(traced) == 1
    torch.testing.assert_close(support.weights("is_true"), support.weights("is_false"))


def test_cached_features_are_those_of_the_pixels_and_words_also_when_mirrored(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(features, "default_precision", lambda _: "32-true")
    model, data, _ = project.build(*tiny, f"data.root={table(tmp_path / 'own')}", "data.min_epoch=12")
    batch, split = data.training.load(Request(np.arange(12), epoch=0)), data.training.split
    images, phrases = model._features.of(model.net, model.tokeniser, data.training).of_batch(batch)
    assert 0 < batch["mirrored"].sum() < 12 == len(data.training)
    for number, (image, flip) in enumerate(zip(batch["image_index"], batch["mirrored"], strict=True)):
        pixels, texts = torch.tensor(split.images.image(image)).movedim(2, 0)[None], batch["phrases"][number]
        with model.predicting():
            close(images[number], model.net.image_features(pixels.flip(3) if flip else pixels)[0], 3e-3)
            close(phrases[number], model.net.text(model.tokeniser(texts)), 3e-3)
        for text, box in zip(texts, batch["box"][number], strict=True):
            x1, y1, x2, y2 = split.boxes[split.phrases == (mirrored(text) if flip else text)][0] * (2 * [1, 64 / 48])
            close(box, [64 - x2, y1, 64 - x1, y2] if flip else [x1, y1, x2, y2], 1e-4)


def test_scoring_from_the_cache_agrees_with_predict(frozen, monkeypatch):
    monkeypatch.setattr(features, "default_precision", lambda _: "32-true")
    support.run("evaluate", f"checkpoint={frozen}", "run.dir=scored").succeeded()
    rows, matches = lines("scored/predictions.jsonl"), project.load(frozen).predict("scored/predictions.jsonl")
    close([match.score for match in matches], [row["score"] for row in rows], 5e-3)
    assert np.median(np.abs(np.array([match.box for match in matches]) - [row["box"] for row in rows])) < 0.02


def test_a_second_run_computes_no_features_and_the_encoders_stay_as_published(tiny, frozen, tiny_siglip):
    from safetensors.torch import load_file

    support.run("train", *tiny, "run.dir=first").succeeded()
    assert "frozen features" not in support.run("train", *tiny, "seed=1", "run.dir=second").succeeded().text
    published = load_file(tiny_siglip / "model.safetensors")["vision_model.head.probe"]
    assert torch.equal(support.weights(frozen)["net.backbone.model.head.probe"], published.half())


def test_a_thawed_encoder_trains_only_without_the_cache(tiny):
    def fit(cache):
        model, data, trainer = project.build(*tiny, "trainer.max_steps=2", f"data.cache_features={cache}")
        probe = model.net.backbone.model.head.probe.requires_grad_()
        before = probe.detach().clone()
        trainer.fit(model, data)
        model.save("thawed.ckpt")
        assert not torch.equal(probe, before)
        assert torch.equal(project.load("thawed.ckpt").net.backbone.model.head.probe, probe)

    fit(False)
    with pytest.raises(UserError, match=r"data\.cache_features=false"):
        fit(True)


@pytest.mark.parametrize(
    "settings",
    [
        ["model.word_fusion=false", "model.alignment=false", "model.context=null"],
        ["model.backbone=test_resnet", "model.context=p4x"],
        ["model.backbone=test_vit"],
    ],
)
def test_every_parameter_of_each_variant_is_trained(tiny, tiny_bert, settings):
    text = [f"model.text_encoder={tiny_bert}", "model.weights=null"] if "backbone" in settings[0] else []
    model, data, trainer = project.build(*tiny, *settings, *text, "trainer.max_steps=1", "trainer.limit_val_batches=0")
    trainable, reached = {name: p for name, p in model.net.named_parameters() if p.requires_grad}, set()
    for name, parameter in trainable.items():
        parameter.register_hook(lambda gradient, name=name: reached.add(name) if gradient.isfinite().all() else None)
    trainer.fit(model, data)
    assert reached == trainable.keys() and {name.partition(".")[0] for name in reached} == {"proposer", "matcher"}


def test_landmark_pooling_is_a_soft_form_of_the_papers_maximum():
    maps = 4 * torch.randint(-2, 3, (1, 4, 5, 5), generator=torch.Generator().manual_seed(0)).float()
    soft = LandmarkPooling(5, BRANCHES["p4"])(maps.flatten(2).mT).mT.unflatten(2, (5, 5))
    hard = torch.cat([pool(maps[:, [n]], name) for n, (name,) in enumerate(BRANCHES["p4"])], 1)
    assert (soft > hard - 1e-4).all() and (soft < hard + np.log(25) / 2 + 1e-4).all()


def test_cells_of_one_object_vote_together():
    boxes = torch.tensor([[[0, 0, 0.4, 0.4], [0, 0, 0.4, 0.44], [0.6, 0.6, 1.2, 1]]])
    found, scores = vote(boxes, torch.tensor([[0.3, 0.3, 0.4]]).log(), 3)
    close(found[0, :2], [[0, 0, 0.4, 0.42], [0.6, 0.6, 1, 1]], 1e-6)
    close(scores[0], [0.6, 0.4, 0], 1e-6)


@pytest.mark.parametrize(
    ("settings", "recipe"),
    [
        ([], "small"),
        (["model.text_encoder=google-bert/bert-base-uncased", "model.context=p8"], "small"),
        (["model.backbone=resnet18.a1_in1k"], "light"),
        (["model.backbone=resnet10t", "model.weights=null"], "lbyl"),
        (["model.backbone=vit_huge_patch14_xp_224"], "scratch"),
        (["model.text_encoder=lstm"], "lbyl"),
        (["model.context=nonlocal"], "lbyl"),
        (["data.jitter=0.2"], "lbyl"),
        (["data.dataset=refcoco"], "lbyl"),
    ],
)
def test_the_recipe_suits_the_users_keys(tmp_path, settings, recipe):
    config = compose("train", ["task=grounding", f"data.root={table(tmp_path / 'own')}", *settings])
    assert config["recipe"] == f"grounding/{recipe}"


def test_the_recipe_follows_the_labelled_images_and_the_starting_weights(tmp_path, monkeypatch, trained, frozen):
    def chosen(*settings):
        return compose("train", ["task=grounding", f"data.root={root}", *settings])["recipe"].partition("/")[2]

    root = table(tmp_path / "own", count=9)
    assert (chosen(f"model.weights={trained}"), chosen(f"model.weights={frozen}")) == ("lbyl", "small")
    for limit, recipe in ((5, "small"), (4, "lbyl")):
        monkeypatch.setattr(recipes, "MAX_FROZEN_IMAGES", limit)
        assert chosen() == recipe


def test_mistaken_settings(tiny, trained, tiny_bert):
    support.run("train", *tiny, f"model.weights={trained}").refused("recipe=grounding/lbyl")
    support.run("train", *tiny, "model.text_encoder=lstm").refused("model.text_encoder=lstm", "grounding/lbyl")
    support.run("train", *tiny, f"model.backbone={tiny_bert}").refused("no SigLIP")
    support.run("train", *tiny, "data.image_size=1024").refused("64 cells", "32")


@pytest.mark.slow
def test_onnx_gives_the_same_boxes_at_another_batch_size(frozen):
    runtime = pytest.importorskip("onnxruntime")
    support.run("export", frozen, "--output", "model.onnx").succeeded()
    model, session = project.load(frozen), runtime.InferenceSession("model.onnx")
    for phrases in (["the red square"], ["the circle on the left", "blue", "the square"]):
        images, tokens = torch.rand(len(phrases), 3, 64, 64), model.tokeniser(phrases)
        padded = np.pad(tokens, ((0, 0), (0, 24 - tokens.shape[1])), constant_values=PADDING)
        boxes, scores = session.run(["boxes", "scores"], {"images": images.numpy(), "tokens": padded})
        with model.predicting():
            expected = model(images, tokens)
        close(expected[0], boxes, 1e-2)
        close(expected[1], scores, 1e-4)


def test_a_cpu_run_flips_only_the_smallest_sets(monkeypatch):
    def flip(images, *overrides):
        monkeypatch.setattr(recipes, "_count_images", lambda _: images)
        settings = ["recipe=grounding/small", "data.root=.", "trainer.accelerator=cpu", *overrides]
        return compose("train", settings)["data"]["flip"]

    assert flip(500) == 0 and flip(499) != 0 and flip(500, "data.flip=0.5") == 0.5
