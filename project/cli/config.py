"""Composing a run's configuration with Hydra, alike for the command line and for Python.

The YAML files hold only what differs from the constructors' defaults. Those are filled in last, since reading them
imports torch, and a mistyped task should not have to wait for that.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from project.cli.overrides import key_of, literal_path, prepare_overrides
from project.engine.configs import CONF, Config, flattened, task_targets
from project.errors import UserError, suggest
from project.files import PathLike

# Hydra would want a `+` before each key that no YAML file has. These sections' keys are checked by their constructors.
_OPEN_SECTIONS = ("model", "data", "optimizer", "schedule", "trainer", "run", "logger", "callbacks", "metrics")
ConfigStore.instance().store(
    "open_sections", DictConfig({name: DictConfig({}, flags={"struct": False}) for name in _OPEN_SECTIONS})
)


def compose(program: str, overrides: Sequence[str], config_dir: PathLike | None = None) -> Config:
    """The configuration that `python -m project.<program> *overrides` runs."""
    overrides = prepare_overrides(program, overrides)
    if config_dir is not None:
        refuse_shadowed(Path(config_dir))
        overrides.append(f"hydra.searchpath=[{literal_path(f'file://{Path(config_dir).absolute()}')}]")
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with explained(overrides), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return _compose(program, overrides)
    finally:
        GlobalHydra.instance().hydra = outer


def published_data(task: str) -> Config:
    """The data settings for a checkpoint that has none: those of the task's `original` recipe."""
    recipe = f"recipe={task}/original" if (CONF / f"recipe/{task}/original.yaml").exists() else f"task={task}"
    return compose("evaluate", [recipe, "data.root=."])["data"]


def complete(
    program: str, composed: DictConfig, choices: Mapping[str, Any], overrides: Sequence[str], run_dir: str | None = None
) -> Config:
    """Settle the task and recipe of what Hydra has composed, add the defaults, and return plain values."""
    task, recipe = choices.get("task"), choices.get("recipe")
    for group, choice in (("task", task), ("recipe", recipe)):
        if group in composed:
            raise UserError(f"The file of {group}={choice} must have `# @package _global_` as its first line. Add it.")
    if composed.get("checkpoint"):
        config = _with_defaults(composed)
        if not {"seed", "data.seed"} & {*map(key_of, overrides)}:
            del config["data"]["seed"]
        return config | {"task": config.pop("expected_task", None), "recipe": None}
    if task is None:
        first = "Give checkpoint=FILE, or" if program == "evaluate" else "Choose"
        raise UserError(f"{first} a task, as in task=simclr. There are: {', '.join(task_targets())}.")
    if recipe and "/" in recipe and recipe.partition("/")[0] != task:
        raise UserError(
            f"recipe={recipe} is not a recipe of task={task}. Leave out task=, or choose one of its recipes."
        )
    # A task that generates data by default has no need of a demo recipe.
    generates = composed.data.get("demo") and "data.demo" not in map(key_of, overrides)
    if recipe is None and composed.data.get("root") is None and not generates:
        return _compose(program, [*(o for o in overrides if key_of(o) != "recipe"), f"recipe={task}/demo"], run_dir)
    from project.engine.builder import choose_recipe, suggest_settings
    from project.engine.recipes import inherited_settings, stored_config

    keys, training = list(dict.fromkeys(map(key_of, overrides))), program == "train"
    config = {"task": task, "recipe": recipe} | _with_defaults(composed) | {"given": keys}
    stored = stored_config(run_dir or config["run"]["dir"]) if training else None
    if stored and stored["task"] != task:
        stored = None
    if training and recipe is None:
        chosen, reason = (stored["recipe"], "") if stored else choose_recipe(config, keys)
        if chosen is not None:
            return _compose(program, [*overrides, f"recipe={chosen}"], run_dir) | {"recipe_reason": reason}
    given = flattened(OmegaConf.to_container(_without_hydra(composed)))  # type: ignore[arg-type]
    given = {key: value for key, value in given.items() if value is not None or key in keys}
    if stored and stored["recipe"] == recipe:  # a run resumes as it began
        is_built_in = task in task_targets() and (recipe is None or (CONF / f"recipe/{recipe}.yaml").exists())
        chosen_before = inherited_settings(stored, keys if is_built_in else given)
        return _updated(config, chosen_before) | {"given": list(dict.fromkeys([*stored.get("given", ()), *keys]))}
    return _updated(config, suggest_settings(config, given, training))


def _updated(config: Config, settings: Mapping[str, Any]) -> Config:
    for key, value in settings.items():
        section, _, name = key.partition(".")
        config[section][name] = value
    return config


def _without_hydra(composed: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])


def _compose(program: str, overrides: Sequence[str], run_dir: str | None = None) -> Config:
    composed = hydra.compose(program, list(overrides), return_hydra_config=True)
    return complete(program, composed, composed.hydra.runtime.choices, overrides, run_dir)


def _with_defaults(composed: DictConfig) -> Config:
    from project.engine.builder import default_settings

    given = _without_hydra(composed)
    defaults: Any = {"seed": None} | default_settings(given.model.get("_target_"), given.data.get("_target_"))
    merged = OmegaConf.merge(defaults, OmegaConf.to_container(given))  # type: ignore[arg-type]
    return OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


def refuse_shadowed(folder: Path) -> None:
    for path in folder.rglob("*.yaml"):
        if (CONF / path.relative_to(folder)).exists():
            raise UserError(f"{path} has the name of a built-in config, which Hydra would use in its place. Rename it.")


@contextmanager
def explained(overrides: Sequence[str]) -> Iterator[None]:
    """Turn Hydra's errors into messages that name the key and the cure."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = error.options or [
            str(p.relative_to(CONF / "recipe"))[:-5] for p in sorted(CONF.glob("recipe/*/*.yaml"))
        ]
        if not group or not (error.options or group.startswith("recipe")):
            raise UserError(str(error).partition("\n\nConfig search path")[0]) from error
        raise UserError(
            f"There is no {group}/{name}.{suggest(name, options)} There are: {', '.join(options)}."
        ) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if unknown := re.match(r"Could not override '(.+?)'", str(error)):
            raise UserError(_unknown_key(unknown[1], overrides)) from error
        raise UserError(str(error).strip() or str(error.__cause__)) from error


def _unknown_key(key: str, overrides: Sequence[str]) -> str:
    known = ["task", "recipe"]
    choices = [override.partition("=")[2] for override in overrides if key_of(override) in ("task", "recipe")]
    if choices and (task := re.split("[/,]", choices[0])[0]) in task_targets():
        known += flattened(compose("evaluate", [f"task={task}", "data.root=."]))
    same_end = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f" Did you mean {same_end[0]}?" if same_end else suggest(key, known)
    return f"{key} is not a setting.{hint} Add --help to the command to list them all."
