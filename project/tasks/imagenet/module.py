"""Classification as a LightningModule."""

import shlex
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import nn

from project.data.samples import Batch
from project.engine.arguments import Fraction, builtin_items, validated
from project.engine.backbones import BackboneSpec, Normalise
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_exactly, load_fitting, strip_prefix
from project.engine.intervals import Interval, share_interval
from project.engine.scoring import Metrics, Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.engine.user_data import UserBatches, check_images, require_parts
from project.errors import UserError, format_list
from project.files import PathLike
from project.tasks.imagenet import report
from project.tasks.imagenet.data import ImageNetData
from project.tasks.imagenet.loss import classification_loss, targets
from project.tasks.imagenet.metrics import Accuracy, per_class
from project.tasks.imagenet.network import Classifier, create_classifier, from_original, head_layers, with_head_for
from project.tasks.imagenet.predict import Prediction, classify, ranking, write_predictions
from project.tasks.imagenet.wordnet import imagenet_ids, published_ids

_SMALL_SET = 20_000  # images, below which a pretrained start is far better


class ImageNet(Task):
    """backbone: a timm name or one of `CLASSIC`. By default it is that of the `weights` checkpoint, or resnet18.
        From Python, it may be a module, which gets a new last layer unless it has one output for each class.
    backbone_args: arguments for `timm.create_model`.
    small_stem: a 3x3 stem without pooling, for images of about 32 pixels.
    freeze_backbone: train only the last layer, with batch norm's statistics fixed.
    loss, smoothing: cross-entropy or binary cross-entropy, and the share of each target that is spread evenly.
    ema, ema_every: the decay of a running average of the weights, and the steps between its updates.
    mirror: in evaluation, average the logits of the image and its mirror image.
    mean, std: the input normalisation; by default that of the weights or the backbone.
    classes: their names or number, for your own Dataset or DataLoader; by default they are read from it.
    """

    name = "imagenet"
    default_optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": 1e-4}
    default_schedule = {"warmup_fraction": 0.05}
    baseline = "majority_top1"
    baseline_advice = "Start from pretrained weights (recipe=imagenet/finetune), train for longer, or check the labels."
    batch_keys = ImageNetData.sample_keys
    outputs = (".csv", ".jsonl")
    predict_example = "IMAGES"

    net: Classifier
    data: ImageNetData

    def __init__(
        self,
        backbone: str | nn.Module | None = None,
        *,
        backbone_args: Settings = None,
        small_stem: bool = False,
        freeze_backbone: bool = False,
        loss: Literal["ce", "bce"] = "ce",
        smoothing: Fraction = 0.1,
        ema: Fraction | None = None,
        ema_every: PositiveInt = 1,
        mirror: bool = False,
        mean: tuple[float, float, float] | None = None,
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None,
        classes: list[str] | PositiveInt | None = None,
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)
        self.backbone_spec = BackboneSpec(backbone, backbone_args, small_stem)
        self.freeze_backbone, self.mirror, self.mean, self.std = freeze_backbone, mirror, mean, std
        self.binary_loss, self.smoothing = loss == "bce", smoothing
        self.ema, self.ema_every = ema, ema_every
        self.given_classes = list(map(str, range(classes))) if isinstance(classes, int) else classes

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "top1", "max"

    def derive(self, data: ImageNetData, inherited: Facts | None) -> Facts:
        if self.given_classes and data.training:
            raise UserError("model.classes is for your own Dataset. To name numbered classes, set data.class_file.")
        network = self._network(inherited)
        classes = data.classes if data.training else self._trained_classes(network["backbone"], data, inherited)
        if hasattr(self, "net") and set(classes) <= set(self.facts["classes"]):
            classes = self.facts["classes"]  # a model that trains on with some of its classes keeps the others
        return {
            "classes": classes,
            "network": network,
            "sizes": data.validation_sizes,
            "resizes": {data.image_size, data.start_size or data.image_size} != {data.validation_sizes[0]},
            "exif": data.exif,
        }

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        require_parts(batches.first, "image", "label")
        check_images(batches.first["image"], normalised=self.mean is not None)
        classes = self.given_classes or batches.dataset_attribute("classes")
        if classes is None:
            labels = batches.dataset_attribute("targets")
            labels = (batch["label"] for batch in batches) if labels is None else [labels]
            classes = range(max(2, *(int(_class_numbers(part).max()) + 1 for part in labels)))
            if inherited and len(classes) <= len(inherited["classes"]):
                classes = inherited["classes"]
        size = min(batches.first["image"].shape[2:])
        facts = {"sizes": (size, size), "resizes": False, "exif": True}
        return {"classes": list(map(str, classes)), "network": self._network(inherited)} | facts

    def convert_batch(self, batch: Batch) -> Batch:
        require_parts(batch, "image", "label")
        labels = _class_numbers(batch["label"])
        return batch | {"label": labels, "own_share": torch.ones((), device=labels.device)}

    def _network(self, inherited: Facts | None) -> Facts:
        """The backbone's settings, which follow `weights` unless a backbone was given."""
        spec = self.backbone_spec
        if self.freeze_backbone and self.weights is None and not (inherited or spec.is_module):
            raise UserError("A frozen backbone needs model.weights: a SimCLR checkpoint, or pretrained.")
        if spec.backbone is None and inherited:
            return inherited["network"]
        if spec.backbone is None and (source := self.read_weights()):
            spec = BackboneSpec(**{key: source["hyper_parameters"].get(key) for key in BackboneSpec._fields})
        return dict.fromkeys(spec._fields) | builtin_items(
            spec._replace(backbone=spec.backbone or "resnet18")._asdict()
        )

    def _trained_classes(self, backbone: str, data: ImageNetData, inherited: Facts | None) -> list[str]:
        """The classes of weights that are evaluated as they are."""
        if inherited:
            return inherited["classes"]
        known = published_ids(backbone) if self.weights == "pretrained" else []
        if unknown := sorted(set(data.classes) - set(known)):
            raise UserError(
                f"These weights have no head for the classes {format_list(unknown)}. A pretrained head goes by WordNet "
                "ids such as n01440764 (for ImageNet's class numbers, add data.class_file=imagenet). For other "
                "classes, train one: python -m project.train recipe=imagenet/finetune data.root=FOLDER"
            )
        return known

    def build(self, pretrained: bool) -> Classifier:
        spec = self.backbone_spec if self.backbone_spec.backbone is not None else BackboneSpec(**self.facts["network"])
        spec = spec._replace(backbone_args=self.backbone_spec.backbone_args or spec.backbone_args)
        backbone = create_classifier(
            spec, self.facts["classes"], self.facts["sizes"][0], self.facts["resizes"], pretrained
        )
        normalise = Normalise.of(backbone, self.mean, self.std)
        return Classifier(normalise, backbone, self.freeze_backbone, self.ema is not None, self.mirror)

    def network_suits(self, facts: Facts) -> bool:
        fixed_size = getattr(self.net.backbone, "pretrained_cfg", {}).get("fixed_input_size")
        return all(facts[key] == self.facts[key] for key in ("classes", *(("sizes", "resizes") if fixed_size else ())))

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        tensors, backbone = strip_prefix(source["state_dict"], "net."), self.net.backbone
        trunk = strip_prefix(tensors, "average.") or strip_prefix(tensors, "backbone.")
        if same_task:
            trunk = with_head_for(backbone, self.facts["classes"], trunk, source[ENTRY]["facts"]["classes"])
        heads = tuple(f"{name}." for name in head_layers(backbone))
        trunk = {name: tensor for name, tensor in backbone.state_dict().items() if name.startswith(heads)} | trunk
        # A frozen layer that kept its random start would spoil the probe.
        (load_exactly if self.freeze_backbone else load_fitting)(backbone, trunk, source["name"])
        self.net.normalise.load_state_dict(strip_prefix(tensors, "normalise."), strict=False)
        self.net.final.load_state_dict(backbone.state_dict())

    def advice(self) -> str | None:
        if self.weights is not None or self.data.root is None or len(self.data.training) >= _SMALL_SET:
            return None
        command = f"python -m project.train recipe=imagenet/finetune {shlex.quote(f'data.root={self.data.root}')}"
        return f"With this few images, a pretrained network will do much better than one from scratch: {command}"

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": self.fast(self._loss)(batch["image"], batch["label"], batch["own_share"])}

    def _loss(self, images: torch.Tensor, labels: torch.Tensor, own_share: torch.Tensor) -> torch.Tensor:
        logits = self.net(images)
        return classification_loss(
            logits, targets(labels, own_share, logits.shape[1], self.smoothing), self.binary_loss
        )

    def after_step(self) -> None:
        updates, between = divmod(self.position.step, self.ema_every)
        if self.ema is not None and not between:
            # Early on the decay is lower, so that the average is never mostly the random start.
            self.net.update_average(min(self.ema, (updates - 1) / (updates + 9)))
        elif self.ema is not None and not updates:
            self.net.update_average(0)

    def measure(self, batch: Batch) -> Rows:
        """Metrics get each class's probability (N, classes), and the labels (N,)."""
        logits, labels = self.net(batch["image"]), batch["label"]
        ranked, probability = ranking(logits, 5, self.binary_loss)
        loss = F.cross_entropy(logits, labels, reduction="none")
        rows = {"ranked": ranked, "probability": probability, "loss": loss, "label": labels}
        return rows | {"preds": logits.softmax(1), "target": labels}

    def configure_metrics(self) -> Metrics:
        return {"top1": Accuracy(len(self.facts["classes"])), "top5": Accuracy(len(self.facts["classes"]), 5)}

    def score(self, rows: Rows) -> dict[str, float]:
        counts, shares = per_class(rows["ranked"][:, 0], rows["label"], len(self.facts["classes"]))
        return {
            "majority_top1": int(counts.max()) / len(rows["label"]),
            "loss": rows["loss"].double().mean().item(),
            "mean_class_top1": shares.nanmean().item(),
        }

    def interval(self, score: float, rows: Rows) -> Interval:
        return share_interval(score, len(rows["index"]))

    def report(self, rows: Rows, folder: Path) -> None:
        report.write_reports(rows, self.data, self.facts["classes"], folder)

    def panel(self, rows: Rows) -> np.ndarray:
        return report.panel(rows, self.data, self.facts["classes"])

    def predict_batch(self, batch: Batch) -> torch.Tensor:
        """Each class's probability, (N, classes)."""
        logits = self.net(batch["image"])
        return logits.sigmoid() if self.binary_loss else logits.softmax(1)

    @validated
    def predict(self, inputs: Any, *, top: PositiveInt = 5, batch_size: PositiveInt = 64) -> list[Prediction]:
        """Classify images and folders of them.

        top: how many classes to list for each image
        batch_size: images classified at once
        """
        with self.predicting():
            return classify(self.net, self.facts, inputs, top, self.binary_loss, batch_size)

    def predict_to(self, inputs: list[str], output: Path, **options: Any) -> None:
        write_predictions(output, self.predict(inputs, **options))

    @classmethod
    def convert(cls, source: Path) -> Self:
        """Read the `checkpoint.t7` of a ResNet-18 or -34."""
        backbone, tensors = from_original(read_state(source / "checkpoint.t7" if source.is_dir() else source))
        count = len(tensors.get("fc.bias", ())) or 1000
        facts = {
            "classes": imagenet_ids() if count == 1000 else list(map(str, range(count))),
            "network": BackboneSpec(backbone)._asdict(),
        }
        task = cls(backbone).create(facts | {"sizes": (224, 256), "resizes": False, "exif": False})
        load_exactly(task.net.backbone, tensors, source)
        return task

    def export_tensors(self) -> dict[str, torch.Tensor]:
        return self.net.final.state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["sizes"][0]
        return {"": Graph(self.net, {"images": torch.rand(2, 3, size, size)}, ["logits"])}


def _class_numbers(labels: Any) -> torch.Tensor:
    try:
        numbers = torch.as_tensor(labels)
    except (TypeError, ValueError):
        numbers = torch.empty(0, 0)
    if numbers.ndim != 1 or numbers.is_floating_point():
        raise UserError("A batch's label must be one whole number for each image: its class, from 0.")
    return numbers.long()
