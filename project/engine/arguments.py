"""Arguments: validated against their annotations, alike from the command line and from Python."""

import functools
import importlib
import inspect
import os
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import numpy as np
import pydantic

from project.errors import UserError, suggest

Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


def to_builtin(value: Any) -> Any:
    """Copy a value into the types that `torch.load(weights_only=True)`, JSON and YAML all accept."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_builtin(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [to_builtin(item) for item in value]
    raise TypeError(f"A {type(value).__name__} cannot be saved in a checkpoint. Use numbers, strings, lists and dicts.")


def builtin_items(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that a checkpoint can hold, which leaves out objects such as modules and data sets."""
    items = {}
    for name, value in values.items():
        with suppress(TypeError):
            items[name] = to_builtin(value)
    return items


def named_parameters(*functions: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The first function's parameters with their annotations resolved. Its `**kwargs` stand for the next one's."""
    found: dict[str, inspect.Parameter] = {}
    for function in functions:
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                found.setdefault(parameter.name, parameter.replace(annotation=hints.get(parameter.name, Any)))
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def constructor_parameters(kind: type) -> dict[str, inspect.Parameter]:
    return named_parameters(*(vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)))


def constructor_defaults(kind: type) -> dict[str, Any]:
    return builtin_items({name: parameter.default for name, parameter in constructor_parameters(kind).items()})


def validate_arguments(
    parameters: Mapping[str, inspect.Parameter], arguments: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Convert `arguments` to the types of their `parameters`. A misfit is an error that names `prefix` and the key."""
    result = {}
    for name, value in arguments.items():
        if name not in parameters:
            names = ", ".join(parameters)
            raise UserError(f"{prefix}{name} is not a setting.{suggest(name, parameters)} There are: {names}.")
        if value is parameters[name].default or parameters[name].annotation is Any:
            result[name] = value
            continue
        config = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        # In a tuple, since pydantic takes no config for a bare dataclass or model.
        hint: Any = types.GenericAlias(tuple, parameters[name].annotation)
        adapter = pydantic.TypeAdapter(hint, config=config)
        try:
            (result[name],) = adapter.validate_python((value.tolist() if isinstance(value, np.ndarray) else value,))
        except pydantic.ValidationError as error:
            reasons = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
            shown = repr(value)[:200]
            raise UserError(f"{prefix}{name}={shown} does not fit. It should be {' or '.join(reasons)}.") from None
    return result


def validated[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Validate a method's arguments on each call."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        bound = inspect.signature(function).bind(*args, **kwargs)
        given = {name: value for name, value in bound.arguments.items() if name != "self"}
        bound.arguments.update(validate_arguments(named_parameters(function), given))
        return function(*bound.args, **bound.kwargs)

    return call


def construct[T](kind: type[T], arguments: Mapping[str, Any], section: str) -> T:
    return kind(**validate_arguments(constructor_parameters(kind), arguments, f"{section}."))


def constructor_calls(instance: object) -> list[tuple[type | None, dict[str, Any]]]:
    """The classes whose constructors are building `instance` right now, base first, each with its arguments."""
    calls, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        names, _, keywords, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and values.get(names[0]) is instance:
            arguments = {name: values[name] for name in names[1:] if name in values}
            calls.append((values.get("__class__"), arguments | values.get(keywords or "", {})))
    return calls


def check_arguments(kind: type, arguments: Mapping[str, Any], section: str) -> None:
    """Refuse what does not fit a constructor that is already running, so that nothing can be converted for it."""
    for name, fitted in validate_arguments(constructor_parameters(kind), arguments, f"{section}.").items():
        value = arguments[name]
        if isinstance(value, str | int | float) and (fitted != value or (type(fitted), type(value)) == (int, float)):
            raise UserError(f"{section}.{name}={value!r} does not fit. Write {fitted!r}.")


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def locate[T](path: str, base: type[T]) -> type[T]:
    """Import the subclass of `base` that `path` names. Nothing else can be named, so nothing else gets called."""
    module, _, name = path.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {path} ({error}). Install its package, or add it to PYTHONPATH.") from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UserError(f"{path} is not a subclass of {class_path(base)}.")
    return kind
