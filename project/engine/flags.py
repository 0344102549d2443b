"""Ordinary flags for the programs that take phrases and file names. A task's own come from a method's signature."""

import argparse
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Literal

from project.errors import UserError


def program_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m project.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--output", "-o", required=True, type=Path, help="where to write; its ending picks the format")
    parser.add_argument("--overwrite", action="store_true", help="replace an output that exists")
    return parser


def peek(flag: str, default: str | None = None) -> str | None:
    """One flag's value, before the rest can be parsed."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", default=default)
    return parser.parse_known_args()[0].value


def check_output(output: Path, endings: Collection[str], overwrite: bool) -> None:
    if endings and output.suffix.lower() not in endings:
        raise UserError(f"--output {output} should end in {' or '.join(filter(None, endings))}.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists. Choose another --output, or add --overwrite.")


def parse_with(
    parser: argparse.ArgumentParser, method: Callable[..., Any]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Parse the command line with a flag for each keyword-only argument of `method`, and return those apart."""
    from project.engine.arguments import checked

    helps = dict(re.findall(r"^(\w+): (.+)$", inspect.getdoc(method) or "", re.MULTILINE))
    hints = typing.get_type_hints(method)
    own = [p for p in inspect.signature(method).parameters.values() if p.kind == p.KEYWORD_ONLY]
    group = parser.add_argument_group("options of this task")
    for parameter in own:
        hint = hints[parameter.name]
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            hint = typing.get_args(hint)[0]
        form: dict[str, Any] = {}
        if hint is bool:
            form = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(hint) is list:
            form = {"action": "append"}
        elif typing.get_origin(hint) is Literal:
            form = {"choices": typing.get_args(hint)}
        text = helps.get(parameter.name, "") + (f" (default: {parameter.default})" if parameter.default else "")
        group.add_argument(f"--{parameter.name.replace('_', '-')}", help=text.replace("%", "%%"), **form)
    arguments = parser.parse_intermixed_args(sys.argv[1:])
    given = {p.name: value for p in own if (value := getattr(arguments, p.name)) is not None}
    try:
        return arguments, checked(method, given, "")
    except UserError as error:
        raise UserError(re.sub(r"^\.(\w+)", lambda name: f"--{name[1].replace('_', '-')}", str(error))) from None
