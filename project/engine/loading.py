"""From a checkpoint, or a task's name, to its module."""

from pathlib import Path
from typing import Any

from project.engine.arguments import construct, locate
from project.engine.checkpoint import ENTRY, read_checkpoint
from project.engine.config import task_targets
from project.engine.devices import named_device
from project.engine.task import Task
from project.engine.weights import load_exactly
from project.errors import UserError, suggest
from project.files import PathLike


def task_class(name: str) -> type[Task]:
    targets = task_targets()
    if name not in targets:
        raise UserError(f"There is no task {name}.{suggest(name, targets)} There are: {', '.join(targets)}.")
    return locate(targets[name], Task)


def restore_task(checkpoint: dict[str, Any], source: object, changes: dict[str, Any] | None = None) -> Task:
    kind = locate(checkpoint[ENTRY]["class"], Task)
    task = construct(kind, checkpoint["hyper_parameters"] | (changes or {}), "model")
    task.on_load_checkpoint(checkpoint)
    load_exactly(task, checkpoint["state_dict"], source)
    return task


def load_task(source: PathLike, device: str = "auto") -> Task:
    """Open a checkpoint for predicting. A task's name stands for its model that needs no training, if it has one."""
    untrained = isinstance(source, str) and source in task_targets() and not Path(source, "checkpoints").is_dir()
    task = task_class(str(source)).untrained() if untrained else restore_task(read_checkpoint(source), source)
    return task.to(named_device(device)).eval()
