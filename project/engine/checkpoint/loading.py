"""From a checkpoint, or a task's name, to its module."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
from torch import nn
from torch.overrides import TorchFunctionMode

from project.engine.arguments import construct, constructor_parameters, locate
from project.engine.checkpoint.files import read_checkpoint
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.sources import HUB
from project.engine.configs import task_targets
from project.engine.devices import Precision, named_device
from project.engine.task import Task
from project.errors import UserError, suggest
from project.files import PathLike

log = logging.getLogger(__name__)

_EMBEDDING_TASK = "simclr"
_RANDOM_FILLS = ("uniform_", "normal_", "trunc_normal_", "kaiming_uniform_", "erfinv_")


class _SkipInitialisation(TorchFunctionMode):
    """Sets parameters to zero where they would get random values. Drawing those is most of a network's loading time."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            target = args[0] if args else kwargs["tensor"]
            if isinstance(target, nn.Parameter):
                target.data.zero_()
                return target
        return func(*args, **kwargs)


def task_class(name: str) -> type[Task]:
    targets = task_targets()
    if name not in targets:
        raise UserError(f"There is no task {name}.{suggest(name, targets)} There are: {', '.join(targets)}.")
    return locate(targets[name], Task)


def names_task(source: PathLike) -> bool:
    """Whether `source` is a task's name, and not a run folder that is called so."""
    return isinstance(source, str) and source in task_targets() and not Path(source, "checkpoints").is_dir()


def restore_task(checkpoint: dict[str, Any], source: object, changes: dict[str, Any] | None = None) -> Task:
    kind = _stored_class(checkpoint[ENTRY])
    accepted = constructor_parameters(kind)
    arguments = {name: value for name, value in checkpoint["hyper_parameters"].items() if name in accepted}
    task = construct(kind, arguments | (changes or {}), "model")
    with _SkipInitialisation():
        task.on_load_checkpoint(checkpoint)
    try:
        task.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise UserError(f"{source} is not the expected network. {' '.join(str(error).split())[:500]}") from error
    return task


def load_task(source: PathLike, device: str = "auto", precision: Precision = "auto", **changes: Any) -> Task:
    """Open a checkpoint for predicting. A task's name stands for its model that needs no training, if it has one.

    A timm name or an `hf-hub:` name stands for that network as a source of embeddings.
    """
    if names_task(source):
        task = task_class(str(source)).untrained(**changes)
    elif _is_backbone(str(source)):
        task = task_class(_EMBEDDING_TASK).untrained(backbone=str(source))
    else:
        task = restore_task(read_checkpoint(source), source, changes)
    task.predict_precision = precision
    return task.to(named_device(device)).eval()


def _is_backbone(source: str) -> bool:
    return not Path(source).exists() and (source.startswith(HUB) or ("/" not in source and timm.is_model(source)))


def _stored_class(entry: dict[str, Any]) -> type[Task]:
    """The checkpoint's class or, where that cannot be imported (a notebook's, say), a base that predicts alike."""
    for path in [entry["class"], *entry["bases"]]:
        try:
            kind = locate(path, Task)
        except UserError as error:
            if error.__cause__ is None or path == (entry["bases"] or [path])[-1]:
                raise
        else:
            break
    if path != entry["class"]:
        log.info("%s cannot be imported here. It changes only training, so it is opened as %s.", entry["class"], path)
    return kind
