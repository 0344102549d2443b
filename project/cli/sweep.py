"""Sweeps: each job in a process of its own, and a table of the results at the end."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from project.cli.console import is_first_rank, show_messages
from project.cli.jobs import run_isolated
from project.cli.overrides import key_of
from project.data.formats.tables import write_table
from project.engine.configs import Config
from project.engine.run_folder import RunFolder
from project.errors import Stopped
from project.files import write_json
from project.signals import REQUEUE_SIGNALS, requeue

log = logging.getLogger(__name__)

_RECORD = "job.json"


def run_sweep_job(program: str, config: Config, sweep: str) -> float:
    """Run the job that Hydra is at, and return the score that a sweeper optimises: the worst there is, if it failed."""
    show_messages()
    state = HydraConfig.get()
    folder = RunFolder(state.runtime.output_dir)
    config["run"]["dir"] = str(folder.path)
    overrides = [override for override in state.overrides.task if key_of(override) != "run.dir"]
    log.info("\nJob %s: %s", state.job.num, " ".join(overrides))
    code, signal = run_isolated(program, config)
    if code - 128 in REQUEUE_SIGNALS:  # also where only another rank got it
        signal = code - 128
    if signal:
        requeue(signal)
        # The scheduler may kill all tasks when one fails, and the first must have time to requeue.
        raise Stopped(128 + signal if _is_first_task() else 0)
    metrics, selection = ({}, {}) if code else (folder.read(folder.metrics), folder.read(folder.selection))
    score = metrics.get(selection.get("monitor", ""))
    if _is_first_task():
        record = {"sweep": sweep, "job": state.job.num, "overrides": overrides, "code": code, "metrics": metrics}
        write_json(folder.path / _RECORD, record | {"score": score, "mode": selection.get("mode")})
    maximises = "max" in str(state.sweeper.get("direction", "")).lower()
    return score if score is not None else -math.inf if maximises else math.inf


def _is_first_task() -> bool:
    return is_first_rank() and os.environ.get("SLURM_NODEID", "0") == "0"


def report_sweep(folder: Path, sweep: str) -> bool:
    """Print and save the jobs of this launch, best first. Return whether all of them succeeded."""
    files = [*folder.glob(_RECORD), *folder.glob(f"*/{_RECORD}")]  # a cluster's single run lies in the folder itself
    records = (json.loads(path.read_text(encoding="utf-8")) for path in files)
    jobs = sorted((record for record in records if record["sweep"] == sweep), key=_rank)
    if not jobs:
        return True
    settings = [{key_of(o): o.partition("=")[2].strip("'") for o in job["overrides"]} for job in jobs]
    keys = list(dict.fromkeys(key for setting in settings for key in setting))
    scores = list(dict.fromkeys(name for job in jobs for name in job["metrics"]))
    header = ["job", "status", *keys, *scores]
    rows = [
        [job["job"], f"failed ({job['code']})" if job["code"] else "done"]
        + [setting.get(key, "") for key in keys]
        + [job["metrics"].get(name, "") for name in scores]
        for job, setting in zip(jobs, settings, strict=True)
    ]
    write_table(folder / "results.csv", header, rows)
    constant = {key for key in keys if len({setting.get(key) for setting in settings}) == 1}
    shown = {*header} - constant - {*scores[4:]}
    columns = [
        [f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in column]
        for column in zip(header, *rows, strict=True)
        if column[0] in shown
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    table = "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))
    log.info("\n%s\n\nAll settings and scores: %s", table, folder / "results.csv")
    return not any(job["code"] for job in jobs)


def _rank(job: dict[str, Any]) -> tuple[bool, bool, float, int]:
    score = job["score"] or 0.0
    return bool(job["code"]), job["score"] is None, -score if job["mode"] == "max" else score, job["job"]
