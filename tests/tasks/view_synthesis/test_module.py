import csv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import project
from project.cli.config import compose
from project.data.samples import Request
from project.tasks.simclr import SimCLR
from project.tasks.view_synthesis import ViewSynthesisData
from tests import support
from tests.tasks.view_synthesis.scenery import write_scenes, write_stereo
from tests.tasks.view_synthesis.tiny import TINY

SYNTHESIS = TINY["view_synthesis"]
BRIEF = ["data.batch_size=2", "trainer.limit_val_batches=1"]


def test_each_phase_changes_only_its_own_parts():
    model, data, trainer = project.build(*SYNTHESIS, *BRIEF, "trainer.max_steps=6", "model.phases=[0.33,0.67]")
    changed, before = {}, {name: tensor.clone() for name, tensor in model.net.state_dict().items()}

    def after_step():
        for name, tensor in model.net.state_dict().items():
            if not torch.equal(tensor, before[name]):
                changed.setdefault(model.position.step, set()).add(name.partition(".")[0])
                before[name] = tensor.clone()

    model.after_step = after_step
    trainer.fit(model, data)
    first, second = {"adjustment", "masks"}, {"masks", "backbone", "neck", "decoder"}
    assert list(changed.values()) == [first, first, second, second, first | second, first | second]


def test_sgd_trains_through_the_phases():
    text = support.run("train", *SYNTHESIS, *BRIEF, "optimizer=sgd", "optimizer.lr=1e-4", "trainer.max_steps=4").text
    assert "Phase 3" in text and "best.ckpt, from" in text


def test_a_run_leaves_scores_and_pictures(synthesis_run, inpainting_run):
    for folder, score in ((synthesis_run, "psnr"), (inpainting_run, "hole_l1")):
        scores = support.metrics(folder)
        assert next(iter(scores)) == f"val/{score}" and np.isfinite(list(scores.values())).all()
        with (folder / "scores.csv").open() as file:
            rows = list(csv.DictReader(file))
        assert len(rows) == 7 and Path(rows[0]["path"]).is_file()
        assert np.mean([float(row[score]) for row in rows]) == pytest.approx(scores[f"val/{score}"], abs=1e-4)
        assert Image.open(folder / "panel.png").height > 4 * 256


@pytest.mark.parametrize("task", TINY)
@pytest.mark.slow
def test_the_step_compiles_whole_and_gives_the_same_weights(task, traced):
    command = [*TINY[task], *BRIEF, "trainer.max_steps=5", "trainer.precision=32-true"]
    for compiled in ("true", "false"):
        support.run("train", *command, f"run.compile={compiled}", f"run.dir={compiled}").succeeded()
    assert len(traced) == (3 if task == "view_synthesis" else 1)  # one for each phase
    torch.testing.assert_close(support.weights("true"), support.weights("false"))


def test_constant_disparity_gives_finite_losses():
    support.write_photos("data/images", 5, 64, 64)
    Path("data/disparity").mkdir()
    for number in range(5):
        Image.new("L", (9, 9), 60 * number).save(f"data/disparity/{number:03}.png")
    for task in TINY:
        support.run("train", *TINY[task], *BRIEF, "data.root=data", f"run.dir={task}").succeeded()
        assert np.isfinite(list(support.metrics(task).values())).all()


def test_an_inpainters_checkpoint_feeds_view_synthesis(inpainting_run, synthesis_run):
    write_scenes("data", 3)
    batches = []
    for inpainter in (None, inpainting_run):
        data = ViewSynthesisData("data", image_size=64, inpainter_checkpoint=inpainter)
        data.setup("fit")
        batches.append(data.training.load(Request(np.arange(2))))
    assert torch.equal(batches[0]["target"], batches[1]["target"])
    assert 0.02 < (batches[0]["source"] - batches[1]["source"]).abs().gt(0.01).float().mean() < 0.4
    command = ["train", *SYNTHESIS, *BRIEF, "trainer.max_steps=2"]
    support.run(*command, f"data.inpainter_checkpoint={inpainting_run}", "data.workers=2").succeeded()
    support.run(*command, f"data.inpainter_checkpoint={synthesis_run}").refused("task=inpainting")


def test_scores_on_stereo_pairs(synthesis_run):
    write_stereo("stereo/a"), write_stereo("stereo/b", 90, 70, 3)
    extra = ["model.lpips=true", "model.vgg_weights=null", "run.dir=scored"]
    support.run("evaluate", f"checkpoint={synthesis_run}", "data.root=stereo", *extra).succeeded()
    scores = support.metrics("scored")
    assert scores["val/warp_psnr"] > scores["val/unmoved_psnr"] + 8
    assert {"val/psnr", "val/ssim", "val/lpips", "val/warp_lpips", "val/occlusion_psnr"} <= scores.keys()
    assert np.isfinite(list(scores.values())).all() and Path("scored/panel.png").exists()


@pytest.mark.parametrize("folder", ["stereo", "stereo/a"])
def test_a_stereo_folder_is_predicted_from_its_left_views_and_measured_maps(folder):
    write_stereo("stereo/a")
    model = project.load("view_synthesis")
    known = np.array(Image.open("stereo/a/disparity_left.png"))
    known[:3, :3] = known[4, 4]
    (found,), (expected,) = model.predict(folder), model.predict("stereo/a/left.png", disparity=known)
    assert found.name.endswith("left.png") and torch.equal(found.planes, expected.planes)


def test_another_root_is_scored_instead_of_the_runs_validation_folder():
    write_scenes("data", 3, first=1), write_scenes("held", 2, first=4), write_scenes("new/val", 1, first=6)
    write_stereo("stereo/a")
    command = [*SYNTHESIS, *BRIEF, "trainer.max_steps=1", "data.root=data", "data.val_root=held", "run.dir=run"]
    support.run("train", *command).succeeded()
    for root, scored in (([], "held"), (["data.root=new"], "new"), (["data.val_root=stereo"], "stereo")):
        support.run("evaluate", "checkpoint=run", "model.planes=3", *root, f"run.dir=on_{scored}").succeeded()
        assert str(Path(scored).absolute()) in Path(f"on_{scored}/scores.csv").read_text()


def test_a_simclr_backbone_loads_whole(messages):
    backbone = "{layers:[1,1,1,1],channels:[8,8,16,16]}"
    simclr = SimCLR(backbone_args={"layers": [1, 1, 1, 1], "channels": [8, 8, 16, 16]})
    simclr.create({"classes": [], "image_size": 32}).save("simclr.ckpt")
    write_scenes("data", 3)
    model, _, _ = project.build(
        "task=view_synthesis", "data.root=data", f"model.backbone_args={backbone}", "model.weights=simclr.ckpt"
    )
    stem = model.net.backbone.conv1.weight
    assert torch.equal(stem[:, :3], simclr.net.backbone.conv1.weight) and not stem[:, 3].any()
    assert not any("initial values" in line for line in messages)
    support.run("train", *TINY["inpainting"], "model.weights=simclr.ckpt").refused("no backbone")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        (["model.phases=[0.8,0.2]"], "smaller first"),
        (["model.planes=1"], "model.planes"),
        (["data.batch_size=1"], "two samples"),
        (["data.translation_signs=[2,0,0]"], "data.translation_signs"),
        (["model.backbone=convnext_atto", "model.backbone_args=null"], "strides"),
    ],
)
def test_mistakes(setting, words):
    support.run("train", *SYNTHESIS, *setting).refused(words)


@pytest.mark.parametrize("recipe", ["original", "original_16"])
def test_the_original_recipes_keep_its_counts(recipe):
    config = compose("train", [f"recipe=view_synthesis/{recipe}", "data.root=."])
    steps, batches = config["trainer"]["max_steps"], config["trainer"]["accumulate_grad_batches"]
    marks = [
        round(share * steps) * batches for share in (*config["model"]["phases"], *config["schedule"]["milestones"], 1)
    ]
    assert marks == ([12000, 36000, 24000, 36000, 42000] if recipe == "original" else [4000, 12000, 8000, 12000, 16000])


@pytest.mark.slow
@pytest.mark.parametrize("task", TINY)
def test_onnx(task, synthesis_run, inpainting_run):
    folder = synthesis_run if task == "view_synthesis" else inpainting_run
    support.run("export", folder, "-o", "model.onnx").succeeded()
    model, session = project.load(folder), onnxruntime.InferenceSession("model.onnx")
    for count in (1, 3):
        inputs = {given.name: torch.rand(count, *given.shape[1:]) for given in session.get_inputs()}
        outputs = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        with torch.no_grad():
            torch.testing.assert_close(
                list(map(torch.from_numpy, outputs)), list(model(**inputs)), atol=1e-3, rtol=1e-3
            )
