"""Self-supervised learning as a LightningModule."""

import itertools
import logging
import math
import zlib
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import nn

from project.data import seeding
from project.data.samples import Batch
from project.data.windows import centre_view
from project.engine.arguments import Fraction, construct, validated
from project.engine.backbones import (
    DEFAULT_PRETRAINED,
    BackboneSpec,
    Normalise,
    feature_width,
)
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.sources import backbone_settings, input_settings, separate
from project.engine.checkpoint.weights import load_exactly
from project.engine.distributed import from_all_ranks
from project.engine.embedding_task import EmbeddingTask
from project.engine.embeddings import Embeddings
from project.engine.intervals import Interval, share_interval
from project.engine.optim.layers import FineTuning
from project.engine.optim.optimizer import ParameterGroup
from project.engine.recipes import RecipeChoice, Situation
from project.engine.scoring import Metrics, Rows, Scorer
from project.engine.task_hooks import Facts, Graph, Settings
from project.engine.user_data import UserBatches, check_images
from project.files import PathLike
from project.tasks.simclr import defaults, methods, report, user_views
from project.tasks.simclr.data import SimCLRData
from project.tasks.simclr.metrics import KNNAccuracy, Neighbours, held_out_loss, spread
from project.tasks.simclr.network import Encoder, create_trunk, projection_head
from project.tasks.simclr.samples import ViewCounts
from project.tasks.simclr.teacher import Lessons

log = logging.getLogger(__name__)

_COLLAPSED = 0.01  # a spread below this
_BANK_BATCHES = 16  # searched at once


class SimCLR(EmbeddingTask):
    """backbone: a timm name, file or `hf-hub:` name, or a module. By default that of `weights`, or resnet18.
    backbone_args: arguments for `timm.create_model`.
    small_stem: a 3x3 stem without pooling, for images of about 32 pixels.
    method: what is learned from. `methods` has the four.
    head_width, projection_width, head_norm: the projection head's two layers, and whether they have batch norm.
    temperature: that of NT-Xent, of DINO's student, or of distillation.
    gather_negatives: whether the other devices' images are negatives too.
    momentum: that of BYOL's and DINO's target network at the start; by default it follows the run's length.
    prototypes, local_views: DINO's outputs, and its small crops of each image.
    teacher, teacher_size, queue_size: what distillation learns from, its input size, and its features that are kept.
    cache_teacher: show the teacher each image once, unaugmented, and not each of the student's views.
    backbone_lr, layer_decay, frozen_share, freeze_norms: see `FineTuning`.
    mean, std: the input normalisation; by default that of the backbone's published weights.
    neighbours: the k of the kNN score.
    score_untrained: also score the initial network by kNN, as a baseline. A start from weights always is.
    """

    name = "simclr"
    default_optimizer = {"name": "lars", "lr": 1.2, "weight_decay": 1e-6}
    default_schedule = {"warmup_fraction": 0.1}
    sync_norms_below = math.inf  # both views of an image share a device, whose own statistics would give the pair away
    baseline_advice = "Train for longer or on more images. On a small set, pretrained weights are hard to improve on."
    batch_keys = SimCLRData.sample_keys
    outputs = (".npz",)
    predict_example = "IMAGES_OR_VIDEOS"

    net: Encoder
    data: SimCLRData

    def __init__(
        self,
        backbone: str | nn.Module | None = None,
        *,
        backbone_args: Settings = None,
        small_stem: bool = False,
        method: Literal["simclr", "byol", "dino", "distill"] = "simclr",
        head_width: PositiveInt = 2048,
        projection_width: PositiveInt = 128,
        head_norm: bool = True,
        temperature: PositiveFloat = 0.1,
        gather_negatives: bool = True,
        momentum: Fraction | None = None,
        prototypes: PositiveInt = 4096,
        local_views: NonNegativeInt = 4,
        teacher: str = DEFAULT_PRETRAINED,
        teacher_size: PositiveInt | None = None,
        queue_size: PositiveInt = 4096,
        cache_teacher: bool = False,
        backbone_lr: NonNegativeFloat | None = None,
        layer_decay: Fraction = 1.0,
        frozen_share: Fraction = 0.0,
        freeze_norms: bool = False,
        mean: tuple[float, float, float] | None = None,
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None,
        neighbours: PositiveInt = 200,
        score_untrained: bool = False,
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        backbone, weights = separate(backbone, weights)
        super().__init__(weights, optimizer, schedule)
        self.backbone_spec = BackboneSpec(backbone, backbone_args, small_stem)
        self.head_width, self.projection_width, self.head_norm = head_width, projection_width, head_norm
        self.temperature, self.gather_negatives, self.mean, self.std = temperature, gather_negatives, mean, std
        self.neighbours, self.score_untrained = neighbours, score_untrained
        self.method, self.tuning = method, FineTuning(backbone_lr, layer_decay, frozen_share, freeze_norms)
        self.counts = ViewCounts(1 if method == "distill" else 2, local_views if method == "dino" else 0)
        self._lessons = Lessons(teacher, teacher_size, cache_teacher) if method == "distill" else None
        self._labelled = False  # whether the user's own batches have labels

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return ("knn_top1", "max") if self._scores_knn else ("loss", "min")

    @property
    def baseline(self) -> str:  # type: ignore[override]
        if not self._scores_knn:
            return "chance_loss"
        return "untrained_knn_top1" if self._knows_untrained else "majority_top1"

    @property
    def scores_start(self) -> bool:
        return self.weights is not None and self._scores_knn

    @classmethod
    def choose_recipe(cls, situation: Situation) -> RecipeChoice:
        return defaults.choose_recipe(situation)

    @classmethod
    def suggest_settings(cls, situation: Situation) -> dict[str, Any]:
        return defaults.suggest_settings(situation)

    @property
    def _knows_untrained(self) -> bool:
        return "untrained_knn" in self.facts and self.trainer.state.fn == "fit"

    @property
    def _scores_knn(self) -> bool:
        return self._labelled if self.data is None else bool(self.data.bank)

    @property
    def _trains_probe(self) -> bool:
        return bool(self.facts["classes"]) and (
            self._labelled if self.data is None else self.facts["classes"] == self.data.classes
        )

    @property
    def _global_batch(self) -> int:
        return SimCLRData.batch_size if self.data is None else self.data.batch_size

    def derive(self, data: SimCLRData, inherited: Facts | None) -> Facts:
        names = "classes", "image_size", "frame", "exif", "frame_interval", "interpolation"
        return self._completed({name: getattr(data, name) for name in names})

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        self._labelled = user_views.has_labels(batches.first)
        images = user_views.given_views(batches.first)[0]
        check_images(images, normalised=self.mean is not None and len(user_views.given_views(batches.first)) == 2)
        classes = list(map(str, batches.dataset_attribute("classes") or ())) if self._labelled else []
        facts = {"classes": classes, "image_size": min(images.shape[2:]), "frame": None, "exif": True}
        return self._completed(facts | {"frame_interval": SimCLRData.frame_interval})

    def _completed(self, facts: Facts) -> Facts:
        """A network that is built keeps its probe, and so that probe's classes."""
        facts["views"] = tuple(self.counts)
        if hasattr(self, "net"):
            return facts | {
                key: self.facts[key] for key in ("classes", "network", "teacher_width") if key in self.facts
            }
        if self._lessons:
            facts["teacher_width"] = self._lessons.teacher(facts["image_size"]).width
        return facts | {"network": backbone_settings(self.backbone_spec, self.read_weights())}

    def convert_batch(self, batch: Batch) -> Batch:
        given, self._labelled = user_views.given_views(batch), user_views.has_labels(batch)
        images = given[0]
        if len(given) == 2:
            views = torch.cat(given)
        elif self.training:
            views = user_views.fresh_views(images, self.counts.full)
        else:  # each image's content picks its views, so that scores repeat on any number of devices
            keys = np.array([zlib.crc32(image.numpy().tobytes()) for image in images.float().cpu()])
            draws = [seeding.uniform(view, keys, user_views.DRAWS) for view in (0, 1)]
            views = user_views.random_views(images, np.concatenate(draws))
        labels = torch.as_tensor(batch["label"]).long() if self._labelled else torch.full((len(images),), -1)
        converted = {"image": images, "views": views, "label": labels}
        if self.training and self.counts.local:
            converted["local_views"] = user_views.fresh_views(images, self.counts.local, local=True)
        return converted

    def build(self, pretrained: bool) -> Encoder:
        given, stored = self.backbone_spec, self.facts.get("network")
        spec = given if given.backbone is not None or not stored else BackboneSpec(**stored)
        spec = spec._replace(
            backbone=spec.backbone or "resnet18", backbone_args=given.backbone_args or spec.backbone_args
        )
        backbone = create_trunk(spec, self.facts["image_size"], pretrained, any_size=bool(self.counts.local))
        width = self.facts.get("teacher_width", self.projection_width)
        head = projection_head(feature_width(backbone), self.head_width, width, self.head_norm)
        normalise = Normalise.of(backbone, self.mean, self.std)
        return Encoder(
            normalise, backbone, head, self._method(backbone, head, width), self.tuning, len(self.facts["classes"])
        )

    def _method(self, backbone: nn.Module, head: nn.Module, width: int) -> methods.Method:
        settings = self.settings
        if self.method == "byol":
            return methods.BYOL(backbone, head, settings.momentum, self.head_width, width)
        if self.method == "dino":
            return methods.DINO(backbone, head, settings.momentum, width, settings.prototypes, self.temperature)
        if self.method == "distill":
            return methods.Distillation(width, settings.queue_size, self.temperature)
        return methods.Contrast(self.temperature, self.gather_negatives)

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        """Of a run with another method, only the backbone is taken."""
        same_method = same_task and source.get("hyper_parameters", self.hparams).get("method", "simclr") == self.method
        has_head = any(name.startswith("net.head.") for name in source["state_dict"])  # an export has none
        super().start_from(source, same_method and has_head)
        if not (same_method and has_head):
            self.net.method.follow(self.net, None)

    def network_suits(self, facts: Facts) -> bool:
        fixed_size = getattr(self.net.backbone, "pretrained_cfg", {}).get("fixed_input_size")
        return not fixed_size or facts["image_size"] == self.facts["image_size"]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def parameter_groups(self) -> list[ParameterGroup]:
        groups = self.tuning.groups([self.net.backbone, self.net.head, self.net.method], self.net.backbone, (), self.lr)
        if self.net.probe:
            lr = 0.1 * self._global_batch / 256 if self.optimizer_settings.name in ("sgd", "lars") else 0.01
            groups.append(ParameterGroup(self.net.probe, lr, weight_decay=0.0, adapt=False, clip_set="probe"))
        return groups

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        inputs: Batch = {name: batch[name] for name in ("views", "local_views") if name in batch}
        if self._lessons:
            inputs["targets"] = self._lessons.targets(batch, self.fast)
        return self.fast(self._losses)(inputs, batch["label"], methods.Ranks(self.global_rank, self.trainer.world_size))

    def _losses(
        self, inputs: dict[str, torch.Tensor], labels: torch.Tensor, ranks: methods.Ranks
    ) -> dict[str, torch.Tensor]:
        features, probe = self.net(inputs["views"]), None
        if self.net.probe:
            logits = self.net.probe(features.detach()).float()
            # On data with other classes or none the probe is not trained, but DDP still waits for its gradient.
            probe = (
                F.cross_entropy(logits, labels.repeat(len(logits) // len(labels)))
                if self._trains_probe
                else 0 * logits.sum()
            )
        loss = self.net.method.loss(self.net, features, inputs, ranks)
        name = "nt_xent" if self.method == "simclr" else self.method
        return {"loss": loss} if probe is None else {"loss": loss + probe, name: loss, "probe": probe}

    def frozen(self) -> list[nn.Parameter]:
        return self.net.method.frozen(self.global_step)

    def after_step(self) -> None:
        self.net.method.follow(self.net, self.global_step, self.total_steps)

    def on_train_start(self) -> None:
        if self._lessons:
            self._lessons.start(self.data, self.facts["image_size"], self.device)
        if (
            self.score_untrained
            and self.data
            and self.data.bank
            and self.data.validation
            and not self.global_step
            and not self._knows_untrained
        ):
            knn = Scorer(lambda: {"knn": KNNAccuracy(self.neighbours, self._search_bank)}, self.device)
            with self.predicting():
                for batch in self.batches_of(self.data.validation):
                    self.measure_into(knn, batch)
                self.facts["untrained_knn"] = float(knn.compute()["knn"])

    def measure(self, batch: Batch) -> Rows:
        """Metrics get the embeddings (N, D), and the labels (N,), which are -1 where there are none."""
        features = self.net(batch["image"])
        projections = self.net.head(self.net(batch["views"])).float()
        rows = {
            "features": features.float(),
            "projections": torch.stack(projections.chunk(2), 1),
            "label": batch["label"],
        }
        if self.net.probe and self._trains_probe and self.net.probe.weight.any():  # it starts at zero
            rows["probed"] = self.net.probe(features).argmax(1)
        return rows | {"preds": rows["features"], "target": batch["label"]}

    def configure_metrics(self) -> Metrics:
        if not self._scores_knn:
            return {}
        return {"knn_top1": KNNAccuracy(self.neighbours, None if self.data is None else self._search_bank)}

    def score(self, rows: Rows) -> dict[str, float]:
        scores = {}
        if not self._scores_knn:
            # Embeddings that are all the same make every other view as likely as the partner.
            same = torch.ones_like(rows["projections"][..., :1])
            scores["chance_loss"] = held_out_loss(same, self._global_batch, self.temperature)
        else:
            scores["majority_top1"] = int(rows["label"].unique(return_counts=True)[1].max()) / len(rows["label"])
            if self.trainer.state.fn == "fit" and not self.global_step:
                self.facts["untrained_knn"] = float(self.metric_results["knn_top1"])
            if self._knows_untrained:
                scores["untrained_knn_top1"] = self.facts["untrained_knn"]
        if "probed" in rows:
            scores["probe_top1"] = (rows["probed"] == rows["label"]).double().mean().item()
        scores["loss"] = held_out_loss(rows["projections"], self._global_batch, self.temperature)
        scores["spread"] = min(spread(rows["features"]), spread(rows["projections"][:, 0]))
        # Before batch norm's running statistics have settled, every network looks collapsed.
        if scores["spread"] < _COLLAPSED and len(rows["label"]) > 1 and not 0 < self.global_step < 50:
            log.warning(
                "The embeddings have collapsed: all validation images get nearly the same one (spread %.4f). "
                "Lower optimizer.lr, or check that the images differ.",
                scores["spread"],
            )
        return scores

    def interval(self, score: float, rows: Rows) -> Interval | None:
        return share_interval(score, len(rows["index"])) if self._scores_knn else None

    def _search_bank(self, queries: torch.Tensor) -> Neighbours:
        """The queries' neighbours among the training images, of which each rank embeds its share."""
        assert self.data.bank is not None
        found = Neighbours(queries.to(self.device), self.neighbours)
        for chunk in itertools.batched(map(self._bank_entries, self.batches_of(self.data.bank)), _BANK_BATCHES):
            with torch.autocast(self.device.type, enabled=False):
                found.add(*(torch.cat(column) for column in zip(*chunk, strict=True)))
        overall = Neighbours(queries.cpu(), self.neighbours)
        overall.merge(from_all_ranks((found.similarity.cpu(), found.labels.cpu())))
        return overall

    def _bank_entries(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        with self.inference_precision():
            count = 0 if batch["padding"] else None
            return self.net(batch["image"])[:count], batch["label"][:count]

    def panel(self, rows: Rows) -> np.ndarray:
        return report.panel(rows, self.data)

    def predict_batch(self, batch: Batch) -> torch.Tensor:
        """The embeddings, (N, D)."""
        return self.net(user_views.given_views(batch)[0]).float()

    @validated
    def predict(
        self, inputs: Any, *, frame_interval: NonNegativeFloat | None = None, batch_size: PositiveInt = 64
    ) -> Embeddings:
        """Embed images, videos and folders of them.

        frame_interval: seconds between a video's frames, or 0 for all (default: as in training)
        batch_size: images embedded at once
        """
        return self.embed(inputs, frame_interval=frame_interval, batch_size=batch_size)

    def plain_view(self, image: np.ndarray) -> np.ndarray:
        size, short_side, frame = (self.facts.get(key) for key in ("image_size", "short_side", "frame"))
        return centre_view(image, size, short_side, frame, self.facts.get("interpolation", "bilinear"))  # type: ignore[arg-type]

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    @classmethod
    def untrained(cls, backbone: str = DEFAULT_PRETRAINED, **arguments: Any) -> Self:
        """A pretrained network, with the input that its weights expect."""
        task = construct(cls, {"backbone": backbone, "weights": "pretrained"} | arguments, "model")
        expected = input_settings(backbone, "pretrained")
        assert expected is not None
        size = min(expected.size)
        facts = {
            "classes": [],
            "image_size": size,
            "frame": None,
            "exif": True,
            "interpolation": expected.interpolation,
        }
        facts |= {"short_side": int(size / (expected.crop_share or 1)), "frame_interval": SimCLRData.frame_interval}
        task._initialise(lambda _: task._completed(facts))
        return task

    @classmethod
    def convert(cls, source: Path) -> Self:
        """Read an `encoder_N.pt`. It has no projection head, and its 1000-way layer is dropped."""
        task = cls("resnet18", head_norm=False, temperature=0.5, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        task.create({"classes": [], "image_size": 480, "frame": (480, 640), "exif": False, "frame_interval": 0.0})
        tensors = {name: tensor for name, tensor in read_state(source).items() if not name.startswith("fc.")}
        load_exactly(task.net.backbone, tensors, source)
        return task

    def export_tensors(self) -> dict[str, torch.Tensor]:
        return self.net.backbone.state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["image_size"]
        return {"": Graph(self.net, {"images": torch.rand(2, 3, size, size)}, ["embeddings"])}
