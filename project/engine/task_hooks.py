"""What a task provides, with the defaults for what it leaves out."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from lightning import LightningModule
from torch import nn

from project.data.samples import Batch
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_backbone, load_fitting, strip_prefix
from project.engine.intervals import Interval
from project.engine.optim.optimizer import ParameterGroup
from project.engine.recipes import RecipeChoice, Situation
from project.engine.scoring import Metrics, Rows
from project.engine.user_data import UserBatches
from project.errors import UserError

Facts = dict[str, Any]
Settings = dict[str, Any] | None


class Graph(NamedTuple):
    """A module to export to ONNX, with example inputs by name. The first axis of each is the batch, and free."""

    module: nn.Module
    inputs: dict[str, torch.Tensor]
    outputs: Sequence[str]


class TaskHooks(LightningModule):
    """Workloads extend `Task`, which calls these."""

    name: ClassVar[str]
    default_optimizer: ClassVar[dict[str, Any]] = {}
    default_schedule: ClassVar[dict[str, Any]] = {}
    # By default, batch norm is synchronised where a device has fewer samples than this: its statistics would be noisy.
    # If it is infinite, even Lightning's own Trainer synchronises.
    sync_norms_below: float = 32
    baseline: str = ""  # the score of a trivial method, which the `monitor` score should beat
    headline: ClassVar[tuple[str, ...]] = ()  # the scores that are listed next after those two
    baseline_advice: ClassVar[str] = "Train for longer, add data, or start from pretrained weights."
    batch_keys: ClassVar[tuple[str, ...]] = ("image",)  # the names of a tuple's parts, in the user's own batches
    outputs: ClassVar[tuple[str, ...]] = ()  # the endings that `predict_to` writes, the usual one first
    predict_example: ClassVar[str] = "IMAGE"  # what stands between the checkpoint and --output in a typical command

    net: Any
    data: Any  # the task's data module while it reads files, and `None` with the user's own Dataset or DataLoader
    facts: Facts

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        """The score, without its prefix, that picks the best checkpoint and ranks a sweep."""
        return "loss", "min"

    @classmethod
    def choose_recipe(cls, situation: Situation) -> RecipeChoice | None:
        """The recipe for a command that names none. `None` leaves the constructors' defaults."""
        return None

    @classmethod
    def suggest_settings(cls, situation: Situation) -> dict[str, Any]:
        """Values, by dotted key, that suit the data, the device and the other settings. They replace only defaults."""
        return {}

    def derive(self, data: Any, inherited: Facts | None) -> Facts:
        """Plain values that the network and `predict` need from the data. `inherited` is a warm start's."""
        return {}

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        """As `derive`, from the user's own Dataset or DataLoader."""
        raise UserError(f"{type(self).__name__} trains only on its task's data module: trainer.fit(model, data).")

    def convert_batch(self, batch: Batch) -> Batch:
        """Turn one of the user's own batches, whose parts have `batch_keys`, into what `losses` and `measure` take."""
        return batch

    def build(self, pretrained: bool) -> nn.Module:
        """Create `self.net` from `self.facts`. Unless `pretrained`, this must need neither data nor a network."""
        raise NotImplementedError

    def network_suits(self, facts: Facts) -> bool:
        """Whether the built network serves for other `facts` too. If not, a new one is built from its weights."""
        return facts | {"exif": None} == self.facts | {"exif": None}

    def backbone(self) -> nn.Module:
        """The part that takes another task's `net.backbone`."""
        return self.net.backbone

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        """Load what fits of the checkpoint that `weights` names: all of this task's network, or another's backbone."""
        tensors = strip_prefix(source["state_dict"], "net.")
        if same_task:
            load_fitting(self.net, tensors, source["name"])
        elif trunk := strip_prefix(tensors, "backbone."):
            load_backbone(self.backbone(), trunk, source["name"])
            if hasattr(self.net, "normalise"):
                self.net.normalise.load_state_dict(strip_prefix(tensors, "normalise."), strict=False)
        else:
            raise UserError(
                f"model.weights: {source['name']} is a {source[ENTRY]['task']} checkpoint, which has no backbone to "
                f"share. Give one of {self.name} or SimCLR."
            )

    def before_first_step(self) -> None:
        """Called on all ranks before a run's first step, with the network on its device. Not after a resume."""

    @property
    def scores_start(self) -> bool:
        """Whether the initial weights are validated, so that the best checkpoint is never worse than they are."""
        return False

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Scalars to log, of which `loss` is minimised. Nothing here may read a value back from the device."""
        raise NotImplementedError

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup(self.net)]

    def frozen(self) -> Iterable[nn.Parameter]:
        """Parameters that this step must not change. They stay in DDP's graph, and their gradients are dropped."""
        return ()

    def after_step(self) -> None:
        """Called after each update, before any checkpoint of it is saved."""

    def measure(self, batch: Batch) -> Rows:
        """One entry per sample under each key. `preds` and `target` go to the metrics, and the rest to `score`."""
        raise NotImplementedError

    def configure_metrics(self) -> Metrics:
        """New torchmetrics metrics by name, each of which is given `update(preds, target)` for every batch."""
        return {}

    def score(self, rows: Rows) -> dict[str, float]:
        """Further scores, without a prefix, from the whole split's rows. `rows["index"]` says which sample each is."""
        return {}

    def interval(self, score: float, rows: Rows) -> Interval | None:
        """The 95% interval of the `monitor` score, by one of the functions in `intervals`."""
        return None

    def panel(self, rows: Rows) -> np.ndarray | None:
        """A picture of the results, uint8 (H, W, 3). Only rank 0 is asked, and only where there is `self.data`."""
        return None

    def report(self, rows: Rows, folder: Path) -> None:
        """Write per-sample results into the run folder, on the same terms as `panel`."""

    def advice(self) -> str | None:
        """Something that the user should know before this run starts."""
        return None

    def predict_batch(self, batch: Batch) -> Any:
        """What `trainer.predict` returns for one batch, which may be the user's own and have no labels."""
        return self.net(batch["image"])

    def predict_to(self, inputs: list[str], output: Path) -> None:
        """Serve `project.predict`. Keyword-only arguments become flags, with `name: text` docstring lines as help.

        With `**options`, so do the arguments of the task's `predict` method.
        """
        raise UserError(f"A {self.name} checkpoint cannot predict.")

    @classmethod
    def untrained(cls, **arguments: Any) -> Self:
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
