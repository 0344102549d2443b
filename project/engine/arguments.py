"""Constructor arguments: checked against their annotations on the way in, and kept as plain values for checkpoints."""

import importlib
import inspect
import os
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import pydantic

from project.errors import UserError, suggest

T = TypeVar("T")

Count = typing.Annotated[int, pydantic.Field(ge=1)]
Whole = typing.Annotated[int, pydantic.Field(ge=0)]
Positive = typing.Annotated[float, pydantic.Field(gt=0)]
Amount = typing.Annotated[float, pydantic.Field(ge=0)]
Share = typing.Annotated[float, pydantic.Field(ge=0, le=1)]


def plain(value: Any) -> Any:
    """Copy a value into the types that `torch.load(weights_only=True)`, JSON and YAML all accept."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, typing.Sequence) and not isinstance(value, str):
        return [plain(item) for item in value]
    return repr(value)


def given_arguments(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All of a constructor's arguments by name, defaults included."""
    bound = inspect.signature(kind.__init__).bind_partial(None, *args, **kwargs)  # type: ignore[misc]
    bound.apply_defaults()
    return plain(dict(list(bound.arguments.items())[1:]))


def checked(function: Callable[..., Any], arguments: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Convert `arguments` to the types that `function` declares. A misfit is an error that names `section.key`."""
    hints = typing.get_type_hints(function, include_extras=True)
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    result = {}
    for name, value in arguments.items():
        if name not in names:
            raise UserError(f"{section}.{name} is not a setting.{suggest(name, names)} There are: {', '.join(names)}.")
        config = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
        try:
            result[name] = pydantic.TypeAdapter(hints.get(name, Any), config=config).validate_python(value)
        except pydantic.ValidationError as error:
            reasons = dict.fromkeys(problem["msg"].removeprefix("Input should be ") for problem in error.errors())
            raise UserError(f"{section}.{name}={value!r} does not fit. It should be {' or '.join(reasons)}.") from None
    return result


def construct(kind: type[T], arguments: Mapping[str, Any], section: str) -> T:
    return kind(**checked(kind.__init__, arguments, section))


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def locate(path: str, base: type[T]) -> type[T]:
    """Import the subclass of `base` that `path` names. Nothing else can be named, so nothing else gets called."""
    module, _, name = path.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {path} ({error}). Install its package, or add it to PYTHONPATH.") from error
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise UserError(f"{path} is not a subclass of {class_path(base)}.")
    return kind
