"""Training and validation as every task does them, under the project's trainer or a stock one."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning import LightningModule
from torch import nn

from project.data import seeding
from project.data.loader import Loader
from project.data.samples import Batch
from project.engine.compiling import Compiler
from project.engine.devices import default_precision, reuse_freed_memory
from project.engine.distributed import from_all_ranks
from project.engine.optimizer import Group, OptimizerSettings, clip_gradients
from project.engine.position import Position
from project.engine.rows import Rows, gather_rows
from project.engine.schedule import Schedule
from project.errors import SharedError, UserError

F = TypeVar("F", bound=Callable[..., Any])


class LoopModule(LightningModule):
    """Turns `losses`, `measure` and `score` into Lightning's hooks. Tasks subclass `Task`, which adds the rest."""

    net: Any
    data: Any

    def __init__(self, optimizer: OptimizerSettings, schedule: Schedule) -> None:
        super().__init__()
        self.optimizer_settings, self.schedule = optimizer, schedule
        self.compiler = Compiler()
        self.position = Position()
        self.total_steps = self.steps_per_epoch = 1
        self.recent: dict[str, float] = {}  # the mean losses since the log entry before
        self.scores: dict[str, float] = {}
        self.rows: Rows = {}
        self._sums: dict[str, torch.Tensor] = {}
        self._counts: dict[str, int] = {}
        self._parts: list[Rows] = []

    # What a task provides.

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        """Scalars to log, of which `loss` is minimised. Nothing here may read a value back from the device."""
        raise NotImplementedError

    def measure(self, batch: Batch) -> Rows:
        """One entry per validation sample under each key, as a tensor or a list."""
        raise NotImplementedError

    def score(self, rows: Rows) -> dict[str, float]:
        """Scores, without a prefix, from the whole split's rows. `rows["index"]` says which sample each is."""
        raise NotImplementedError

    def parameter_groups(self) -> list[Group]:
        return [Group(self.net)]

    def frozen(self) -> Iterable[nn.Parameter]:
        """Parameters that this step must not change. They stay in DDP's graph, and their gradients are dropped."""
        return ()

    def rate_factor(self, step: int) -> float:
        return self.schedule.factor(step, self.total_steps, self.steps_per_epoch)

    def after_step(self) -> None:
        """Called after each update, before any checkpoint of it is saved."""

    # What it can use.

    @property
    def compiles(self) -> bool:
        return self.compiler.mode is not None

    def fast(self, function: F) -> F:
        """`function`, compiled if this run compiles and is training. Pass the same method or module every time."""
        return self.compiler(function) if self.training else function  # type: ignore[return-value]

    def inference_precision(self) -> AbstractContextManager[Any]:
        """The precision of scoring and predicting: float32, except on CUDA."""
        if self.device.type != "cuda":
            return torch.autocast("cpu", enabled=False)
        if self._trainer is not None:
            return self.trainer.precision_plugin.forward_context()
        return torch.autocast("cuda", torch.bfloat16, enabled=default_precision("cuda") == "bf16-mixed")

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Evaluation mode at inference precision and without gradients; afterwards each layer is as it was."""
        if not hasattr(self, "net"):
            raise UserError("This model has no weights yet. Fit it, or open a checkpoint with project.load.")
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            with torch.no_grad(), self.inference_precision():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def stoppable(self, loader: Loader) -> Iterator[Batch]:
        """Go through a loader outside Lightning's loops, and let the run be stopped between batches."""
        for batch in loader:
            yield batch
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if hasattr(callback, "stop_if_asked"):
                    callback.stop_if_asked(self.trainer, self)
        loader.close()

    def measured(self, batch: Batch) -> Rows:
        with self.inference_precision():
            return self.measure(batch) | {"index": torch.from_numpy(batch["index"])}

    def check_losses(self) -> None:
        """Average the losses since the last call over steps and devices, into `recent`. This waits for the device."""
        if self._sums:
            sums = self.trainer.strategy.reduce(torch.stack(list(self._sums.values())), reduce_op="mean").tolist()
            self.recent = {name: total / self._counts[name] for name, total in zip(self._sums, sums, strict=True)}
            self._sums, self._counts = {}, {}
            if not math.isfinite(self.recent["loss"]):
                raise self.diverged(f"The loss became {self.recent['loss']}")

    def diverged(self, what: str) -> UserError:
        return SharedError(
            f"{what} by step {self.position.step:,}, so the run stopped. Its checkpoints are from before that. "
            "Start a new run with a lower optimizer.lr, or with trainer.gradient_clip_val=1."
        )

    # Lightning's hooks.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With float16, Lightning must unscale the gradients itself before they are clipped.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        return self.optimizer_settings.create(self.parameter_groups(), fused)

    def on_train_start(self) -> None:
        trainer = self.trainer
        if trainer.max_epochs == -1 and trainer.max_steps == -1:
            raise SharedError("The schedule needs the run's length. Set trainer.max_epochs or trainer.max_steps.")
        if len(set(from_all_ranks((self.position.step, len(self.data.training))))) > 1:
            raise SharedError(
                "The ranks found different checkpoints or data. All nodes must share run.dir and the data."
            )
        self.total_steps = int(trainer.estimated_stepping_batches)
        self.steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        if self.device.type == "cpu":
            reuse_freed_memory()
        self.compiler.start(trainer, self.total_steps)
        self.train()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        seed = seeding.mix(self.data.seed, self.current_epoch, batch_idx, self.global_rank, "step")
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def training_step(self, batch: Batch, batch_idx: int) -> torch.Tensor:
        losses = self.losses(batch)
        for name, value in losses.items():
            self._sums[name] = value.detach().float() + self._sums.get(name, 0.0)
            self._counts[name] = self._counts.get(name, 0) + 1
        return losses["loss"]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in self.frozen():
            parameter.grad = None

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val:
            clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm == "value")

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        step = self.global_step
        factor = self.rate_factor(step)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor
        with self.compiler.step():
            optimizer.step(closure=optimizer_closure)
        self.position = Position.after_step(self.trainer, step + 1)
        self.after_step()

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        every = self.trainer.log_every_n_steps or self.total_steps  # type: ignore[attr-defined]
        if self.position.is_current(self.trainer) and (
            self.global_step % every == 0 or self.global_step == self.total_steps
        ):
            self.check_losses()
            self.log_dict({f"train/{name}": value for name, value in self.recent.items()}, prog_bar=True)
            self.log("train/lr", self.trainer.optimizers[0].param_groups[0]["lr"])

    def on_validation_start(self) -> None:
        self.check_losses()
        self._parts = []
        if self.trainer.world_size > 1:
            # Scores must describe the checkpoint, which has rank 0's running statistics.
            for buffer in self.buffers():
                dist.broadcast(buffer, 0)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._parts.append(self.measured(batch))

    def on_validation_epoch_end(self) -> None:
        parts, self._parts = self._parts, []
        if parts and not self.trainer.sanity_checking:
            self.rows = gather_rows(parts)
            self.scores = {f"{self.data.split}/{name}": float(value) for name, value in self.score(self.rows).items()}
            self.position.validated = self.position.is_current(self.trainer)
            self.log_dict(self.scores, sync_dist=True)
