"""Carrying out one training or evaluation in this process, and saying how it went."""

import logging
import os

import numpy as np

from project.cli.config import published_data
from project.cli.console import quieten_libraries
from project.cli.jobs import export_job
from project.engine.builder import Run, build_evaluation, build_run
from project.engine.callbacks.results import format_score
from project.engine.configs import Config
from project.engine.devices import limit_threads
from project.errors import UserError

log = logging.getLogger(__name__)

_HIGH_DATA_WAIT = 0.3


def run_job(program: str, config: Config) -> None:
    quieten_libraries()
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
        log.info("\n".join(_summary(run)))


def _summary(run: Run) -> list[str]:
    folder = run.trainer.folder
    metrics = folder.read(folder.metrics)
    width = max(map(len, metrics), default=0)
    lines = [
        "",
        *(f"  {key:{width}}  {format_score(value)}" for key, value in metrics.items() if "data_wait" not in key),
        "",
    ]
    if (waiting := metrics.get("train/data_wait")) is not None:
        lines.append(f"Waiting for data took {waiting:.0%} of the training time.")
        if waiting > _HIGH_DATA_WAIT and getattr(run.data, "pack_size", 0) is None:
            lines.append(
                f"If the images are large, data.pack_size={2 * np.max(run.data.image_size)} shrinks them once."
            )
    lines.append(
        f"Files: {folder.shown(folder.path)} ({', '.join(sorted(n for n in os.listdir(folder.path) if n[0] != '.'))})"
    )
    if folder.best.exists() and run.model.outputs:
        arguments = f"{folder.shown(folder.best)} {run.model.predict_example} --output result{run.model.outputs[0]}"
        lines.append(f"Predict: python -m project.predict {arguments}")
    return lines
