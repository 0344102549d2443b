import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from tests.engine.interrupt import at
from tests.support import free_port, launch, metrics, run, run_on, weights
from tests.workloads import TINY

SIMCLR = TINY["simclr"]


def table(folder):
    return list(csv.DictReader(Path(folder, "results.csv").read_text().splitlines()))


def finished(processes):
    try:
        return [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.terminate()


@pytest.mark.slow
def test_a_failing_job_stops_no_other():
    result = run("train", *SIMCLR, "trainer.devices=2", "-m", "data.batch_size=12,7,6", "run.dir=my sweep")
    assert result.code == 1
    rows = table("my sweep")
    assert [row["status"] for row in rows] == ["done", "done", "failed (2)"] and rows[2]["data.batch_size"] == "7"
    assert float(rows[0]["val/knn_top1"]) >= float(rows[1]["val/knn_top1"])
    for row in rows[:2]:
        folder = Path("my sweep", row["job"])
        assert float(row["val/loss"]) == metrics(folder)["val/loss"] and f"{float(row['val/loss']):.4f}" in result.text
        assert "2 x cpu" in (folder / "train.log").read_text()
        events = EventAccumulator(str(folder / "tensorboard")).Reload()
        session = parse_session_start_info_plugin_data(events.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
        assert session.hparams["data.batch_size"].number_value == int(row["data.batch_size"])
        assert events.Scalars("val/loss")[-1].value == pytest.approx(float(row["val/loss"]))
    assert sorted(os.listdir()) == ["my sweep"]


@pytest.mark.slow
def test_optuna_gets_each_jobs_score():
    sweeper = [
        "hydra/sweeper=optuna",
        "hydra.sweeper.direction=maximize",
        "hydra.sweeper.n_trials=3",
        "hydra.sweeper.n_jobs=1",
    ]
    launch("train", "-m", *SIMCLR, *sweeper, "optimizer.lr=interval(0.001,0.1)", "run.dir=sweep").succeeded()
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    assert len(table("sweep")) == 3 and best["best_value"] == float(table("sweep")[0]["val/knn_top1"])


@pytest.mark.slow
def test_slurm_config_with_submitits_local_executor():
    shown = launch("train", *SIMCLR, "cluster=slurm", "--cfg", "hydra").succeeded().text
    assert "SlurmLauncher" in shown and "max_num_timeout: 100" in shown
    local = ["cluster=slurm", "hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=0"]
    launch("train", *SIMCLR, *local, "seed=0,1", "run.dir=sweep").succeeded()
    assert [row["status"] for row in table("sweep")] == ["done", "done"]


@pytest.mark.slow
def test_a_submitted_run_lies_in_its_run_dir_and_is_requeued_at_the_time_limit():
    local = ["cluster=slurm", "hydra/launcher=submitit_local", "hydra.launcher.gpus_per_node=0"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    launch("train", *SIMCLR, *local, at("SIGUSR2", batch=3), "run.dir=run", env=environment).succeeded()
    log = Path("run/train.log").read_text()
    assert "Stopped at step 3" in log and "from step 3" in log and metrics("run")


@pytest.mark.slow
def test_ranks_that_slurm_starts():
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_NAME": "test", "SLURM_NODEID": "0"}
    job |= {"SLURM_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    command = [sys.executable, "-m", "project.train", "-m", *SIMCLR, "trainer.devices=2", "run.dir=sweep"]
    tasks = [subprocess.Popen(command, env=os.environ | job | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in "01"]
    assert finished(tasks) == [0, 0]
    assert "2 x cpu" in Path("sweep/0/train.log").read_text() and len(table("sweep")) == 1


@pytest.mark.slow
def test_two_nodes_give_the_result_of_two_devices():
    rendezvous = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [
                *(sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--node-rank={node}"),
                *("-m", "project.train", *SIMCLR, "trainer.num_nodes=2", "run.dir=nodes"),
            ],
            env=os.environ | {"QUINTET_CACHE": f"cache{node}"},
        )
        for node in range(2)
    ]
    assert finished(nodes) == [0, 0]
    run_on(2, "train", *SIMCLR, "run.dir=devices").succeeded()
    torch.testing.assert_close(weights("nodes"), weights("devices"), rtol=0, atol=0)
    assert metrics("nodes") == metrics("devices") and Path("cache1/packs").exists()
