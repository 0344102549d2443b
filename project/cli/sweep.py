"""Sweeps: each job in a process of its own, and a table of the results at the end."""

import json
import logging
import math
import os
import statistics
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from project.cli.console import is_first_rank, show_messages
from project.cli.jobs import run_isolated
from project.cli.overrides import key_of
from project.data.formats.tables import write_table
from project.engine.configs import Config
from project.engine.run_folder import RunFolder
from project.errors import Stopped, UserError
from project.files import write_json
from project.signals import REQUEUE_SIGNALS, requeue

log = logging.getLogger(__name__)

_RECORD, _RESULTS, _SUMMARY = "job.json", "results.csv", "summary.csv"
_REPEATS = ("seed", "data.seed", "data.fold")  # jobs that differ only in these are repeats of one experiment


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


def check_sweep_folder(folder: Path) -> None:
    """Refuse a folder with a file of the user's where the sweep would write one."""
    earlier_sweep = any(folder.glob(_RECORD)) or any(folder.glob(f"*/{_RECORD}"))
    for name, start in ((_RESULTS, b"job,status,"), (_SUMMARY, b"jobs,")):
        if (folder / name).exists() and not (earlier_sweep and (folder / name).read_bytes().startswith(start)):
            raise UserError(f"{folder} has a {name} that no sweep wrote. Choose another run.dir.")


def report_sweep(folder: Path, sweep: str) -> bool:
    """Print and save the jobs of this launch, best first. Return whether all of them succeeded."""
    files = [*folder.glob(_RECORD), *folder.glob(f"*/{_RECORD}")]  # a cluster's single run lies in the folder itself
    records = (json.loads(path.read_text(encoding="utf-8")) for path in files)
    jobs = sorted((record for record in records if record["sweep"] == sweep), key=_rank)
    if not jobs or (folder / _RECORD).exists():  # a cluster's single run has its scores in its own files
        return not any(job["code"] for job in jobs)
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
    write_table(folder / _RESULTS, header, rows)
    constant = {key for key in keys if len({setting.get(key) for setting in settings}) == 1}
    shown = {*header} - constant - {*scores[4:]}
    log.info("\n%s", _aligned([header, *rows], shown))
    _summarise_repeats(folder, jobs, settings, [key for key in keys if key not in constant], scores)
    log.info("\nAll settings and scores: %s", folder / _RESULTS)
    return not any(job["code"] for job in jobs)


def _summarise_repeats(
    folder: Path, jobs: list[dict[str, Any]], settings: list[dict[str, str]], varied: list[str], scores: list[str]
) -> None:
    """Print and save each score's mean and standard deviation over folds and seeds."""
    keys, groups = [key for key in varied if key not in _REPEATS], {}  # type: ignore[var-annotated]
    if keys == varied:
        return
    for job, setting in zip(jobs, settings, strict=True):
        if not job["code"]:
            groups.setdefault(tuple(setting.get(key, "") for key in keys), []).append(job["metrics"])
    saved, printed = [], []
    for values, results in groups.items():
        columns = ([result[name] for result in results if math.isfinite(result.get(name, math.nan))] for name in scores)
        moments = [
            (statistics.fmean(c) if c else math.nan, statistics.stdev(c) if c[1:] else math.nan) for c in columns
        ]
        saved.append([len(results), *values, *(value for pair in moments for value in pair)])
        printed.append([len(results), *values, *(f"{mean:.4f} ± {deviation:.4f}" for mean, deviation in moments)])
    write_table(folder / _SUMMARY, ["jobs", *keys, *(f"{n} {end}" for n in scores for end in ("mean", "sd"))], saved)
    table = _aligned([["jobs", *keys, *scores], *printed], {"jobs", *keys, *scores[:2]})
    log.info("\nMean and standard deviation over %s:\n%s", " and ".join(k for k in varied if k in _REPEATS), table)


def _aligned(rows: list[list[Any]], shown: set[str]) -> str:
    """The columns of a table whose header is among `shown`, as text."""
    columns = [
        [f"{cell:.4f}" if isinstance(cell, float) else str(cell) for cell in column]
        for column in zip(*rows, strict=True)
        if column[0] in shown
    ]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def _rank(job: dict[str, Any]) -> tuple[bool, bool, float, int]:
    score = job["score"] or 0.0
    return bool(job["code"]), job["score"] is None, -score if job["mode"] == "max" else score, job["job"]
