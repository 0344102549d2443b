"""The base of every task's LightningModule."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import asdict, replace
from itertools import islice
from typing import Any, Self

import lightning
import numpy as np
import torch
from lightning import Callback
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torchmetrics import Metric, MetricCollection

from project.data import seeding
from project.data.datasets import DatasetSamples, named_parts
from project.data.loader import Loader
from project.data.samples import Batch, Samples
from project.data.split_record import SplitRecord
from project.engine import lightning_internals
from project.engine.arguments import builtin_items, check_arguments, construct, constructor_calls, to_builtin
from project.engine.backbones import set_memory_format
from project.engine.callbacks.task_driver import TaskDriver
from project.engine.checkpoint import entry as checkpoint_entry
from project.engine.checkpoint.extra_state import EXTRA_STATE, decode_extra_state, encode_extra_state
from project.engine.checkpoint.files import write_checkpoint
from project.engine.checkpoint.migrations import ENTRY, migrate
from project.engine.checkpoint.position import Position
from project.engine.checkpoint.sources import read_source
from project.engine.checkpoint.weights import match_state_names, uncompiled
from project.engine.compile import Compiler
from project.engine.datamodule import DataModule
from project.engine.devices import Precision, SyncNorms, autocast, reuse_freed_memory
from project.engine.distributed import broadcast_buffers, from_all_ranks
from project.engine.optim.optimizer import OptimizerSettings, ParameterGroup, clip_gradients
from project.engine.optim.run_length import RunLength
from project.engine.optim.schedule import Schedule, ScheduleLR
from project.engine.scoring import Rows, Scorer
from project.engine.task_hooks import Facts, Settings, TaskHooks
from project.engine.training_log import Diverged, LossLog
from project.engine.user_data import UserBatches, sample_indices
from project.errors import SharedError, UserError
from project.files import PathLike


class Task(TaskHooks):
    """A workload. Its constructor's arguments are the `model.*` keys, and are saved as `hparams`.

    The constructor does no work. The network is built when the task meets its data, from `facts` about that data
    (its classes, say), which checkpoints carry.

    weights: `None`, `"pretrained"`, or a checkpoint or export of this task; or, for the backbone, one of another
        task, a timm file or an `hf-hub:` name.
    optimizer, schedule: the settings that differ from `default_optimizer` and `default_schedule`.
    """

    def __init__(self, weights: PathLike | None = None, optimizer: Settings = None, schedule: Settings = None) -> None:
        super().__init__()
        arguments: dict[str, Any] = {}
        for kind, given in constructor_calls(self):
            if kind is not None and kind.__module__.startswith("project."):
                check_arguments(kind, given, "model")
            arguments |= given
        saved = builtin_items(arguments)
        self._objects = {name: value for name, value in arguments.items() if name not in saved}
        self.save_hyperparameters(ignore=list(self._objects))
        self.hparams.update(saved)
        self.weights = weights
        self.optimizer_settings = construct(OptimizerSettings, self.default_optimizer | (optimizer or {}), "optimizer")
        self.schedule = construct(Schedule, self.default_schedule | (schedule or {}), "schedule")
        self.facts: Facts = {}
        self.metrics: dict[str, Metric | MetricCollection] = {}  # the user's, beside those of `configure_metrics`
        self.scores: dict[str, float] = {}  # of the last validation or test, by split and name
        self.metric_results: dict[str, Any] = {}  # all that its metrics gave, confusion matrices too
        self.rows: Rows = {}
        self.config: dict[str, Any] | None = None  # the run's whole configuration, where there is one
        self.trained_on: dict[str, Any] | None = None  # the data module's class, arguments and size
        self.split_record = SplitRecord()  # which images the weights have seen
        self.predict_precision: Precision = "auto"
        self.compiler, self.position, self.loss_log = Compiler(), Position(), LossLog()
        self.data = None
        self._datamodule: Any = None  # also where it holds the user's Dataset
        self._optimizer: torch.optim.Optimizer | None = None
        self._run_length: Any = None
        self._scorers: dict[int, Scorer] = {}
        self._source: dict[str, Any] | None = None
        self._began, self._last_lr = False, 0.0
        self.register_load_state_dict_pre_hook(match_state_names)

    # What a task can use.

    def lr_factor(self, step: int) -> float:
        return self.schedule.factor(step, self.total_steps, self.steps_per_epoch)

    @property
    def settings(self) -> Any:
        """The constructor's arguments as attributes: `hparams`, and objects such as modules, which those leave out."""
        return type(self.hparams)({**self.hparams, **self._objects})  # type: ignore[call-arg]

    @property
    def lr(self) -> float:
        """The peak learning rate, under the name that Lightning's learning rate finder sets."""
        return self.optimizer_settings.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.optimizer_settings.lr = float(value)
        self.hparams["optimizer"] = (self.hparams.get("optimizer") or {}) | {"lr": float(value)}

    @property
    def total_steps(self) -> int:
        return self._run_length.total_steps if self._run_length else 1

    @property
    def steps_per_epoch(self) -> int:
        return self._run_length.steps_per_epoch if self._run_length else 1

    @property
    def split_name(self) -> str:
        """The prefix of the scores."""
        return self._datamodule.scored_name if self._datamodule else "test" if self.trainer.testing else "val"

    @property
    def compiles(self) -> bool:
        return self.compiler.mode is not None

    def fast[F: Callable[..., Any]](self, function: F) -> F:
        """`function`, compiled if this run compiles and is training. Pass the same method or module every time."""
        return self.compiler(function) if self.training else function  # type: ignore[return-value]

    def inference_precision(self) -> AbstractContextManager[Any]:
        """The precision of scoring and predicting: float32 on a CPU, and on CUDA the trainer's or the fastest."""
        trainer = lightning_internals.attached_trainer(self)
        if self.device.type == "cuda" and trainer is not None and self.predict_precision == "auto":
            return trainer.precision_plugin.forward_context()
        return autocast(self.device, self.predict_precision)

    @contextmanager
    def predicting(self) -> Iterator[None]:
        """Evaluation mode at inference precision and without gradients; afterwards each layer is as it was."""
        if not hasattr(self, "net"):
            raise UserError("This model has no weights yet. Fit it, or open a checkpoint with project.load.")
        reuse_freed_memory(self.device)
        modes = {module: module.training for module in self.modules()}
        self.eval()
        try:
            with torch.no_grad(), self.inference_precision():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode

    def batches_of(self, samples: Samples) -> Iterator[Batch]:
        """This rank's share of `samples`, outside Lightning's loops. The run can be stopped between batches."""
        loader = self.data.ordered(samples)
        for batch in loader:
            yield batch
            for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
                if hasattr(callback, "stop_if_asked"):
                    callback.stop_if_asked(self.trainer, self)
        loader.close()

    def score_again(self, limit: int | float) -> None:
        """Validate outside Lightning's loops, on as many batches as `limit_val_batches=limit` would."""
        batches = len(self.data.ordered(self.data.validation))
        scorer = Scorer(lambda: {**self.configure_metrics(), **self.metrics}, self.device)
        with self.predicting():
            for batch in islice(
                self.batches_of(self.data.validation), limit if isinstance(limit, int) else int(limit * batches)
            ):
                self.measure_into(scorer, batch)
            self.scores = self._scores_of(scorer, self.split_name)

    def results(self) -> dict[str, Any]:
        """The last scores, with what it takes to judge them."""
        if not self.scores:
            return {"scores": {}}
        (name, mode), prefix = self.monitor, next(iter(self.scores)).partition("/")[0]
        score = self.scores.get(f"{prefix}/{name}", math.nan)
        interval = self.interval(score, self.rows) if math.isfinite(score) else None
        judged = {"monitor": f"{prefix}/{name}", "mode": mode, "score": score, "interval": interval}
        return judged | {
            "baseline": f"{prefix}/{self.baseline}",
            "samples": len(self.rows["index"]),
            "scores": self.scores,
        }

    def check_losses(self) -> None:
        """Bring `loss_log.means` up to date, and stop a run that has diverged. This waits for the device."""
        self.loss_log.reduce(self.trainer)
        # The learning rate finder, which never begins training, diverges on purpose.
        if self._began and not math.isfinite(loss := self.loss_log.means.get("loss", 0)):
            raise Diverged(f"The loss became {loss}", self.global_step)

    # Building the network.

    def create(self, facts: Facts, pretrained: bool = False) -> Self:
        """Build the network for known `facts`."""
        self.facts = to_builtin(facts)
        self.net = set_memory_format(self.build(pretrained)).train(self.training)
        return self

    def prepare(self, data: DataModule | UserBatches, training: bool = True) -> None:
        """Build the network for `data`. One that is built takes on the facts of other data that it is to train on."""
        is_new = data is not self._datamodule
        if isinstance(data, DataModule):
            self._datamodule = data
            data.honour(self.known_split())
            data.setup("fit" if training else "validate")
            if isinstance(samples := data.training or data.validation, DatasetSamples):
                data = UserBatches(data.unsharded(samples), self.batch_keys, samples.dataset)
        self.data = data if isinstance(data, DataModule) else None
        derive = self.derive_from_batches if self.data is None else self.derive
        if not hasattr(self, "net"):
            self._initialise(lambda inherited: derive(data, inherited))  # type: ignore[arg-type]
        elif training and is_new:
            self._adapt(to_builtin(derive(data, self.facts)))  # type: ignore[arg-type]

    def known_split(self) -> SplitRecord:
        """Which images the weights have seen: those of the network, or of the checkpoint that it will start from."""
        if (
            not hasattr(self, "net")
            and not self.split_record
            and EXTRA_STATE in (source := self.read_weights() or {}).get("state_dict", ())
        ):
            self.split_record = replace(
                decode_extra_state(source["state_dict"][EXTRA_STATE])[1], validates_on_test=False
            )
        return self.split_record

    def read_weights(self) -> dict[str, Any] | None:
        """What `weights` names, in the form of a checkpoint. It is read once, and kept until the network is built."""
        if self._source is None:
            self._source = read_source(self.weights)
        return self._source

    def save(self, path: PathLike) -> None:
        """Write a checkpoint with all that predicting and warm starts need, but no optimiser."""
        checkpoint = {"state_dict": self.state_dict(), "pytorch-lightning_version": lightning.__version__}
        self.on_save_checkpoint(checkpoint)
        write_checkpoint(checkpoint, path)

    def _initialise(self, derive: Callable[[Facts | None], Facts]) -> None:
        source = self.read_weights()
        self.known_split()
        same_task = source is not None and source[ENTRY]["task"] == self.name
        self.create(derive(source[ENTRY]["facts"] if source and same_task else None), self.weights == "pretrained")
        if source:
            self.start_from(source | {"name": self.weights}, same_task)
        self._source = None

    def _adapt(self, facts: Facts) -> None:
        if self.network_suits(facts):
            self.facts = facts
            return
        source = {"state_dict": uncompiled(self.state_dict()), ENTRY: {"facts": self.facts}, "name": "the model"}
        fixed = uncompiled({name: None for name, p in self.net.named_parameters() if not p.requires_grad})
        self.create(facts).start_from(source, same_task=True)
        for name, parameter in self.net.named_parameters():
            parameter.requires_grad_(parameter.requires_grad and name not in fixed)

    # What `TaskDriver` calls before the other callbacks.

    def connect_data(self, stage: str) -> None:
        trainer, training = self.trainer, stage == "fit"
        provider = lightning_internals.data_provider(trainer)
        if isinstance(provider, Loader) and isinstance(provider.owner, DataModule):
            provider = provider.owner.attached_to(trainer)
        if isinstance(provider, DataModule):
            self.prepare(provider.for_testing() if stage in ("test", "predict") else provider, training)
        elif training or not hasattr(self, "net"):
            loader, self._datamodule = lightning_internals.request_loader(trainer), None
            loader = loader[0] if isinstance(loader, list) and hasattr(loader[0], "dataset") else loader
            self.prepare(UserBatches(loader, self.batch_keys, getattr(loader, "dataset", None)), training)
        else:
            self._datamodule = self.data = None
        lightning_internals.replace_torch_layer_sync(trainer, SyncNorms(), required=math.isinf(self.sync_norms_below))
        reuse_freed_memory(trainer.strategy.root_device)
        self._run_length, self._began = RunLength(trainer), False
        if training:
            self.position, self.loss_log = Position(), LossLog()
            self._note_data(self._datamodule)  # weight averaging copies the task now, and saves the copy's record

    def begin_training(self) -> None:
        trainer, data = self.trainer, self._datamodule
        self._note_data(data)
        if len(set(from_all_ranks((self.position.step, data and (len(data.training), data.validation_key))))) > 1:
            raise SharedError(
                "The ranks found different checkpoints or data. All nodes must share run.dir and the data."
            )
        uses_schedule = trainer.optimizers == [self._optimizer] and not trainer.lr_scheduler_configs
        if uses_schedule:
            if self.schedule.needs_total and not self._run_length.is_limited:
                raise SharedError(
                    "The schedule needs the run's length. Set trainer.max_steps or trainer.max_time, or max_epochs "
                    "for data that has a length; or set schedule.name=constant and schedule.warmup_fraction=0."
                )
            self._run_length.update()
        self.compiler.start(trainer, self.total_steps)
        if not self.training:  # as `project.load` leaves it
            self.train()
        if not self.global_step and not self.position.validated:
            self.before_first_step()
        if uses_schedule:  # `lr_factor` may depend on what `before_first_step` found
            scheduler = ScheduleLR(trainer.optimizers[0], self.lr_factor, trainer.global_step)
            trainer.lr_scheduler_configs.append(LRSchedulerConfig(scheduler, interval="step"))
        self._began = True

    def _note_data(self, data: DataModule | None) -> None:
        self.trained_on = data and data.description()  # type: ignore[assignment]
        self.split_record = (data and data.split_record) or self.split_record  # type: ignore[assignment]

    def record_step(self) -> None:
        if self.global_step != self.position.step:
            self.position = Position.of(self.trainer)
            self._run_length.update()
            self.after_step()

    def finish_scoring(self) -> None:
        scorers, self._scorers = self._scorers, {}
        if not scorers or self.trainer.sanity_checking:
            return
        self.scores = {}
        for number, scorer in sorted(scorers.items(), reverse=True):  # the first loader's results are the ones kept
            self.scores = self._scores_of(scorer, self.split_name + (f"_{number}" if number else "")) | self.scores
        self.position.validated = self.trainer.state.fn == "fit" and self.position.is_current(self.trainer)
        self.log_dict(self.scores, sync_dist=True)

    def _scores_of(self, scorer: Scorer, prefix: str) -> dict[str, float]:
        self.rows, self.metric_results = scorer.rows(), scorer.compute()
        scores = {name: value for name, value in self.metric_results.items() if np.prod(np.shape(value)) == 1}
        scores |= self.score(self.rows)
        leading = {name: scores[name] for name in (self.monitor[0], self.baseline, *self.headline) if name in scores}
        return {f"{prefix}/{name}": float(value) for name, value in (leading | scores).items()}

    # Lightning's hooks.

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        TaskDriver.install(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        if not any(isinstance(callback, TaskDriver) for callback in self.trainer.callbacks):  # type: ignore[attr-defined]
            TaskDriver.install(self.trainer)  # a subclass has a `configure_callbacks` of its own
            self.connect_data(stage)

    def configure_optimizers(self) -> Any:
        """The optimiser. Unless a subclass returns a scheduler with it, it gets `ScheduleLR` when training begins."""
        # With float16, Lightning must unscale the gradients itself before they are clipped.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        added = [child for child in self.children() if child is not self.net]  # by a subclass
        self._optimizer = self.optimizer_settings.create([*self.parameter_groups(), ParameterGroup(added)], fused)
        return self._optimizer

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._datamodule:
            seed = seeding.mix(self._datamodule.seed, self.current_epoch, batch_idx, self.global_rank, "step")
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        losses = self.losses(self.as_batch(batch))
        self.loss_log.add(losses)
        return losses["loss"]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._last_lr = optimizer.param_groups[0]["lr"]
        for parameter in self.frozen():
            parameter.grad = None

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        if gradient_clip_val:
            clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm == "value")

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        with self.compiler.step():
            optimizer.step(closure=optimizer_closure)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, every = self.global_step, self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self.position.is_current(self.trainer) and ((every and step % every == 0) or step == self.total_steps):
            self.check_losses()
            self.log_dict({f"train/{name}": value for name, value in self.loss_log.means.items()}, prog_bar=True)
            self.log("train/lr", self._last_lr)

    def on_validation_start(self) -> None:
        self.check_losses()
        self._scorers = {}
        broadcast_buffers(self)  # scores must describe the checkpoint, which has rank 0's running statistics

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if dataloader_idx not in self._scorers or not batch_idx:
            added = deepcopy(self.metrics) if dataloader_idx else self.metrics
            self._scorers[dataloader_idx] = Scorer(lambda: {**self.configure_metrics(), **added}, self.device)
        loaders = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        loader = loaders[dataloader_idx] if isinstance(loaders, list | tuple) and self._datamodule is None else loaders
        self.measure_into(self._scorers[dataloader_idx], batch, loader)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        Task.validation_step(self, batch, batch_idx, dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        with self.inference_precision():
            return self.predict_batch(named_parts(batch, self.batch_keys))

    def as_batch(self, batch: Any) -> Batch:
        """Any loader's batch in the form that `losses` and `measure` take."""
        if self.data is not None:
            return batch
        return move_data_to_device(self.convert_batch(named_parts(batch, self.batch_keys)), self.device)

    def measure_into(self, scorer: Scorer, batch: Any, loader: Any = None) -> None:
        with self.inference_precision():
            rows = self.measure(self.as_batch(batch))
        if self._datamodule:
            indices, repeats = batch["index"], len(batch["index"]) * batch["padding"]
        else:
            count = len(next(iter(rows.values())))
            indices, repeats = sample_indices(loader, scorer.seen, count, self.global_rank, self.trainer.world_size)
        scorer.add(rows | {"index": torch.from_numpy(indices)}, repeats)

    # Saving and loading.

    def get_extra_state(self) -> torch.Tensor:
        return encode_extra_state(self.facts, self.split_record)

    def set_extra_state(self, state: torch.Tensor) -> None:
        facts, self.split_record = decode_extra_state(state)
        if hasattr(self, "net"):
            self.facts = facts
        else:
            self.create(facts)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = uncompiled(checkpoint["state_dict"])
        checkpoint["hyper_parameters"] = saved = builtin_items(self.hparams)
        trainer = lightning_internals.attached_trainer(self)
        if trainer and trainer.state.fn == "fit" and self._run_length is None:  # forked ranks did the training
            provider = lightning_internals.data_provider(trainer)
            self.trained_on = provider.description() if isinstance(provider, DataModule) else None
        checkpoint[ENTRY] = checkpoint_entry.describe_class(type(self)) | {
            "task": self.name,
            "omitted": sorted({*self._objects, *self.hparams} - saved.keys()),
            "facts": to_builtin(self.facts),
            "data": self.trained_on,
            "config": self.config,
            "position": asdict(self.position),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint, "The file")
        entry = checkpoint[ENTRY]
        checkpoint_entry.check_task(entry, self.name, self._objects)
        if not hasattr(self, "net"):
            self.create(entry["facts"])
        self.facts = entry["facts"]
        self.config, self.trained_on = self.config or entry["config"], self.trained_on or entry["data"]
        if self._run_length is not None and self.trainer.state.fn == "fit":
            self.position = Position(**entry["position"])
            if self._datamodule:  # the user's own loader resumes as Lightning does it
                checkpoint.pop("loops", None)
                self.position.restore(self.trainer)

    def __getstate__(self) -> dict[str, Any]:
        """Copies, such as weight averaging makes, leave the data and the running trainer behind."""
        left_behind = dict.fromkeys(("data", "_datamodule", "_optimizer", "_run_length"))
        return super().__getstate__() | left_behind | {"_scorers": {}, "rows": {}}
