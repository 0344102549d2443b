"""Passing `key=value` overrides through Hydra's grammar as the user meant them."""

import os
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from project.errors import UserError

_PATH_KEY = re.compile(r"(^|[._])(root|dir|checkpoint|(?<!class_)weights|file|folder|path)$")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def literal_path(path: str) -> str:
    """Quote a path so that neither Hydra nor OmegaConf reads anything in it as syntax."""
    if path == "???":  # OmegaConf's mark of a missing value
        path = os.path.join(os.curdir, path)
    return quoted(re.sub(r"(\\*)\$\{", r"\1\1\\${", path))


def prepare_overrides(program: str, overrides: Sequence[str], sweep: bool = False) -> list[str]:
    """Quote what Hydra's grammar would misread."""
    prepared = [_with_quotes(override, sweep) for override in overrides]
    if program == "evaluate" and "checkpoint" in map(key_of, prepared):
        if "recipe" in map(key_of, prepared):
            raise UserError("A checkpoint carries its own settings. Leave out recipe=.")
        prepared = [re.sub(r"^task=", "+expected_task=", override) for override in prepared]
    return prepared


def sweeps(override: str) -> bool:
    """Whether a prepared override gives several values."""
    try:
        return OverridesParser.create().parse_override(override).is_sweep_override()
    except HydraException:
        return False  # Hydra reports it


def _with_quotes(override: str, sweep: bool) -> str:
    key, equals, value = override.partition("=")
    if not equals and not key.startswith("~"):
        raise UserError(f"Settings are written key=value, and {override!r} has no `=`. Quote a path that has spaces.")
    is_path = bool(_PATH_KEY.search(key))
    is_quoted = value[:1] in ("'", '"') and not (is_path and os.path.exists(value))
    if not value or value == "null" or is_quoted or (sweep and re.fullmatch(r"\w+\(.*\)", value)):
        return override
    if not is_path and (value[0] in "[{" or _parses(override, sweep)):
        return override
    quote = literal_path if is_path else quoted
    parts = value.split(",") if sweep else [value]
    return f"{key}={','.join(part if part == 'null' else quote(part) for part in parts)}"


def _parses(override: str, sweep: bool) -> bool:
    try:
        parsed = OverridesParser.create().parse_override(override)
    except HydraException:
        return False
    # Outside a sweep, a comma in a path is part of the path. In `a=1,2` it is a forgotten -m, which Hydra reports.
    return sweep or not (parsed.is_sweep_override() and "/" in override.partition("=")[2])
