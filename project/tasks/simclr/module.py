"""SimCLR as a LightningModule."""

import logging
import math
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F

from project.data import pictures
from project.data.samples import Batch
from project.data.threads import in_chunks
from project.engine.arguments import Count, Positive
from project.engine.backbones import Normalise, create_backbone, feature_width
from project.engine.checkpoint import read_state
from project.engine.distributed import from_all_ranks, gather_across_ranks
from project.engine.optimizer import Group
from project.engine.rows import Rows, gather_rows
from project.engine.task import Facts, Graph, Settings, Task
from project.engine.weights import load_exactly
from project.files import PathLike
from project.tasks.simclr.data import SimCLRData
from project.tasks.simclr.loss import nt_xent, unit
from project.tasks.simclr.metrics import Neighbours, held_out_loss, spread
from project.tasks.simclr.network import Encoder, projection_head
from project.tasks.simclr.predict import Embeddings, embed

log = logging.getLogger(__name__)

_COLLAPSED = 0.01  # a spread below this
_BANK_BATCHES = 16  # searched at once


class SimCLR(Task):
    """backbone, backbone_args: a timm name, and arguments for `timm.create_model`.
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
    outputs = (".npz",)
    predict_example = "IMAGES_OR_VIDEOS"

    net: Encoder
    data: SimCLRData

    def __init__(
        self,
        backbone: str = "resnet18",
        *,
        backbone_args: Settings = None,
        small_stem: bool = False,
        head_width: Count = 2048,
        projection_width: Count = 128,
        head_norm: bool = True,
        temperature: Positive = 0.1,
        gather_negatives: bool = True,
        mean: tuple[float, float, float] | None = None,
        std: tuple[Positive, Positive, Positive] | None = None,
        neighbours: Count = 200,
        score_untrained: bool = False,
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return ("knn_top1", "max") if self.data.bank else ("loss", "min")

    def derive(self, data: SimCLRData, inherited: Facts | None) -> Facts:
        kept = ("classes", "image_size", "frame", "exif", "frame_interval")
        return {name: getattr(data, name) for name in kept}

    def build(self, pretrained: bool) -> Encoder:
        own = self.settings
        arguments = {"num_classes": 0} | (own.backbone_args or {})
        backbone = create_backbone(own.backbone, pretrained, self.facts["image_size"], own.small_stem, **arguments)
        head = projection_head(feature_width(backbone), own.head_width, own.projection_width, own.head_norm)
        return Encoder(Normalise.of(backbone, own.mean, own.std), backbone, head, len(self.facts["classes"]))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def parameter_groups(self) -> list[Group]:
        groups = [Group([self.net.backbone, self.net.head])]
        if self.net.probe:
            rate = 0.1 * self.data.batch_size / 256 if self.optimizer_settings.name in ("sgd", "lars") else 0.01
            groups.append(Group(self.net.probe, rate, weight_decay=0.0, adapt=False, clip_set="probe"))
        return groups

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        gather = self.trainer.world_size > 1 and self.settings.gather_negatives
        return self.fast(self._losses)(batch["views"], batch["label"], self.global_rank if gather else None)

    def _losses(self, views: torch.Tensor, labels: torch.Tensor, rank: int | None) -> dict[str, torch.Tensor]:
        """With a `rank`, the other ranks' views are negatives too."""
        features, probe = self.net(views), None
        if self.net.probe:
            logits = self.net.probe(features.detach()).float()
            # On data with other classes or none the probe is not trained, but DDP still waits for its gradient.
            probe = F.cross_entropy(logits, labels.repeat(2)) if self.data.fits_probe else 0 * logits.sum()
        local = unit(self.net.head(features))
        gathered, start = (local, 0) if rank is None else (gather_across_ranks(local), rank * len(local))
        loss = nt_xent(local, gathered, start, self.settings.temperature)
        return {"loss": loss} if probe is None else {"loss": loss + probe, "nt_xent": loss, "probe": probe}

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.settings.score_untrained and self.data.bank and self.data.validation and not self.global_step:
            with self.predicting():
                batches = self.stoppable(self.data.ordered(self.data.validation))
                self.facts["untrained_knn"] = self._knn(gather_rows([self.measured(batch) for batch in batches]))

    def measure(self, batch: Batch) -> Rows:
        features = self.net(batch["image"])
        projections = self.net.head(self.net(batch["views"])).float()
        rows = {
            "features": features.float(),
            "projections": torch.stack(projections.chunk(2), 1),
            "label": batch["label"],
        }
        if self.net.probe and self.data.fits_probe:
            rows["probed"] = self.net.probe(features).argmax(1)
        return rows

    def score(self, rows: Rows) -> dict[str, float]:
        scores = {}
        if self.data.bank:
            scores["knn_top1"] = self._knn(rows)
            if "untrained_knn" in self.facts and self.trainer.state.fn == "fit":
                scores["untrained_knn_top1"] = self.facts["untrained_knn"]
        if "probed" in rows:
            scores["probe_top1"] = (rows["probed"] == rows["label"]).double().mean().item()
        scores["loss"] = held_out_loss(rows["projections"], self.data.batch_size, self.settings.temperature)
        scores["spread"] = min(spread(rows["features"]), spread(rows["projections"][:, 0]))
        # Before batch norm's running statistics have settled, every network looks collapsed.
        if scores["spread"] < _COLLAPSED and len(rows["label"]) > 1 and not 0 < self.global_step < 50:
            log.warning(
                "The embeddings have collapsed: all validation images get nearly the same one (spread %.4f). "
                "Lower optimizer.lr, or check that the images differ.",
                scores["spread"],
            )
        return scores

    def _knn(self, rows: Rows) -> float:
        assert self.data.bank is not None
        neighbours = Neighbours(rows["features"].to(self.device), self.settings.neighbours)
        batches = self.stoppable(self.data.ordered(self.data.bank))
        for chunk in in_chunks(map(self._bank_entries, batches), _BANK_BATCHES):
            with torch.autocast(self.device.type, enabled=False):
                neighbours.add(*(torch.cat(column) for column in zip(*chunk, strict=True)))
        overall = Neighbours(rows["features"], self.settings.neighbours)
        overall.merge(from_all_ranks((neighbours.similarity.cpu(), neighbours.labels.cpu())))
        return (overall.vote(len(self.data.classes)) == rows["label"]).double().mean().item()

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
        for places in nearest:
            batch = self.data.fetch(self.data.validation, rows["index"][places].numpy())
            images, views = pictures.from_tensor(batch["image"]), pictures.from_tensor(batch["views"][:: len(places)])
            names = ["image", "view 1", "view 2", *(f"neighbour {number}" for number in range(1, len(images)))]
            line = zip([images[0], *views, *images[1:]], names, strict=True)
            lines.append([pictures.captioned(pictures.fitted(image), name) for image, name in line])
        return pictures.grid(lines)

    def predict(self, inputs: Any, *, frame_interval: float | None = None, batch_size: int = 64) -> Embeddings:
        """Embed images, videos and folders of them. A video gives a frame every `frame_interval` seconds (0: all)."""
        with self.predicting():
            return embed(self.net, self.facts, inputs, frame_interval, batch_size)

    def predict_to(
        self, inputs: list[str], output: Path, *, frame_interval: float | None = None, batch_size: Count = 64
    ) -> None:
        """frame_interval: seconds between a video's frames, or 0 for all (default: as in training)
        batch_size: images embedded at once
        """
        self.predict(inputs, frame_interval=frame_interval, batch_size=batch_size).save(output)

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
