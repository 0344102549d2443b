"""Where the config files are, and a composed configuration as plain values. No torch is imported here."""

from pathlib import Path
from typing import Any

import yaml

Config = dict[str, Any]

_PACKAGE = Path(__file__).parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # a wheel, or a checkout


def task_targets() -> dict[str, str]:
    """Each built-in task's name, and the path of its module's class."""
    return {
        path.stem: yaml.safe_load(path.read_text())["model"]["_target_"] for path in sorted(CONF.glob("task/*.yaml"))
    }


def flattened(config: Config, prefix: str = "") -> Config:
    flat: Config = {}
    for key, value in config.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat
