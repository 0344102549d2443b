"""Carrying out one training or evaluation in this process, and saying how it went."""

import logging
import os
from typing import Any

import numpy as np

from project.cli.config import published_data
from project.cli.console import imports_done
from project.cli.jobs import export_job
from project.engine.builder import Run, build_evaluation, build_run
from project.engine.callbacks.results import format_score
from project.engine.configs import Config
from project.engine.devices import limit_threads
from project.errors import UserError

log = logging.getLogger(__name__)

_HIGH_DATA_WAIT = 0.3
_SMALL_SET = 5000  # samples, below which a score is shown with its interval


def run_job(program: str, config: Config) -> None:
    imports_done()
    if config["trainer"]["limit_predict_batches"] is not None:
        raise UserError("trainer.limit_predict_batches has no effect here. Leave it out.")
    run = build_run(config) if program == "train" else build_evaluation(config, published_data)
    limit_threads(run.trainer.num_devices)
    with export_job(config):
        if program == "train":
            run.trainer.fit(run.model, run.data)
        else:
            run.trainer.validate(run.model, run.data, verbose=False)
    if run.trainer.is_global_zero:
        _summarise(run, trained=program == "train")


def _summarise(run: Run, trained: bool) -> None:
    folder = run.trainer.folder
    metrics, best = folder.read(folder.metrics), folder.read(folder.selection)
    if not trained:
        lines = _score_lines(results := run.model.results(), "")
    elif "scores" in best and folder.best.exists():
        lines = _score_lines(results := best, f"best.ckpt, from step {best['step']:,}")
        lines += _score_lines(best.get("test", {}), "The same checkpoint on the test split")
    else:  # best.ckpt was not saved, or 0.1.0 chose it
        scores = {
            name: value
            for name, value in metrics.items()
            if name not in ("train/data_wait", "train/samples_per_second")
        }
        lines = _score_lines(results := {"scores": scores}, "The last validation")
        if folder.best.exists() and best:
            lines += ["", f"best.ckpt is from step {best['step']:,}, with {best['monitor']} {best['score']:.4f}."]
    lines.append("")
    if (waiting := metrics.get("train/data_wait")) is not None:
        rate = metrics["train/samples_per_second"]
        lines.append(f"Trained on {rate:,.1f} samples a second. Waiting for data took {waiting:.0%} of the time.")
        if waiting > _HIGH_DATA_WAIT and getattr(run.data, "pack_size", 0) is None:
            size = 2 * np.max(run.data.image_size)
            lines.append(f"If the images are large, data.pack_size={size} shrinks them once.")
    names = sorted(name for name in os.listdir(folder.path) if name[0] != ".")
    lines.append(f"Files: {folder.shown(folder.path)} ({', '.join(names)})")
    if folder.best.exists() and run.model.outputs:
        arguments = f"{folder.shown(folder.best)} {run.model.predict_example} --output result{run.model.outputs[0]}"
        lines.append(f"Predict: python -m project.predict {arguments}")
    if verdict := _verdict(results, run.model.baseline_advice):
        log.warning(verdict)
    log.info("\n".join(lines))


def _score_lines(results: dict[str, Any], title: str) -> list[str]:
    if not (scores := results.get("scores")):
        return []
    lines, width = ["", f"{title}:"] if title else [""], max(map(len, scores))
    for name, value in scores.items():
        lines.append(f"  {name:{width}}  {format_score(value)}")
        if name == results.get("monitor") and results["interval"] and results["samples"] < _SMALL_SET:
            low, high = map(format_score, results["interval"])
            lines[-1] += f"  (95% interval {low} to {high}, from {results['samples']:,} samples)"
    return lines


def _verdict(results: dict[str, Any], advice: str) -> str | None:
    """What to say of a score that does not beat its baseline."""
    if results.get("baseline") not in results["scores"]:
        return None
    score, baseline = (results["scores"][results[key]] for key in ("monitor", "baseline"))
    if score > baseline if results["mode"] == "max" else score < baseline:
        return None
    return (
        f"This model is no better than a trivial method: {results['monitor']} is {format_score(score)}, and "
        f"{results['baseline']} is {format_score(baseline)}. {advice}"
    )
