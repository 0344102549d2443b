"""What a checkpoint records about its module's class, and whether another module can take it in."""

from collections.abc import Collection
from typing import Any

from project.engine.arguments import class_path
from project.engine.checkpoint.migrations import FORMAT
from project.errors import UserError

# A subclass that defines none of these predicts as its base does.
_PREDICTION_HOOKS = ("build", "create", "forward", "predict", "predict_to", "predict_batch", "export_graphs")


def describe_class(kind: type) -> dict[str, Any]:
    """The class, and the bases that can stand in for it where it cannot be imported."""
    bases = []
    for subclass, base in zip(kind.__mro__, kind.__mro__[1:], strict=False):
        if any(hook in vars(subclass) for hook in _PREDICTION_HOOKS):
            break
        bases.append(base)
    return {"format": FORMAT, "class": class_path(kind), "bases": [class_path(b) for b in bases if hasattr(b, "build")]}


def check_task(entry: dict[str, Any], name: str, objects: Collection[str]) -> None:
    """`objects` are the arguments of the module that no checkpoint can hold."""
    if entry["task"] != name:
        raise UserError(f"This is a checkpoint of {entry['task']}, not of {name}.")
    if missing := [argument for argument in entry["omitted"] if argument not in objects]:
        raise UserError(
            f"This model was given a Python object as {missing[0]}, which a checkpoint cannot hold. Open it in Python "
            f"with a new one of the same kind: project.load(CHECKPOINT, {missing[0]}=...)."
        )
