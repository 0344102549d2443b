"""No scored sample was ever trained on, and a run says what its scores are worth."""

import csv
import json
import shutil
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from PIL import Image

import project
from project.cli.config import compose, published_data
from project.data.seeding import hold_out
from project.engine.builder import build_evaluation
from project.engine.intervals import mean_interval, share_interval
from project.errors import UserError
from project.tasks.imagenet import ImageNet, ImageNetData
from tests.support import launch, metrics, photo, run, write_photos
from tests.workloads import DATA_SETS, TINY, each_task

CLASSIFY = [*TINY["imagenet"], "data.root=root", "trainer.max_epochs=1"]


class Collection:
    """A user's files, which change. The test knows each image by its number, and the product by its pixels alone."""

    def __init__(self, task, seed):
        self.layout, self.random, self.root = DATA_SETS[task], np.random.default_rng(seed), Path("root0")
        self.files, self.made = {}, 0  # (number, label, JPEG quality) by name
        self.add(30)

    def name(self):
        return f"n{self.random.integers(10**9):09}"

    def some(self, count=6):
        return self.random.choice(sorted(self.files), count, replace=False).tolist()

    def add(self, count=5):
        for self.made in range(self.made + 1, self.made + count + 1):  # noqa: B020
            self.files[self.name()] = (self.made, self.made % 2, None)

    def remove(self):
        for name in self.some(3):
            del self.files[name]

    def rename(self):
        self.files = {self.name(): entry for entry in self.files.values()}

    def relabel(self):
        self.files |= {
            name: (self.files[name][0], 1 - self.files[name][1], self.files[name][2]) for name in self.some()
        }

    def copy(self):
        self.files |= {self.name(): self.files[name] for name in self.some(3)}

    def compress(self):
        chosen = {self.files[name][0] for name in self.some(15)}
        self.files = {
            name: (n, label, 90 if n in chosen else quality) for name, (n, label, quality) in self.files.items()
        }

    def move(self):
        shutil.rmtree(self.root)
        self.root = Path(self.name())

    def write(self):
        shutil.rmtree(self.root, ignore_errors=True)
        self.root.mkdir()
        images = {name: (textured(number, quality), label) for name, (number, label, quality) in self.files.items()}
        self.layout.write(self.root, images)
        return [f"data.root={self.root}", "data.val_fraction=0.3", *self.layout.settings]

    def numbers(self, samples):
        return {self.files[Path(path).stem][0] for path in self.layout.files(samples)} if samples else set()


def textured(number, quality):
    coarse = np.random.default_rng(number).integers(0, 256, (12, 12, 3), np.uint8)
    image = Image.fromarray(coarse).resize((64, 64), Image.Resampling.BICUBIC)
    if quality:
        image.save("compressed.jpg", quality=quality)
        return Image.open("compressed.jpg").convert("RGB")
    return image


@each_task
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_no_scored_sample_was_ever_trained_on(task, seed):
    files, trained, checked = Collection(task, seed), set(), []
    changes = [files.add, files.remove, files.rename, files.relabel, files.copy, files.compress, files.move]
    short = [*TINY[task], "trainer.limit_train_batches=1", "trainer.limit_val_batches=0", "logger=none"]

    def train(*arguments):
        model, data, trainer = project.build(*short, *files.write(), *arguments)
        trainer.fit(model, data)
        trained.update(files.numbers(data.training))
        check(data)

    def check(data):
        assert data.scored_name == "val" and not files.numbers(data.validation) & trained
        checked.append(files.numbers(data.validation))

    train(*(command := ["run.dir=run0", "trainer.max_epochs=1"]))
    folder = "run0"
    for turn, change in enumerate(files.random.permutation(changes), 1):
        change()
        arguments = [f"checkpoint={folder}/checkpoints/last.ckpt", *files.write()[:1], f"seed={turn}", "run.dir=scores"]
        check(build_evaluation(compose("evaluate", arguments), published_data).data)
        try:
            train(*command, f"trainer.max_epochs={turn + 1}")
        except UserError as refusal:
            assert "model.weights=" in str(refusal)
            start = f"model.weights={folder}/checkpoints/last.ckpt"
            train(*(command := [f"run.dir={(folder := f'run{turn}')}", start, f"seed={turn}", "trainer.max_epochs=1"]))
    assert len(checked) == 15 and all(checked)


@each_task
def test_a_samples_side_does_not_depend_on_the_other_files(task):
    def held_out():
        data = project.build(*TINY[task], *files.write()).data
        return files.numbers(data.validation), files.numbers(data.training)

    files = Collection(task, 0)
    held, trained = held_out()
    for change in (files.add, files.remove, files.rename, files.relabel, files.copy, files.move):
        change()
    now_held, now_trained = held_out()
    assert held & now_held and not (held & now_trained or trained & now_held or now_held & now_trained)


def classes(root, count, seed=0):
    return [
        path for number, name in enumerate("ab") for path in write_photos(f"{root}/{name}", count, seed=seed + number)
    ]


def read(path):
    return json.loads(Path(path).read_text())


def test_the_test_split_picks_nothing_and_is_scored_once_with_the_best_checkpoint():
    classes("root/train", 20), classes("root/test", 4, seed=2)
    text = run("train", *CLASSIFY, "trainer.max_epochs=3", "run.dir=run").succeeded().text
    held, best = read("run/validation_split.json")["val"], read("run/best.json")
    assert best["monitor"] == "val/top1" and best["samples"] == len(held) and best["test"]["samples"] == 8
    assert "test/top1" in text and "test/" not in text.partition("best.ckpt, from")[0]
    run("evaluate", "checkpoint=run", "data.split=test", "run.dir=tested").succeeded()
    assert metrics("tested") == best["test"]["scores"] and metrics("tested").items() <= metrics("run").items()
    written = Path("run/test/predictions.csv").stat().st_mtime_ns
    assert "test/top1" in run("train", *CLASSIFY, "trainer.max_epochs=3", "run.dir=run").succeeded().text
    assert Path("run/test/predictions.csv").stat().st_mtime_ns == written
    model = project.load("run")
    assert (
        "test/top1"
        in lightning.Trainer(logger=False).test(model, ImageNetData("root", image_size=16), verbose=False)[0]
    )
    run("train", *CLASSIFY, "data.validate_on_test=true", "run.dir=published").succeeded()
    assert read("published/best.json")["monitor"] == "test/top1" and "val/top1" not in metrics("published")


def test_a_test_split_without_labels_is_named_and_left_out():
    classes("root/train", 10), write_photos("root/test", 3, seed=5)
    assert "The test split is left out" in run("train", *CLASSIFY).succeeded().text


def test_images_in_both_splits_are_listed_and_not_trained_on():
    paths = classes("root/train", 10)
    classes("root/val", 2, seed=2)
    Image.open(paths[0]).save("root/val/a/copy.png")
    text = run("train", *CLASSIFY, "run.dir=run").succeeded().text
    assert "Warning: 1 images are in both train and val" in text and "19 training and 5 validation" in text
    assert read("run/shared_images.json") == {"images": ["a/000.jpg"]}
    shutil.move(paths[1], "root/val/a/moved.jpg")
    assert "1 images of val were trained on" in run("evaluate", "checkpoint=run", "run.dir=scores").succeeded().text
    assert read("scores/not_scored.json") == {"trained_on": ["a/moved.jpg"]}
    assert metrics("scores") == metrics("run")


def test_training_data_is_never_called_val():
    classes("root", 10)
    run("train", *CLASSIFY, "data.val_fraction=0", "run.dir=run").succeeded()
    assert "training data" in run("evaluate", "checkpoint=run", "run.dir=scores").succeeded().text
    assert all(name.startswith("train/") for name in metrics("scores"))


def test_a_stock_trainer_honours_the_split_of_the_checkpoint_that_it_resumes():
    def fit(epochs, seed, checkpoint=None):
        data, trainer = (
            ImageNetData("root", image_size=16, seed=seed),
            lightning.Trainer(max_epochs=epochs, logger=False),
        )
        trainer.fit(ImageNet("preact_resnet20"), data, ckpt_path=checkpoint)
        trainer.save_checkpoint("model.ckpt")
        return set(data.validation.rows)

    classes("root", 30)
    assert fit(1, 0) == fit(2, 1, "model.ckpt") != fit(1, 1)


def test_the_best_score_is_measured_again_on_another_validation_set():
    classes("root/train", 12), classes("root/val", 4, seed=2)
    run("train", *CLASSIFY, "run.dir=run").succeeded()
    classes("root/val", 9, seed=2)
    assert "scored again" in run("train", *CLASSIFY, "run.dir=run").succeeded().text
    run("evaluate", "checkpoint=run", "run.dir=scores").succeeded()
    assert read("run/best.json")["scores"] == metrics("scores") and read("run/best.json")["samples"] == 18
    run("train", *CLASSIFY, "trainer.max_epochs=2", "run.dir=run").succeeded()
    assert "scored again" not in run("train", *CLASSIFY, "trainer.max_epochs=3", "run.dir=run").succeeded().text


def test_evaluate_has_the_runs_precision():
    run("train", *TINY["imagenet"], "trainer.max_steps=1", "trainer.precision=64-true", "run.dir=run").succeeded()
    assert build_evaluation(compose("evaluate", ["checkpoint=run"]), published_data).trainer.precision == "64-true"


def test_predict_takes_a_precision():
    run("train", *TINY["imagenet"], "trainer.max_steps=1", "run.dir=run").succeeded()
    Image.fromarray(photo()).save("photo.png")
    found = []
    for precision in ("auto", "32", "bf16"):
        run("predict", "run", "photo.png", "--precision", precision, "-o", f"{precision}.jsonl").succeeded()
        found.append(read(f"{precision}.jsonl")["probability"])
    assert found[0] == found[1] != found[2] == pytest.approx(found[0], abs=0.01)


def test_closing_lines_are_of_the_offered_checkpoint_and_call_out_a_useless_one():
    classes("root/train", 12), write_photos("root/val/a", 11, seed=2)  # no model beats always answering a
    text = run("train", *CLASSIFY, "trainer.max_epochs=4", "optimizer.lr=0", "run.dir=run").succeeded().text
    best = read("run/best.json")
    assert (
        f"best.ckpt, from step {best['step']}:" in text
        and torch.load("run/checkpoints/best.ckpt")["global_step"] == best["step"]
    )
    low, high = share_interval(best["score"], 11)
    assert f"{best['score']:.4f}  (95% interval {low:.4f} to {high:.4f}, from 11 samples)" in text
    assert "no better than a trivial method" in text and "pretrained" in text


def test_intervals():
    assert share_interval(0.9, 10) == pytest.approx((0.5958, 0.9821), abs=1e-4)
    assert mean_interval([1, 2, 3, np.nan]) == pytest.approx((-0.4841, 4.4841), abs=1e-4) and mean_interval([1]) is None


def test_folds_part_the_data():
    classes("root", 20)
    held = [set(project.build(*CLASSIFY, "data.folds=3", f"data.fold={k}").data.validation.rows) for k in range(3)]
    assert sorted(row for fold in held for row in fold) == list(range(40))
    run("train", *CLASSIFY, "data.folds=3", "data.fold=3").refused("data.fold=3", "from 0")


@pytest.mark.slow
def test_a_sweep_over_folds_gives_mean_and_spread():
    classes("root", 20)
    text = launch("train", "-m", *CLASSIFY, "data.folds=2", "data.fold=0,1", "run.dir=sweep").succeeded().text
    scores = [metrics(f"sweep/{job}")["val/top1"] for job in (0, 1)]
    (summary,) = csv.DictReader(Path("sweep/summary.csv").read_text().splitlines())
    assert float(summary["val/top1 mean"]) == pytest.approx(np.mean(scores))
    assert f"{np.mean(scores):.4f} ± {np.std(scores, ddof=1):.4f}" in text


def test_format_1_keeps_its_split_by_position():
    paths = write_photos("root", 30)
    checkpoint = torch.load(Path(__file__).parent / "format_1/simclr/checkpoints/last.ckpt")
    checkpoint["quintet"]["data"] |= {"size": 27}
    checkpoint["quintet"]["data"]["arguments"]["root"] = str(Path("root").absolute())
    torch.save(checkpoint, "old.ckpt")

    def scored():
        data = build_evaluation(compose("evaluate", ["checkpoint=old.ckpt"]), published_data).data
        return data.scored_name, data.validation.pairs[:, 0].tolist()

    assert scored() == ("val", np.flatnonzero(hold_out(30, 0.1, 0)).tolist())
    paths[0].unlink(), paths[1].unlink()
    assert scored()[0] == "train"
