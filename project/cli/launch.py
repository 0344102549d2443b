"""The command line of the Hydra programs."""

import argparse
import inspect
import logging
import os
import sys
import time
import uuid
from pathlib import Path

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from project.cli import console
from project.cli.config import complete, compose, explained, refuse_shadowed
from project.cli.flags import peek
from project.cli.jobs import inherited_job
from project.cli.overrides import key_of, literal_path, prepare_overrides, sweeps
from project.cli.sweep import check_sweep_folder, report_sweep, run_sweep_job
from project.engine.configs import CONF, Config

log = logging.getLogger(__name__)

_FLAGS_WITH_VALUES = ("--cfg", "-c", "--package", "-p", "--config-path", "-cp", "--config-name", "-cn", "--info", "-i")


def launch(program: str) -> None:
    with console.program():
        config = inherited_job() or _from_command_line(program)
        if config is None:
            return
        if config["data"].get("demo") and config["data"]["root"] is None:
            log.info("This is a demo on generated scenes. To use your own data, add data.root=FOLDER.")
        from project.cli.run import run_job

        run_job(program, config)


def _from_command_line(program: str) -> Config | None:
    """Return a single run's configuration. A sweep, or a request such as --help, is served here."""
    flags, given, sweep = _split(sys.argv[1:])
    wants_help, chosen = bool({"--help", "-h"} & {*flags}), bool({"task", "recipe"} & {*map(key_of, given)})
    if chosen and not sweep and (wants_help or (peek("--cfg", "-c") == "job" and not peek("--package", "-p"))):
        _show_settings(compose(program, given, peek("--config-dir", "-cd")), wants_help)
        return None
    overrides = prepare_overrides(program, given, sweep)
    # Hydra hands only sweeps to a cluster's launcher, so a single run goes as a sweep of one job.
    submitted = "cluster" in map(key_of, given)
    if submitted and not sweep and not any(map(sweeps, overrides)):
        overrides.append("hydra.sweep.subdir=.")
    launch_id, folder = uuid.uuid4().hex, None
    if (sweep or submitted) and not any(flag.partition("=")[0] in ("--cfg", "-c", "--info", "-i") for flag in flags):
        named = {key_of(override): override.partition("=")[2].strip("'\"") for override in given}
        default = f"runs/sweeps/{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        folder = Path(named.get("hydra.sweep.dir") or named.get("run.dir") or default).expanduser().absolute()
        overrides.append(f"hydra.sweep.dir={literal_path(str(folder))}")
        flags.append("--multirun")
        check_sweep_folder(folder)
    single: list[Config | Exception] = []

    def job(composed: DictConfig) -> float | None:
        return _hydra_job(program, composed, launch_id, single)

    arguments, sys.argv[1:] = sys.argv[1:], [*overrides, *flags]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises, and the message and exit code are ours
    # Python 3.14 checks help texts in a way that Hydra 1.3's own fails.
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        with explained(overrides):
            hydra.main(str(CONF), program, version_base="1.3")(job)()
            if single and isinstance(single[0], Exception):
                raise single[0]
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]
        sys.argv[1:] = arguments
        HydraConfig.instance().cfg = None  # Lightning would otherwise add Hydra's keys to each rank's command
    if folder is not None and not report_sweep(folder, launch_id):
        sys.exit(1)
    return next((config for config in single if isinstance(config, dict)), None)


def _hydra_job(program: str, composed: DictConfig, launch_id: str, single: list[Config | Exception]) -> float | None:
    state = HydraConfig.get()
    arguments = (str(state.job.config_name), composed, state.runtime.choices, list(state.overrides.task))
    if state.mode == RunMode.RUN:
        try:
            single.append(complete(*arguments))
        except Exception as error:  # raised outside Hydra, which would print a message of its own
            single.append(error)
        return None
    return run_sweep_job(program, complete(*arguments, state.runtime.output_dir), launch_id)


def _show_settings(config: Config, with_meanings: bool) -> None:
    print(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), end="")
    if with_meanings:
        from project.engine.arguments import locate

        for section in ("model", "data"):
            if target := config[section].get("_target_"):
                print(f"\nThe {section}.* keys:\n\n{inspect.getdoc(locate(target, object))}")


def _split(arguments: list[str]) -> tuple[list[str], list[str], bool]:
    """Part Hydra's flags from the overrides, wherever they stand, and say whether this is a sweep."""
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_value = before in ("--config-dir", "-cd") or (before in _FLAGS_WITH_VALUES and "=" not in argument)
        (flags if is_value or argument.startswith("-") else overrides).append(argument)
        if before in ("--config-dir", "-cd") or argument.startswith("--config-dir="):
            refuse_shadowed(Path(argument.removeprefix("--config-dir=")))
    sweep = bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & {*arguments})
    return [flag for flag in flags if flag not in ("-m", "--multirun")], overrides, sweep
