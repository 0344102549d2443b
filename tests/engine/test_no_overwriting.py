import shutil
from pathlib import Path

import pytest

from tests.support import run, write_photos
from tests.workloads import TINY

SHORT = [*TINY["simclr"], "trainer.max_steps=1"]


@pytest.mark.parametrize("name", ["config.yaml", "predictions.csv", "panel.png", "checkpoints/best.ckpt", "train.log"])
def test_a_folder_with_the_users_files_is_refused(name):
    (file := Path("mine", name)).parent.mkdir(parents=True)
    file.write_text("mine")
    run("train", *SHORT, "run.dir=mine").refused(name.partition("/")[0], "no run wrote")
    assert file.read_text() == "mine" and len(list(Path("mine").iterdir())) == 1


def test_notes_and_a_schedulers_logs_may_be_there():
    Path("run").mkdir(), Path("run/notes.md").touch(), Path("run/slurm-1.out").touch()
    run("train", *SHORT, "run.dir=run").succeeded()


def test_a_best_checkpoint_without_its_last_one_is_kept():
    run("train", *SHORT, "run.dir=run").succeeded()
    Path("run/checkpoints/last.ckpt").unlink()
    before = Path("run/checkpoints/best.ckpt").read_bytes()
    run("train", *SHORT, "run.dir=run").refused("best.ckpt", "model.weights=run")
    assert Path("run/checkpoints/best.ckpt").read_bytes() == before


def test_runs_and_evaluations_keep_each_others_scores():
    run("train", *SHORT, "run.dir=run").succeeded()
    run("evaluate", "checkpoint=run", "run.dir=scores").succeeded()
    run("train", *SHORT, "run.dir=scores").refused("holds an evaluation")
    unsaved = [*SHORT, "trainer.enable_checkpointing=false", "run.dir=unsaved"]
    run("train", *unsaved).succeeded()
    run("train", *unsaved, "optimizer.lr=1").refused("optimizer.lr")
    run("evaluate", "checkpoint=run", "run.dir=unsaved").refused("training run")


def test_the_data_folder_is_no_run_folder():
    write_photos("all/photos", 20)
    for folder in ("all/photos", "all"):
        run("train", *SHORT, "data.root=all/photos", f"run.dir={folder}").refused("holds the data")
    assert len(list(Path("all").rglob("*"))) == 21


def test_a_sweep_keeps_the_users_table():
    Path("sweep").mkdir(), Path("sweep/results.csv").write_text("mine")
    run("train", "-m", *SHORT, "seed=0,1", "run.dir=sweep").refused("results.csv")
    assert Path("sweep/results.csv").read_text() == "mine"


@pytest.mark.parametrize(
    ("task", "options"), [("grounding", ["--phrase", "it", "-o", "a.jsonl"]), ("polygon", ["-o", "a.geojson"])]
)
def test_pictures_are_replaced_only_with_overwrite(task, options):
    run("train", *TINY[task], "trainer.max_steps=1", "trainer.limit_val_batches=0", "run.dir=run").succeeded()
    write_photos(".", 1)
    command = ["predict", "run", "000.jpg", *options, "--draw", "drawn"]
    run(*command).succeeded()
    Path(options[-1]).unlink()
    (picture,) = Path("drawn").iterdir()
    picture.write_text("mine")
    run(*command).refused(picture.name, "--overwrite")
    assert picture.read_text() == "mine"
    run(*command, "--overwrite").succeeded()


def test_a_run_resumes_on_its_moved_data_and_on_no_other():
    write_photos("photos", 24)
    every = [*TINY["simclr"], "data.val_fraction=0", "run.dir=run"]
    run("train", *every, "data.root=photos", "trainer.max_epochs=1").succeeded()
    shutil.move("photos", "moved")
    assert "Resuming" in run("train", *every, "data.root=moved", "trainer.max_epochs=2").succeeded().text
    write_photos("other", 24, seed=1)
    run("train", *every, "data.root=other", "trainer.max_epochs=3").refused("other data", "model.weights=")
