"""From a configuration to a model, its data and a trainer."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from project.data.cache import digest
from project.engine.arguments import construct, locate
from project.engine.checkpoint import ENTRY, read_checkpoint
from project.engine.compiling import Compiler
from project.engine.config import CONF, Config, compose
from project.engine.console import quieten_libraries, show_messages
from project.engine.datamodule import DataModule
from project.engine.devices import SyncNorms
from project.engine.loading import restore_task
from project.engine.task import Task
from project.engine.trainer import RunSettings, RunTrainer
from project.errors import UserError
from project.files import absolute

log = logging.getLogger(__name__)


class Run(NamedTuple):
    model: Any
    data: Any
    trainer: RunTrainer


def build_run(config: Config) -> Run:
    """Build a training run. The data is read here, before any rank is launched, so that a mistake is reported once."""
    with _trainer_for(config, "") as trainer:
        folder = trainer.folder
        model, data = _model(config), _data(config["data"], trainer)
        config["data"]["root"] = data.arguments["root"]
        stored = read_checkpoint(folder.last)[ENTRY] if folder.last.exists() else None
        if stored:
            folder.check_continues(stored["config"], config)
        data.setup("fit")
        batch = data.global_batch(trainer.world_size)
        if config["trainer"]["sync_batchnorm"] == "auto" and batch < model.sync_norms_below * trainer.world_size:
            trainer.strategy._layer_sync = SyncNorms()  # type: ignore[attr-defined]
        torch.manual_seed(config["seed"])
        if stored:
            _check_resumable(stored, data, trainer)
            model.create(stored["facts"])
        model.prepare(data)
        model.config, model.compiler = config, Compiler(trainer.run_settings.compile)
        log.info(
            f"{model.name}: {len(data.training):,} training and {len(data.validation or ()):,} validation samples, "
            f"batch {batch}, {sum(p.numel() for p in model.net.parameters()) / 1e6:.2f}M parameters, "
            f"{trainer.world_size} x {trainer.strategy.root_device.type}, {trainer.precision}."
        )
        if not data.validation:
            log.warning("Nothing is held out, so there will be no scores, and best.ckpt will be the last checkpoint.")
        if stored:
            log.info(f"Resuming {folder.shown(folder.path)} from step {stored['position']['step']:,}.")
        elif advice := model.advice():
            log.info(advice)
    return Run(model, data, trainer)


def build_evaluation(config: Config) -> Run:
    """Build an evaluation, of a checkpoint with its own data settings or of a task's initial weights."""
    model = _restore(config) if config["checkpoint"] else None
    with _trainer_for(config, "-evaluate") as trainer:
        if trainer.folder.checkpoints.exists():
            raise UserError(
                f"{trainer.folder.path} holds a training run, whose scores would be lost. Use another run.dir."
            )
        if model is None and config["model"]["weights"] is None:
            raise UserError("There are no weights to evaluate. Give checkpoint=FILE or model.weights=pretrained.")
        model, data = model or _model(config), _data(config["data"], trainer)
        data.setup("validate")
        torch.manual_seed(config["seed"])
        model.prepare(data)
    return Run(model, data, trainer)


def _restore(config: Config) -> Task:
    """Load the checkpoint, and fill the data settings that `config` leaves open from it."""
    checkpoint = read_checkpoint(config["checkpoint"])
    task, data = checkpoint[ENTRY]["task"], checkpoint[ENTRY]["data"]
    if config["task"] not in (None, task):
        raise UserError(f"{config['checkpoint']} is a checkpoint of {task}, not of {config['task']}. Leave out task=.")
    model = restore_task(checkpoint, config["checkpoint"], config["model"])
    if data is None:  # converted, so never trained here
        recipe = f"recipe={task}/original" if (CONF / f"recipe/{task}/original.yaml").exists() else f"task={task}"
        inherited = compose("train", [recipe, "data.root=."])["data"] | {"root": None}
    else:
        inherited = data["arguments"] | {"_target_": data["class"], "workers": None, "cache_gb": None}
    if "root" in config["data"] and os.path.abspath(config["data"]["root"] or "") != inherited["root"]:
        inherited |= dict.fromkeys(locate(inherited["_target_"], DataModule).of_root)
    config.update(task=task, data=inherited | config["data"], model=model.arguments)
    return model


def _model(config: Config) -> Task:
    arguments = config["model"] | {"optimizer": config["optimizer"], "schedule": config["schedule"]}
    return construct(locate(arguments.pop("_target_"), Task), arguments, "model")


def _data(settings: Config, trainer: RunTrainer) -> DataModule:
    arguments = dict(settings)
    data = construct(locate(arguments.pop("_target_"), DataModule), arguments, "data")
    data.trainer = trainer
    return data


def _check_resumable(stored: dict[str, Any], data: DataModule, trainer: RunTrainer) -> None:
    folder, position = trainer.folder, stored["position"]
    if stored["data"]["size"] != len(data.training):
        raise UserError(
            f"The run in {folder.path} had {stored['data']['size']:,} training samples, and now there are "
            f"{len(data.training):,}. Choose a new run.dir, and add model.weights={folder.shown(folder.last)}."
        )
    if 0 <= (trainer.max_epochs or -1) <= position["epoch"] or 0 <= trainer.max_steps < position["step"]:
        raise UserError(
            f"The run in {folder.path} is at epoch {position['epoch'] + 1}, step {position['step']:,}, which is past "
            "trainer.max_epochs or trainer.max_steps. Raise that, or choose a new run.dir."
        )


@contextmanager
def _trainer_for(config: Config, suffix: str) -> Iterator[RunTrainer]:
    """Yield the trainer, and keep what is logged meanwhile for its folder, which stays empty until the run starts."""
    show_messages()
    quieten_libraries()
    if not isinstance(config["seed"], int) or config["seed"] < 0:
        raise UserError(f"seed={config['seed']} does not fit. It should be a whole number from 0.")
    reserved = None
    if config["run"]["dir"] is None and SLURMEnvironment.detect() and not suffix:
        # All tasks of the job, and the job once it is requeued, must arrive at the same folder.
        config["run"]["dir"] = f"runs/{config['task']}/slurm_{os.environ.get('SLURM_JOB_ID')}_{digest(config)[:6]}"
    elif config["run"]["dir"] is None:
        stem = f"runs/{config['task']}/{time.strftime('%Y-%m-%d_%H-%M-%S')}{suffix}"
        reserved = _reserve(stem) if rank_zero_only.rank == 0 else None  # type: ignore[attr-defined]
        config["run"]["dir"] = reserved or stem
    config["run"]["dir"] = absolute(config["run"]["dir"])
    buffer = BufferingHandler(10**6)
    logging.getLogger("project").addHandler(buffer)
    try:
        trainer = RunTrainer(config, construct(RunSettings, config["run"], "run"))
        trainer.earlier_messages = buffer.buffer
        yield trainer
    except BaseException:
        if reserved:
            with suppress(OSError):
                os.removedirs(reserved)
        raise
    finally:
        logging.getLogger("project").removeHandler(buffer)


def _reserve(stem: str) -> str:
    """Make a new, empty folder, so that runs started in the same second each get their own."""
    name, number = stem, 1
    while True:
        try:
            os.makedirs(name)
            return name
        except FileExistsError:
            number += 1
            name = f"{stem}-{number}"
