"""Composing a run's configuration with Hydra, alike for the command line and for Python. No torch is imported here."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from project.errors import UserError, suggest
from project.files import PathLike

Config = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout
_PATH_KEY = re.compile(r"(^|[._])(root|dir|checkpoint|weights|file|folder|path)$")


def task_targets() -> dict[str, str]:
    """Each built-in task's name, and the path of its module's class."""
    return {
        path.stem: yaml.safe_load(path.read_text())["model"]["_target_"] for path in sorted(CONF.glob("task/*.yaml"))
    }


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def prepare_overrides(program: str, overrides: Sequence[str], sweep: bool = False) -> list[str]:
    """Quote what Hydra's grammar would misread, and let a checkpoint's keys be set without a `+`."""
    prepared = [_with_quotes(override, sweep) for override in overrides]
    if program == "evaluate" and "checkpoint" in map(key_of, prepared):
        if "recipe" in map(key_of, prepared):
            raise UserError("A checkpoint carries its own settings. Leave out recipe=.")
        prepared = [re.sub(r"^task=", "+expected_task=", override) for override in prepared]
        prepared = [re.sub(r"^\+*(?=(data|model)\.)", "++", override) for override in prepared]
    return prepared


def _with_quotes(override: str, sweep: bool) -> str:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise UserError(f"Settings are written key=value, and {override!r} has no `=`. Quote a path that has spaces.")
    if not value or value == "null" or value[0] in "'\"" or (sweep and re.fullmatch(r"\w+\(.*\)", value)):
        return override
    if not _PATH_KEY.search(key) and (value[0] in "[{" or _parses(override, sweep)):
        return override
    parts = value.split(",") if sweep else [value]
    return f"{key}={','.join(part if part == 'null' else quoted(part) for part in parts)}"


def _parses(override: str, sweep: bool) -> bool:
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    # Outside a sweep, a comma in a path is part of the path. In `a=1,2` it is a forgotten -m, which Hydra reports.
    return sweep or not (parsed.is_sweep_override() and "/" in override.partition("=")[2])


def sweeps(override: str) -> bool:
    """Whether a prepared override gives several values."""
    with explained([override]):
        return OverridesParser.create().parse_override(override).is_sweep_override()


def compose(program: str, overrides: Sequence[str], config_dir: PathLike | None = None) -> Config:
    """The configuration that `python -m project.<program> *overrides` runs."""
    overrides = prepare_overrides(program, overrides)
    if config_dir is not None:
        refuse_shadowed(Path(config_dir))
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{Path(config_dir).absolute()}')}]")
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with explained(overrides), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return resolve(program, overrides)
    finally:
        GlobalHydra.instance().hydra = outer


def resolve(program: str, overrides: Sequence[str]) -> Config:
    """Compose with the Hydra that is running, settle the task and recipe, and return plain values."""
    composed = hydra.compose(program, list(overrides), return_hydra_config=True)
    task, recipe = (composed.hydra.runtime.choices.get(group) for group in ("task", "recipe"))
    OmegaConf.set_struct(composed, False)
    del composed["hydra"]
    config = _plain(composed)
    if misplaced := [f"{group}={choice}" for group, choice in (("task", task), ("recipe", recipe)) if group in config]:
        raise UserError(f"The file of {misplaced[0]} must have `# @package _global_` as its first line. Add it.")
    if config.get("checkpoint"):
        given = {key_of(override).replace("seed", "data.seed", key_of(override) == "seed") for override in overrides}
        for section in ("data", "model"):
            config[section] = {key: value for key, value in config[section].items() if f"{section}.{key}" in given}
        return config | {"task": config.pop("expected_task", None), "recipe": None}
    if task is None:
        first = "Give checkpoint=FILE, or" if program == "evaluate" else "Choose"
        raise UserError(f"{first} a task, as in task=simclr. There are: {', '.join(task_targets())}.")
    if recipe and "/" in recipe and recipe.partition("/")[0] != task:
        raise UserError(
            f"recipe={recipe} is not a recipe of task={task}. Leave out task=, or choose one of its recipes."
        )
    # A task that generates data by default has no need of a demo recipe.
    generates = config["data"]["demo"] and "data.demo" not in map(key_of, overrides)
    if recipe is None and config["data"]["root"] is None and not generates:
        return resolve(program, [*(o for o in overrides if key_of(o) != "recipe"), f"recipe={task}/demo"])
    return {"task": task, "recipe": recipe} | config


def _plain(config: DictConfig) -> Config:
    return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]


def flattened(config: Config, prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat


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
    choices = [override.partition(",")[0] for override in overrides if key_of(override) in ("task", "recipe")]
    if not choices and key.startswith(("data.", "model.")):
        return f"{key} needs a task: add one, as in task=simclr. There are: {', '.join(task_targets())}."
    files = [CONF / "train.yaml", CONF / "trainer/default.yaml"]
    files += [CONF / f"task/{choice.partition('=')[2].partition('/')[0]}.yaml" for choice in choices]
    known = ["task", "recipe"]
    for file in filter(Path.exists, files):
        known += flattened(yaml.safe_load(file.read_text()), "trainer." if file.parent.name == "trainer" else "")
    same_end = [name for name in known if name.endswith(f".{key.rpartition('.')[2]}")]
    hint = f" Did you mean {same_end[0]}?" if same_end else suggest(key, known)
    return f"{key} is not a setting.{hint} Add --help to the command to list them all."
