"""Ordinary flags for the programs that take phrases and file names. A task's own come from its methods' signatures."""

import argparse
import inspect
import itertools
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


def peek(*names: str) -> str | None:
    """One flag's value, before the rest can be parsed."""
    for argument, following in itertools.pairwise([*sys.argv[1:], ""]):
        name, equals, value = argument.partition("=")
        if name in names:
            return value if equals else following
    return None


def check_output(output: Path, endings: Collection[str], overwrite: bool) -> None:
    if endings and output.suffix.lower() not in endings:
        raise UserError(f"--output {output} should end in {' or '.join(filter(None, endings))}.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} exists. Choose another --output, or add --overwrite.")


def parse_with(
    parser: argparse.ArgumentParser, *methods: Callable[..., Any]
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Parse the command line with a flag for each option of the first method, and return those apart.

    An option is an argument with a default. A method's `**options` stand for those of the next method.
    """
    from project.engine.arguments import named_parameters, validate_arguments

    docs = "\n".join(inspect.getdoc(method) or "" for method in reversed(methods))
    helps = dict(re.findall(r"^(\w+): (.+)$", docs, re.MULTILINE))
    options = {name: p for name, p in named_parameters(*methods).items() if p.default is not p.empty}
    group = parser.add_argument_group("options of this task")
    for name, parameter in options.items():
        text = helps.get(name, "") + (f" (default: {parameter.default})" if parameter.default else "")
        group.add_argument(f"--{name.replace('_', '-')}", help=text.replace("%", "%%"), **_form(parameter.annotation))
    arguments = parser.parse_intermixed_args(sys.argv[1:])
    given = {name: value for name in options if (value := getattr(arguments, name)) is not None}
    try:
        return arguments, validate_arguments(options, given, "--")
    except UserError as error:
        raise UserError(re.sub(r"^--\w+", lambda flag: flag[0].replace("_", "-"), str(error))) from None


def _form(hint: Any) -> dict[str, Any]:
    """How argparse takes a value of this type. Of a union, the first member counts."""
    while typing.get_origin(hint) in (typing.Union, types.UnionType):
        hint = typing.get_args(hint)[0]
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if typing.get_origin(hint) is list:
        return {"action": "append"}
    if typing.get_origin(hint) is Literal:
        return {"choices": typing.get_args(hint)}
    return {}
