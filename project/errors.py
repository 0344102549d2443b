"""Errors that the user can cure. The command line prints them without a traceback and exits with code 2."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class UserError(Exception):
    """A mistake in a setting or a file. The message names it and the cure."""


class MissingExtra(UserError):
    """A library is not installed, which is no fault of the file that needed it."""


class MissingSplit(UserError):
    """The data has no split of the name that was asked for."""


class SharedError(UserError):
    """A mistake that all ranks find at once, so that only one need report it."""


class Stopped(SystemExit):
    """All ranks have saved and are ending, because one got a signal. The code is the shell's: 128 + its number."""

    @property
    def signal(self) -> int:
        return int(self.code or 0) - 128


def suggest(word: str, options: Iterable[str]) -> str:
    """Return ` Did you mean X?` if one of `options` is close to `word`, else nothing."""
    close = difflib.get_close_matches(word, list(options), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def format_list(names: Iterable[object], most: int = 5) -> str:
    """List the first few of `names`, and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def require(module: str, extra: str) -> Any:
    """Import a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f'This needs {error.name}, from the `{extra}` extra. In Quintet\'s folder, run: pip install ".[{extra}]"'
        ) from error
