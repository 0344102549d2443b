"""From a configuration to a model, its data and a trainer."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_only

from project.data.split_record import SplitRecord
from project.data.store.cache import digest
from project.engine.arguments import construct, constructor_defaults, locate, to_builtin
from project.engine.checkpoint.extra_state import EXTRA_STATE, decode_extra_state
from project.engine.checkpoint.files import read_checkpoint
from project.engine.checkpoint.loading import names_task, restore_task, task_class
from project.engine.checkpoint.migrations import ENTRY
from project.engine.compile import Compiler
from project.engine.configs import Config, flattened
from project.engine.datamodule import DataModule
from project.engine.devices import device_type
from project.engine.optim.optimizer import OptimizerSettings
from project.engine.optim.schedule import Schedule
from project.engine.recipes import Situation
from project.engine.run_folder import RunFolder
from project.engine.task import Task
from project.engine.trainer import RunSettings, RunTrainer, instantiate
from project.errors import UserError
from project.files import absolute

log = logging.getLogger(__name__)


class Run(NamedTuple):
    model: Any
    data: Any
    trainer: RunTrainer


def default_settings(model_target: str | None, data_target: str | None) -> Config:
    """Every key's default. Each stands in one place, the constructor that takes it."""
    defaults = {"run": constructor_defaults(RunSettings), "trainer": constructor_defaults(Trainer)}
    if model_target is None or data_target is None:
        return defaults
    task, data = locate(model_target, Task), locate(data_target, DataModule)
    model = {key: value for key, value in constructor_defaults(task).items() if key not in ("optimizer", "schedule")}
    return {
        "model": {"_target_": model_target} | model,
        "data": {"_target_": data_target} | constructor_defaults(data),
        "optimizer": constructor_defaults(OptimizerSettings) | to_builtin(task.default_optimizer),
        "schedule": constructor_defaults(Schedule) | to_builtin(task.default_schedule),
    } | defaults


def choose_recipe(config: Config, given: Iterable[str]) -> tuple[str | None, str]:
    """The recipe for a run that names none, and a line that says why. `given` are the keys that the user has set."""
    settings = flattened(config) | {"optimizer": config["optimizer"]["name"]}
    chosen = {key: value for name in given for key, value in settings.items() if f"{key}.".startswith(f"{name}.")}
    situation = _situation(config, chosen, training=True)
    choice = locate(config["model"]["_target_"], Task).choose_recipe(situation) if situation.root.exists() else None
    if choice is None:
        return None, ""
    other = f"To choose another, add one such as recipe={choice.alternative}."
    return choice.recipe, f"Using recipe={choice.recipe}, because {choice.reason}. {other}"


def suggest_settings(config: Config, given: dict[str, Any], training: bool) -> dict[str, Any]:
    """The task's values for keys that neither the user nor the recipe has set."""
    suggested = locate(config["model"]["_target_"], Task).suggest_settings(_situation(config, given, training))
    return {key: value for key, value in suggested.items() if key not in given}


def _situation(config: Config, given: dict[str, Any], training: bool) -> Situation:
    root, device = Path(str(config["data"]["root"])).expanduser(), device_type(config["trainer"]["accelerator"])
    return Situation(root, device, given, flattened(config), training)


def build_run(config: Config) -> Run:
    """Build a training run. The data is read here, before any rank is launched, so that a mistake is reported once."""
    reason = config.pop("recipe_reason", "")
    with _trainer_for(config, "") as trainer:
        if reason:
            log.info(reason)
        folder = trainer.folder
        model, data = _model(config), _data(config["data"], trainer)
        config["data"]["root"] = data.arguments["root"]
        stored = None
        if folder.last.exists():
            stored, model.split_record = _stored_run(folder, config, type(data))
        data.honour(model.split_record if stored else model.known_split())
        data.setup("fit")
        batch = data.global_batch(trainer.world_size)
        torch.manual_seed(config["seed"])
        if stored:
            _check_resumable(stored, model.split_record, data, trainer)
            model.create(stored["facts"])
        model.prepare(data, training=not stored)  # a resumed run keeps its facts
        data.follow(model.facts)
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


def build_evaluation(config: Config, published_data: Callable[[str], Config]) -> Run:
    """Build an evaluation, of a checkpoint with its own data settings or of a task's initial weights.

    `published_data` gives a task's data settings for a checkpoint that has none, as a converted one.
    """
    model = _restore(config, published_data) if config["checkpoint"] else None
    with _trainer_for(config, "-evaluate") as trainer:
        if model is None and config["model"].get("weights") is None:
            raise UserError("There are no weights to evaluate. Give checkpoint=FILE or model.weights=pretrained.")
        model, data = model or _model(config), _data(config["data"], trainer)
        data.model_facts = model.facts
        data.honour(model.known_split())
        data.setup("validate")
        torch.manual_seed(config["seed"])
        model.prepare(data, training=False)
        data.follow(model.facts)
    return Run(model, data, trainer)


def _restore(config: Config, published_data: Callable[[str], Config]) -> Task:
    """Load the checkpoint, and fill the data settings that `config` leaves open from it."""
    if names_task(config["checkpoint"]):
        return _untrained(config, published_data)
    checkpoint = read_checkpoint(config["checkpoint"])
    task, data = checkpoint[ENTRY]["task"], checkpoint[ENTRY]["data"]
    if config["task"] not in (None, task):
        raise UserError(f"{config['checkpoint']} is a checkpoint of {task}, not of {config['task']}. Leave out task=.")
    model = restore_task(checkpoint, config["checkpoint"], config["model"])
    model.metrics |= instantiate(config["metrics"], "metrics")
    if data is None:
        inherited: Config = published_data(task) | {"root": None}
        if size := model.facts.get("image_size"):
            inherited["image_size"] = size
    else:
        inherited = {"root": None} | data["arguments"] | {"_target_": data["class"], "workers": None, "cache_gb": None}
    if "root" in config["data"] and absolute(config["data"]["root"] or "") != inherited["root"]:
        kind = locate(inherited["_target_"], DataModule)
        inherited |= {key: constructor_defaults(kind)[key] for key in kind.of_root if inherited.get(key) is not None}
    if config["trainer"]["precision"] == "auto" and checkpoint[ENTRY]["config"]:
        config["trainer"]["precision"] = checkpoint[ENTRY]["config"]["trainer"]["precision"]
    config.update(task=task, data=inherited | config["data"], model=to_builtin(model.hparams))
    return model


def _untrained(config: Config, published_data: Callable[[str], Config]) -> Task:
    """The model that a task has without training, with the data settings that it predicts with."""
    task = config["checkpoint"]
    if config["task"] not in (None, task):
        raise UserError(f"checkpoint={task} is not a model of {config['task']}. Leave out task=.")
    model, target = task_class(task).untrained(**config["model"]), published_data(task)["_target_"]
    model.metrics |= instantiate(config["metrics"], "metrics")
    data = constructor_defaults(locate(target, DataModule))
    data |= {key: model.facts[key] for key in data.keys() & model.facts.keys()} | {"_target_": target}
    config.update(task=task, data=data | config["data"], model=to_builtin(model.hparams))
    return model


def _model(config: Config) -> Task:
    arguments = config["model"] | {"optimizer": config["optimizer"], "schedule": config["schedule"]}
    model = construct(locate(arguments.pop("_target_"), Task), arguments, "model")
    model.metrics |= instantiate(config["metrics"], "metrics")
    return model


def _data(settings: Config, trainer: RunTrainer) -> DataModule:
    arguments = dict(settings)
    data = construct(locate(arguments.pop("_target_"), DataModule), arguments, "data")
    data.trainer = trainer
    return data


def _stored_run(folder: RunFolder, config: Config, data_class: type[DataModule]) -> tuple[dict[str, Any], SplitRecord]:
    """The entry and the split record of the folder's last checkpoint, which `config` must continue."""
    checkpoint = read_checkpoint(folder.last)
    stored = checkpoint[ENTRY]
    # Data may move. Whether it is the same data shows once it has been read.
    roots = ((stored["config"] or config)["data"]["root"], config["data"]["root"])
    moved = None not in roots and roots[0] != roots[1]
    folder.check_continues(stored["config"], config, [f"data.{key}" for key in ("root", *data_class.of_root) if moved])
    return stored, decode_extra_state(checkpoint["state_dict"][EXTRA_STATE])[1]


def _check_resumable(stored: dict[str, Any], record: SplitRecord, data: DataModule, trainer: RunTrainer) -> None:
    folder, position, old_root = trainer.folder, stored["position"], stored["data"]["arguments"]["root"]
    if old_root != data.arguments["root"]:
        if data.split_record and record.trained.size:
            same = data.split_record.trained.size < 1.5 * record.trained.size
        else:
            same = not os.path.exists(old_root)
        if not same:
            raise UserError(
                f"The run in {folder.path} was trained on {old_root}, and data.root holds other data. "
                f"Choose a new run.dir, and add model.weights={folder.shown(folder.last)}."
            )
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
    config["run"]["dir"] = absolute(str(config["run"]["dir"]))
    buffer = BufferingHandler(10**6)
    logging.getLogger("project").addHandler(buffer)
    try:
        trainer = RunTrainer(config, construct(RunSettings, config["run"], "run"))
        if trainer.is_global_zero:
            trainer.folder.check_writable(config)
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
