"""A run that is killed and started again by the same command ends with an uninterrupted run's weights, bit for bit."""

import itertools
from pathlib import Path

import pytest
import torch

from tests.engine.interrupt import at
from tests.support import Forked, metrics, run, run_on, weights, write_photos
from tests.workloads import TINY, each_task

SIMCLR = TINY["simclr"]
ACCUMULATE = ["trainer.accumulate_grad_batches=2"]


def train(ranks, *arguments):
    return run_on(ranks, "train", *arguments) if ranks > 1 else run("train", *arguments)


def stop(ranks, *arguments):
    """Each rank's result, or `None` where it died."""
    return Forked(lambda: run("train", *arguments, f"trainer.devices={ranks}"), ranks).wait()


def position(folder):
    return torch.load(f"{folder}/checkpoints/last.ckpt")["quintet"]["position"]


def assert_same_run(first, second):
    for name in ("last", "best"):
        torch.testing.assert_close(weights(first, name), weights(second, name), rtol=0, atol=0)
    assert metrics(first) == metrics(second)


def check_kill(arguments, ranks=1, action="SIGKILL", final_validation=False):
    arguments = [*arguments, "run.checkpoint_every=2"]
    train(ranks, *arguments, "run.dir=whole").succeeded()
    end = position("whole")
    moment = {"validation": end["step"]} if final_validation else {"batch": end["total_batches"] * 4 // 5}
    results = stop(ranks, *arguments, "run.dir=cut", at(action, **moment))
    assert results[0] is None if action == "SIGKILL" else results[0].code == 143
    assert position("cut")["step"] > 0 and position("cut") != end
    assert "Resuming" in train(ranks, *arguments, "run.dir=cut").succeeded().text
    assert position("cut") == end
    assert_same_run("whole", "cut")


@each_task
@pytest.mark.slow
def test_kill_mid_epoch(task):
    check_kill(TINY[task])


VARIANTS = {
    "accumulation": {"extra": ACCUMULATE},
    "two ranks": {"ranks": 2},
    "final validation": {"final_validation": True},
    "two ranks, accumulation, final validation": {"extra": ACCUMULATE, "ranks": 2, "final_validation": True},
}


@pytest.mark.parametrize(
    ("task", "variant"),
    [
        pytest.param(task, variant, marks=[] if task == "simclr" else [pytest.mark.slow])
        for task, variant in itertools.product(TINY, VARIANTS)
    ],
)
def test_kill_matrix(task, variant):
    options = dict(VARIANTS[variant])
    check_kill([*TINY[task], *options.pop("extra", [])], **options)


@pytest.mark.parametrize(
    "extra",
    [
        ["trainer.limit_train_batches=3"],
        ["trainer.max_steps=9", "trainer.check_val_every_n_epoch=null", "trainer.val_check_interval=4"],
        ["trainer.val_check_interval=3", *ACCUMULATE],
        ["data.workers=2", "data.augment=[HorizontalFlip,RandomBrightnessContrast]"],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_kill_with_other_loops(extra):
    check_kill([*SIMCLR, *extra])


@pytest.mark.parametrize("extra", [[], ["trainer.max_steps=7"], ["trainer.check_val_every_n_epoch=5"]], ids=str)
def test_validation_that_a_signal_cut_short_is_made_up(extra):
    check_kill([*SIMCLR, *extra], action="SIGTERM", final_validation=True)


def test_validation_owed_in_the_middle_of_a_run():
    stop(1, *SIMCLR, "run.dir=run", at("SIGTERM", validation=5))
    assert "Epoch 1, step 5: val/" in run("train", *SIMCLR, "run.dir=run").succeeded().text


@pytest.mark.parametrize("task", ["simclr", *(pytest.param(t, marks=pytest.mark.slow) for t in TINY if t != "simclr")])
def test_schedule_made_longer(task):
    """Killed at its start, where the rates of both lengths still agree."""
    arguments = [*TINY[task], "run.checkpoint_every=1", "trainer.max_steps=-1"]
    arguments += ["schedule.name=cosine", "schedule.warmup_fraction=0", "schedule.warmup_epochs=1"]
    run("train", *arguments, "trainer.max_epochs=3", "run.dir=whole").succeeded()
    assert stop(1, *arguments, "trainer.max_epochs=2", "run.dir=cut", at("SIGKILL", batch=3)) == [None]
    run("train", *arguments, "trainer.max_epochs=3", "run.dir=cut").succeeded()
    assert_same_run("whole", "cut")


def test_another_device_count_keeps_the_order_and_the_total():
    def seen(*ranks):
        lines = [Path(f"seen{rank}").read_text().splitlines() for rank in ranks]
        for rank in ranks:
            Path(f"seen{rank}").unlink()
        return [
            " ".join([first, *(line.split(" ", 2)[2] for line in rest)]) for first, *rest in zip(*lines, strict=True)
        ]

    run("train", *SIMCLR, "run.dir=whole", at("SIGTERM")).succeeded()
    expected = seen(0)
    stop(2, *SIMCLR, "run.dir=cut", at("SIGTERM", batch=3))
    before = seen(0, 1)
    run_on(3, "train", *SIMCLR, "run.dir=cut", at("SIGTERM")).succeeded()
    assert before + seen(0, 1, 2) == expected
    assert position("cut") == position("whole")


@pytest.mark.parametrize("extra", [[], ["trainer.max_steps=7"], ["data.val_fraction=0", "data.root=photos"]], ids=str)
def test_rerunning_a_finished_run_trains_nothing_and_loses_nothing(extra):
    write_photos("photos", 24)
    run("train", *SIMCLR, *extra, "run.dir=run").succeeded()
    before, scores = weights("run"), Path("run/metrics.json").read_text()
    assert "Predict:" in run("train", *SIMCLR, *extra, "run.dir=run", at("crash")).succeeded().text
    assert not Path("seen0").exists() and Path("run/metrics.json").read_text() == scores
    torch.testing.assert_close(weights("run"), before, rtol=0, atol=0)


def test_only_the_same_run_continues_in_a_folder():
    write_photos("photos", 30)
    same = [*SIMCLR, "data.root=photos", "run.dir=run", "run.keep_every=1"]
    run("train", *same).succeeded()
    config = Path("run/config.yaml").read_text()
    run("train", *same, "optimizer.lr=1", "seed=3").refused("optimizer.lr", "seed", "model.weights=")
    run("train", *same, "trainer.max_epochs=1").refused("past")
    run("evaluate", "checkpoint=run", "run.dir=run").refused("training run")
    assert Path("run/config.yaml").read_text() == config
    run("train", *same, "trainer.max_epochs=3", "data.workers=1").succeeded()
    assert position("run")["step"] == 6 and len(list(Path("run/checkpoints").glob("epoch_*.ckpt"))) == 3
    write_photos("photos/more", 5, seed=1)
    run("train", *same, "trainer.max_epochs=4").refused("29 training samples")
