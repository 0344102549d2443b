import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

import project
from project.cli.config import compose
from project.engine.run_folder import RunFolder
from tests.engine.interrupt import at
from tests.support import Forked, run, weights
from tests.workloads import TINY

SIMCLR = [*TINY["simclr"], "run.dir=run"]
ROOT = str(Path(__file__).parents[2])


def saved_step():
    return project.load("run/checkpoints/last.ckpt") and torch.load("run/checkpoints/last.ckpt")["global_step"]


def start(*arguments):
    """The real command line, in a session of its own, by which whatever it leaves behind can be found."""
    command = [sys.executable, "-m", "project.train", *SIMCLR, *arguments]
    with open("output", "w") as output:
        environment = os.environ | {"PYTHONPATH": ROOT}
        return subprocess.Popen(command, stdout=output, stderr=output, env=environment, start_new_session=True)


def ended(process):
    """Wait for the program and all its processes, and return its exit code."""

    def alive():
        found = []
        for other in psutil.process_iter(["status"]):
            try:
                if os.getsid(other.pid) == process.pid and other.info["status"] != psutil.STATUS_ZOMBIE:
                    found.append(other)
            except ProcessLookupError:
                continue
        return found

    try:
        code = process.wait(240)
        assert not psutil.wait_procs(alive(), timeout=30)[1] or not alive()
        return code
    finally:
        for other in alive():
            other.kill()


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, Path("output").read_text()
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("name", "rank"), [("SIGTERM", 0), ("SIGTERM", 1), ("SIGINT", 1), ("SIGUSR1", 0), ("SIGUSR2", 1)]
)
def test_a_signal_to_any_rank_saves_and_ends_all(name, rank):
    first, second = Forked(lambda: run("train", *SIMCLR, "trainer.devices=2", at(name, batch=3, rank=rank)), 2).wait()
    assert first.code == 128 + getattr(signal, name) and "Stopped at step 3" in first.text
    assert second is not None and saved_step() == 3


@pytest.mark.parametrize(
    ("name", "requeued"), [("SIGUSR1", "requeue 77\n"), ("SIGUSR2", "requeue 77\n"), ("SIGTERM", "")]
)
@pytest.mark.slow
def test_under_srun_a_warning_saves_once_and_requeues_into_the_same_folder(name, requeued, monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("scontrol").chmod(0o755)
    Path("asked").touch()
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")

    def task():
        rank = os.environ.pop("LOCAL_RANK")
        job = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "JOB_NAME": "test", "JOB_ID": "77", "NODELIST": "127.0.0.1"}
        os.environ.update({f"SLURM_{key}": value for key, value in (job | {"NODEID": "0"}).items()})
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank)
        return run("train", *TINY["simclr"], "trainer.devices=2", at(name, batch=3, rank=1))

    first, _ = Forked(task, 2).wait()
    assert first.code == 128 + getattr(signal, name) and Path("asked").read_text() == requeued
    assert [path.name for path in Path("runs").rglob("*.ckpt")] == ["last.ckpt"]
    assert "from step 3" in Forked(task, 2).wait()[0].succeeded().text


@pytest.mark.slow
@pytest.mark.parametrize(("action", "code"), [("SIGTERM", 143), ("spoil", 2)])
def test_ranks_end_where_leaving_the_group_is_a_collective(action, code):
    callbacks = at(action, batch=3).replace("Interrupt", "InterruptWithCollectiveExit")
    assert ended(start("trainer.devices=2", "run.checkpoint_every=2", callbacks)) == code
    assert Path("left0").exists() and Path("left1").exists() and saved_step() in (2, 3)


def test_stopping_opens_no_second_process_group(monkeypatch):
    monkeypatch.setattr(dist, "new_group", lambda *args, **kwargs: pytest.fail("it would look up the host's name"))
    first, _ = Forked(lambda: run("train", *SIMCLR, "trainer.devices=2", at("SIGTERM", batch=2)), 2).wait()
    assert first.code == 143


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("accelerator", ["cuda", "gpu"])
def test_a_gpu_that_is_not_there(accelerator):
    run("train", *SIMCLR, f"trainer.accelerator={accelerator}").refused("not available", "cpu")


@pytest.mark.slow
def test_ctrl_c_reaches_ranks_and_workers_at_once():
    process = start("trainer.devices=2", "trainer.max_epochs=1000", "data.workers=1", "data.augment=[HorizontalFlip]")
    wait_for("run/checkpoints/last.ckpt", process)
    os.killpg(process.pid, signal.SIGINT)
    assert ended(process) == 130
    output = Path("output").read_text()
    assert f"Stopped at step {saved_step()}." in output and "Traceback" not in output


@pytest.mark.parametrize(
    ("action", "rank"),
    [
        ("crash", 1),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("crash", 0), ("SIGKILL", 0), ("SIGKILL", 1)]),
    ],
)
def test_a_rank_that_crashes_ends_the_run_and_leaves_no_process(action, rank):
    assert ended(start("trainer.devices=2", at(action, batch=7, rank=rank))) != 0
    assert saved_step() == 5


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
def test_a_save_that_fails_leaves_the_previous_checkpoint_whole(killed):
    run("train", *SIMCLR, "trainer.max_epochs=1").succeeded()
    before = {path: path.read_bytes() for path in Path("run/checkpoints").iterdir()}

    def out_of_space():
        # Past this limit, a write fails or, by default, the system kills the process.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        return run("train", *SIMCLR, "run.checkpoint_every=1")

    (result,) = Forked(out_of_space).wait()
    assert result is None if killed else result.refused("Cannot save", "untouched")
    assert all(path.read_bytes() == content for path, content in before.items())
    run("train", *SIMCLR).succeeded()
    assert sorted(Path("run/checkpoints").iterdir()) == sorted(before)


@pytest.mark.parametrize("every", [1, 100])
def test_a_non_finite_loss_stops_the_run_and_leaves_the_last_good_checkpoint(every):
    run("train", *SIMCLR, f"run.checkpoint_every={every}", at("spoil", batch=8)).refused("nan", "optimizer.lr")
    assert saved_step() == (7 if every == 1 else 5)
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_two_runs_cannot_write_one_folder():
    with RunFolder("run").claimed(compose("train", SIMCLR), []):
        run("train", *SIMCLR).refused("Another run")


def test_no_step_reads_a_broadcast_flag_back():
    def broadcasts():
        calls, broadcast = [], dist.broadcast
        dist.broadcast = lambda *args, **kwargs: calls.append(1) or broadcast(*args, **kwargs)
        run("train", *SIMCLR, "trainer.devices=2", "trainer.limit_val_batches=0").succeeded()
        return len(calls)

    assert Forked(broadcasts, 2).wait() == [0, 0]
