"""SimCLR as a LightningModule."""

import logging
import math
import zlib
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from project.data import pictures, seeding
from project.data.samples import Batch
from project.data.threads import in_chunks
from project.engine.arguments import validated
from project.engine.backbones import BackboneSpec, Normalise, PooledBackbone, create_backbone, feature_width
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.weights import load_exactly
from project.engine.distributed import from_all_ranks, gather_across_ranks
from project.engine.intervals import Interval, share_interval
from project.engine.optim.optimizer import ParameterGroup
from project.engine.scoring import Metrics, Rows, Scorer
from project.engine.task import Facts, Graph, Settings, Task
from project.engine.user_data import UserBatches, check_images, require_parts
from project.files import PathLike
from project.tasks.simclr import user_views
from project.tasks.simclr.data import SimCLRData
from project.tasks.simclr.loss import nt_xent, unit
from project.tasks.simclr.metrics import KNNAccuracy, Neighbours, held_out_loss, spread
from project.tasks.simclr.network import Encoder, projection_head
from project.tasks.simclr.predict import Embeddings, embed

log = logging.getLogger(__name__)

_COLLAPSED = 0.01  # a spread below this
_BANK_BATCHES = 16  # searched at once


class SimCLR(Task):
    """backbone, backbone_args: a timm name and arguments for `timm.create_model`; or, from Python, a module.
    small_stem: a 3x3 stem without pooling, for images of about 32 pixels.
    head_width, projection_width, head_norm: the projection head's two layers, and whether they have batch norm.
    gather_negatives: whether the other devices' images are negatives too.
    mean, std: the input normalisation; by default that of the backbone's published weights.
    neighbours: the k of the kNN score.
    score_untrained: also score the initial network by kNN, as a baseline.
    """

    name = "simclr"
    default_optimizer = {"name": "lars", "lr": 1.2, "weight_decay": 1e-6}
    default_schedule = {"warmup_fraction": 0.1}
    sync_norms_below = math.inf  # both views of an image share a device, whose own statistics would give the pair away
    baseline_advice = "Train for longer or on more images, or start from model.weights=pretrained."
    batch_keys = SimCLRData.sample_keys
    outputs = (".npz",)
    predict_example = "IMAGES_OR_VIDEOS"

    net: Encoder
    data: SimCLRData

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        *,
        backbone_args: Settings = None,
        small_stem: bool = False,
        head_width: PositiveInt = 2048,
        projection_width: PositiveInt = 128,
        head_norm: bool = True,
        temperature: PositiveFloat = 0.1,
        gather_negatives: bool = True,
        mean: tuple[float, float, float] | None = None,
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None,
        neighbours: PositiveInt = 200,
        score_untrained: bool = False,
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)
        self.backbone_spec = BackboneSpec(backbone, backbone_args, small_stem)
        self.head_width, self.projection_width, self.head_norm = head_width, projection_width, head_norm
        self.temperature, self.gather_negatives, self.mean, self.std = temperature, gather_negatives, mean, std
        self.neighbours, self.score_untrained = neighbours, score_untrained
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
        facts = {name: getattr(data, name) for name in ("classes", "image_size", "frame", "exif", "frame_interval")}
        return facts | self._kept_facts()

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        self._labelled = _has_labels(batches.first)
        images = _given_views(batches.first)[0]
        check_images(images, normalised=self.mean is not None and len(_given_views(batches.first)) == 2)
        classes = list(map(str, batches.dataset_attribute("classes") or ())) if self._labelled else []
        facts = {"classes": classes, "image_size": min(images.shape[2:]), "frame": None, "exif": True}
        return facts | {"frame_interval": SimCLRData.frame_interval} | self._kept_facts()

    def _kept_facts(self) -> Facts:
        """A network that is built keeps its probe, and so that probe's classes."""
        return {"classes": self.facts["classes"]} if hasattr(self, "net") else {}

    def convert_batch(self, batch: Batch) -> Batch:
        given, self._labelled = _given_views(batch), _has_labels(batch)
        images = given[0]
        if len(given) == 2:
            views = torch.cat(given)
        elif self.training:
            views = user_views.random_views(images, torch.rand(2 * len(images), user_views.DRAWS).double().numpy())
        else:  # each image's content picks its views, so that scores repeat on any number of devices
            keys = np.array([zlib.crc32(image.numpy().tobytes()) for image in images.float().cpu()])
            draws = [seeding.uniform(view, keys, user_views.DRAWS) for view in (0, 1)]
            views = user_views.random_views(images, np.concatenate(draws))
        labels = torch.as_tensor(batch["label"]).long() if self._labelled else torch.full((len(images),), -1)
        return {"image": images, "views": views, "label": labels}

    def build(self, pretrained: bool) -> Encoder:
        (name, arguments, small_stem), size = self.backbone_spec, self.facts["image_size"]
        if isinstance(name, nn.Module):
            backbone = PooledBackbone(name, size)
        else:
            backbone = create_backbone(
                str(name), pretrained, size, bool(small_stem), **{"num_classes": 0} | (arguments or {})
            )
        head = projection_head(feature_width(backbone), self.head_width, self.projection_width, self.head_norm)
        return Encoder(Normalise.of(backbone, self.mean, self.std), backbone, head, len(self.facts["classes"]))

    def network_suits(self, facts: Facts) -> bool:
        fixed_size = getattr(self.net.backbone, "pretrained_cfg", {}).get("fixed_input_size")
        return not fixed_size or facts["image_size"] == self.facts["image_size"]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def parameter_groups(self) -> list[ParameterGroup]:
        groups = [ParameterGroup([self.net.backbone, self.net.head])]
        if self.net.probe:
            lr = 0.1 * self._global_batch / 256 if self.optimizer_settings.name in ("sgd", "lars") else 0.01
            groups.append(ParameterGroup(self.net.probe, lr, weight_decay=0.0, adapt=False, clip_set="probe"))
        return groups

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        gather = self.trainer.world_size > 1 and self.gather_negatives
        return self.fast(self._losses)(batch["views"], batch["label"], self.global_rank if gather else None)

    def _losses(self, views: torch.Tensor, labels: torch.Tensor, rank: int | None) -> dict[str, torch.Tensor]:
        """With a `rank`, the other ranks' views are negatives too."""
        features, probe = self.net(views), None
        if self.net.probe:
            logits = self.net.probe(features.detach()).float()
            # On data with other classes or none the probe is not trained, but DDP still waits for its gradient.
            probe = F.cross_entropy(logits, labels.repeat(2)) if self._trains_probe else 0 * logits.sum()
        local = unit(self.net.head(features))
        gathered, start = (local, 0) if rank is None else (gather_across_ranks(local), rank * len(local))
        loss = nt_xent(local, gathered, start, self.temperature)
        return {"loss": loss} if probe is None else {"loss": loss + probe, "nt_xent": loss, "probe": probe}

    def on_train_start(self) -> None:
        if self.score_untrained and self.data and self.data.bank and self.data.validation and not self.global_step:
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
        if self.net.probe and self._trains_probe:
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
        for chunk in in_chunks(map(self._bank_entries, self.batches_of(self.data.bank)), _BANK_BATCHES):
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
        """A row per image: itself, its two views, and its nearest neighbours in the split."""
        features = unit(rows["features"])
        chosen = torch.linspace(0, len(features) - 1, min(6, len(features))).long()
        nearest = (features[chosen] @ features.T).scatter(1, chosen[:, None], 2).topk(min(6, len(features))).indices
        lines = []
        for members in nearest:
            batch = self.data.fetch(self.data.validation, rows["index"][members].numpy())
            images, views = pictures.from_tensor(batch["image"]), pictures.from_tensor(batch["views"][:: len(members)])
            names = ["image", "view 1", "view 2", *(f"neighbour {number}" for number in range(1, len(images)))]
            line = zip([images[0], *views, *images[1:]], names, strict=True)
            lines.append([pictures.captioned(pictures.fitted(image), name) for image, name in line])
        return pictures.grid(lines)

    def predict_batch(self, batch: Batch) -> torch.Tensor:
        """The embeddings, (N, D)."""
        return self.net(_given_views(batch)[0]).float()

    @validated
    def predict(
        self, inputs: Any, *, frame_interval: NonNegativeFloat | None = None, batch_size: PositiveInt = 64
    ) -> Embeddings:
        """Embed images, videos and folders of them.

        frame_interval: seconds between a video's frames, or 0 for all (default: as in training)
        batch_size: images embedded at once
        """
        with self.predicting():
            return embed(self.net, self.facts, inputs, frame_interval, batch_size)

    def predict_to(self, inputs: list[str], output: Path, **options: Any) -> None:
        self.predict(inputs, **options).save(output)

    @classmethod
    def convert(cls, source: Path) -> Self:
        """Read an `encoder_N.pt`. It has no projection head, and its 1000-way layer is dropped."""
        task = cls(head_norm=False, temperature=0.5, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
        task.create({"classes": [], "image_size": 480, "frame": (480, 640), "exif": False, "frame_interval": 0.0})
        tensors = {name: tensor for name, tensor in read_state(source).items() if not name.startswith("fc.")}
        load_exactly(task.net.backbone, tensors, source)
        return task

    def export_tensors(self) -> dict[str, torch.Tensor]:
        return self.net.backbone.state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["image_size"]
        return {"": Graph(self.net, {"images": torch.rand(2, 3, size, size)}, ["embeddings"])}


def _has_labels(batch: Batch) -> bool:
    return isinstance(batch.get("label"), torch.Tensor) and batch["label"].ndim == 1


def _given_views(batch: Batch) -> list[torch.Tensor]:
    """The images of the user's own batch: one tensor, or the two views that its transform made."""
    require_parts(batch, "image")
    images = batch["image"]
    if isinstance(images, torch.Tensor):
        second = batch.get("label")
        return [images, second] if isinstance(second, torch.Tensor) and second.shape == images.shape else [images]
    if len(images) == 2 and isinstance(images[0], torch.Tensor) and images[0].ndim == 4:  # a DataLoader's collation
        return list(images)
    if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in images):
        return [torch.stack(views) for views in zip(*images, strict=True)]
    return [images]
