"""The base of every task's LightningModule: building the network, its checkpoint, and using it afterwards."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from project.engine.arguments import class_path, construct, given_arguments, plain
from project.engine.checkpoint import ENTRY, FORMAT, check_format, read_checkpoint, write_checkpoint
from project.engine.datamodule import DataModule
from project.engine.devices import SyncNorms
from project.engine.loop import LoopModule
from project.engine.optimizer import OptimizerSettings
from project.engine.position import Position
from project.engine.rows import Rows
from project.engine.schedule import Schedule
from project.engine.weights import load_fitting, under
from project.errors import UserError
from project.files import PathLike

Facts = dict[str, Any]
Settings = dict[str, Any] | None


class Graph(NamedTuple):
    """A module to export to ONNX, with example inputs by name. The first axis of each is the batch, and free."""

    module: nn.Module
    inputs: dict[str, torch.Tensor]
    outputs: Sequence[str]


class Task(LoopModule):
    """A workload. Its constructor's arguments are the `model.*` keys, and are kept in `settings` as plain values.

    The constructor does no work: the network is built in `setup`, from `facts` about the data, which checkpoints carry.

    weights: `None`, `"pretrained"`, a SimCLR checkpoint for the backbone, or a checkpoint of this task.
    optimizer, schedule: the settings that differ from `default_optimizer` and `default_schedule`.
    """

    name: ClassVar[str]
    default_optimizer: ClassVar[dict[str, Any]] = {}
    default_schedule: ClassVar[dict[str, Any]] = {}
    # By default, batch norm is synchronised where a device has fewer samples than this: its statistics would be noisy.
    sync_norms_below: ClassVar[float] = 32
    outputs: ClassVar[tuple[str, ...]] = ()  # the endings that `predict_to` writes, the usual one first
    predict_example: ClassVar[str] = "IMAGE"  # what stands between the checkpoint and --output in a typical command

    arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        task = super().__new__(cls)
        task.__dict__["arguments"] = given_arguments(cls, args, kwargs)
        return task

    def __init__(self, weights: PathLike | None = None, optimizer: Settings = None, schedule: Settings = None) -> None:
        super().__init__(
            construct(OptimizerSettings, self.default_optimizer | dict(optimizer or {}), "optimizer"),
            construct(Schedule, self.default_schedule | dict(schedule or {}), "schedule"),
        )
        self.weights = weights
        self.settings = SimpleNamespace(**self.arguments)
        self.facts: Facts = {}
        self.config: dict[str, Any] | None = None  # the run's whole configuration, where there is one
        self.trained_on: dict[str, Any] | None = None  # the data module's class, arguments and size

    # What a task provides, beside `losses`, `measure` and `score`.

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        """The score, without its prefix, that picks the best checkpoint and ranks a sweep."""
        return "loss", "min"

    def derive(self, data: Any, inherited: Facts | None) -> Facts:
        """Plain values that the network and `predict` need from the data. `inherited` is a warm start's."""
        return {}

    def build(self, pretrained: bool) -> nn.Module:
        """Create `self.net` from `self.facts`. Unless `pretrained`, this must need neither data nor a network."""
        raise NotImplementedError

    def backbone(self) -> nn.Module:
        """The part that takes another task's `net.backbone`."""
        return self.net.backbone

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        """Load what fits of the checkpoint that `weights` names: all of this task's network, or another's backbone."""
        tensors = under(source["state_dict"], "net.")
        if same_task:
            load_fitting(self.net, tensors, self.weights)
        elif trunk := under(tensors, "backbone."):
            # For `features_only`, timm wraps some networks and flattens others: `stages.0` becomes `stages_0`.
            own = {name.removeprefix("model.").replace(".", "_"): name for name in self.backbone().state_dict()}
            trunk = {own.get(name.removeprefix("model.").replace(".", "_"), name): trunk[name] for name in trunk}
            load_fitting(self.backbone(), trunk, self.weights)
            if hasattr(self.net, "normalise"):
                self.net.normalise.load_state_dict(under(tensors, "normalise."), strict=False)
        else:
            raise UserError(
                f"model.weights: {self.weights} is a {source[ENTRY]['task']} checkpoint, which has no backbone to "
                f"share. Give one of {self.name} or SimCLR."
            )

    def panel(self, rows: Rows) -> np.ndarray | None:
        """A picture of the results, uint8 (H, W, 3). Only rank 0 is asked."""
        return None

    def report(self, rows: Rows, folder: Path) -> None:
        """Write per-sample results into the run folder. Only rank 0 is asked."""

    def advice(self) -> str | None:
        """Something that the user should know before this run starts."""
        return None

    def predict_to(self, inputs: list[str], output: Path) -> None:
        """Serve `project.predict`. Keyword-only arguments become flags, with `name: text` docstring lines as help."""
        raise UserError(f"A {self.name} checkpoint cannot predict.")

    @classmethod
    def untrained(cls) -> Self:
        """A model that predicts without a checkpoint, for a task that has one."""
        raise UserError(f"{cls.name} needs a checkpoint to predict. Train one: python -m project.train task={cls.name}")

    @classmethod
    def convert(cls, source: Path) -> Self:
        """Serve `project.convert`: read what the original program saved. Flags work as in `predict_to`."""
        raise UserError(f"There is no original program whose files {cls.name} converts.")

    def export_tensors(self) -> dict[str, torch.Tensor]:
        return self.net.state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        """The ONNX files by suffix: the graph under `""` is written to the output itself."""
        raise UserError(f"{self.name} has no ONNX form. Export to .safetensors.")

    # What it can use.

    def create(self, facts: Facts, pretrained: bool = False) -> Self:
        """Build the network for known `facts`."""
        self.facts = plain(facts)
        self.net = self.build(pretrained).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self

    def prepare(self, data: DataModule) -> None:
        """Build the network for `data`, unless it is built, and tell `data` the facts."""
        self.data = data
        if not hasattr(self, "net"):
            source = None if self.weights in (None, "pretrained") else read_checkpoint(self.weights or "")
            same = source is not None and source[ENTRY]["task"] == self.name
            facts = self.derive(data, source[ENTRY]["facts"] if source and same else None)
            self.create(facts, self.weights == "pretrained")
            if source:
                self.start_from(source, same)
        data.adopt(self.facts)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint with all that predicting and warm starts need, but no optimiser."""
        checkpoint = {"state_dict": self.state_dict(), "pytorch-lightning_version": lightning.__version__}
        self.on_save_checkpoint(checkpoint)
        write_checkpoint(checkpoint, path)

    # Lightning's hooks.

    def setup(self, stage: str) -> None:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not isinstance(data, DataModule):
            raise UserError(f"{type(self).__name__} trains on its task's data module: trainer.fit(model, data).")
        self.prepare(data)
        if type(getattr(self.trainer.strategy, "_layer_sync", None)) is TorchSyncBatchNorm:
            self.trainer.strategy._layer_sync = SyncNorms()  # type: ignore[attr-defined]
        if stage == "fit":
            self.position = Position()
            self.trained_on = {"class": class_path(type(data)), "arguments": data.arguments, "size": len(data.training)}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        # Forked ranks hand back only this, to a module that has never seen the data, so the facts travel with it.
        state = super().state_dict(*args, **kwargs)
        state._metadata[kwargs.get("prefix", "")[:-1]][ENTRY] = (self.facts, self.trained_on)
        return state

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(self, "net"):
            facts, self.trained_on = state_dict._metadata[""][ENTRY]
            self.create(facts)
        return super().load_state_dict(state_dict, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"]._metadata[""].pop(ENTRY)
        checkpoint["hyper_parameters"] = self.arguments
        checkpoint[ENTRY] = {
            "format": FORMAT,
            "task": self.name,
            "class": class_path(type(self)),
            "facts": plain(self.facts),
            "data": self.trained_on,
            "config": self.config,
            "position": asdict(self.position),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_format(checkpoint, "The file")
        entry = checkpoint[ENTRY]
        if entry["task"] != self.name:
            raise UserError(f"This is a checkpoint of {entry['task']}, not of {self.name}.")
        if not hasattr(self, "net"):
            self.create(entry["facts"])
        self.facts = entry["facts"]
        self.config, self.trained_on = self.config or entry["config"], self.trained_on or entry["data"]
        if self._trainer is not None:
            self.data.adopt(self.facts)
            if self.trainer.state.fn == "fit":
                checkpoint.pop("loops", None)
                self.position = Position(**entry["position"])
                self.position.restore(self.trainer)
