"""Classification as a LightningModule."""

import shlex
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F

from project.data.samples import Batch
from project.engine.arguments import Count, Positive, Share
from project.engine.backbones import Normalise, create_backbone, published_settings
from project.engine.checkpoint import ENTRY, read_checkpoint, read_state
from project.engine.rows import Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.engine.weights import load_exactly, load_fitting, under
from project.errors import UserError, some
from project.files import PathLike
from project.tasks.imagenet import report
from project.tasks.imagenet.classic_networks import CLASSIC
from project.tasks.imagenet.data import ImageNetData
from project.tasks.imagenet.loss import classification_loss, targets
from project.tasks.imagenet.metrics import accuracy, per_class
from project.tasks.imagenet.network import Classifier, from_original, head_layers, with_head_for
from project.tasks.imagenet.predict import Prediction, classify, ranking, write_predictions
from project.tasks.imagenet.wordnet import imagenet_ids, published_ids

_SMALL_SET = 20_000  # images, below which a pretrained start is far better
_NETWORK_KEYS = ("backbone", "backbone_args", "small_stem")


class ImageNet(Task):
    """backbone: a timm name or one of `CLASSIC`. By default it is that of the `weights` checkpoint, or resnet18.
    backbone_args: arguments for `timm.create_model`.
    small_stem: a 3x3 stem without pooling, for images of about 32 pixels.
    freeze_backbone: train only the last layer, with batch norm's statistics fixed.
    loss, smoothing: cross-entropy or binary cross-entropy, and the share of each target that is spread evenly.
    ema, ema_every: the decay of a running average of the weights, and the steps between its updates.
    mirror: in evaluation, average the logits of the image and its mirror image.
    mean, std: the input normalisation; by default that of the weights or the backbone.
    """

    name = "imagenet"
    default_optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": 1e-4}
    default_schedule = {"warmup_fraction": 0.05}
    outputs = (".csv", ".jsonl")
    predict_example = "IMAGES"

    net: Classifier
    data: ImageNetData

    def __init__(
        self,
        backbone: str | None = None,
        *,
        backbone_args: Settings = None,
        small_stem: bool = False,
        freeze_backbone: bool = False,
        loss: Literal["ce", "bce"] = "ce",
        smoothing: Share = 0.1,
        ema: Share | None = None,
        ema_every: Count = 1,
        mirror: bool = False,
        mean: tuple[float, float, float] | None = None,
        std: tuple[Positive, Positive, Positive] | None = None,
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "top1", "max"

    def derive(self, data: ImageNetData, inherited: Facts | None) -> Facts:
        if self.settings.freeze_backbone and self.weights is None:
            raise UserError("A frozen backbone needs model.weights: a SimCLR checkpoint, or pretrained.")
        network = self._network(inherited)
        classes = data.classes if data.training else self._trained_classes(network["backbone"], data, inherited)
        return {
            "classes": classes,
            "network": network,
            "sizes": data.validation_sizes,
            "resizes": {data.image_size, data.start_size or data.image_size} != {data.validation_sizes[0]},
            "exif": data.exif,
            "held_out": data.held_out if data.training or not inherited else inherited["held_out"],
        }

    def _network(self, inherited: Facts | None) -> Facts:
        chosen = self.arguments
        if chosen["backbone"] is None and inherited:
            return inherited["network"]
        if chosen["backbone"] is None and self.weights not in (None, "pretrained"):
            chosen = read_checkpoint(self.weights or "")["hyper_parameters"]
        return {key: chosen.get(key) for key in _NETWORK_KEYS} | {"backbone": chosen.get("backbone") or "resnet18"}

    def _trained_classes(self, backbone: str, data: ImageNetData, inherited: Facts | None) -> list[str]:
        """The classes of weights that are evaluated as they are."""
        if inherited:
            return inherited["classes"]
        known = published_ids(backbone) if self.weights == "pretrained" else []
        if strangers := sorted(set(data.classes) - set(known)):
            raise UserError(
                f"These weights have no head for the classes {some(strangers)}. A pretrained head goes by WordNet ids "
                "such as n01440764 (for ImageNet's class numbers, add data.class_file=imagenet). For other classes, "
                "train one: python -m project.train recipe=imagenet/finetune data.root=FOLDER"
            )
        return known

    def build(self, pretrained: bool) -> Classifier:
        own, classes = self.settings, self.facts["classes"]
        name, arguments, small_stem = (self.facts["network"][key] for key in _NETWORK_KEYS)
        if name in CLASSIC:
            if pretrained or arguments or small_stem:
                raise UserError(f"{name} has no pretrained weights, model.backbone_args or model.small_stem.")
            backbone = CLASSIC[name](len(classes))
        else:
            arguments = dict(arguments or {})
            if self.facts["resizes"] and published_settings(name).fixed_input_size:
                arguments["dynamic_img_size"] = True
            common = (self.facts["sizes"][0], bool(small_stem))
            backbone = create_backbone(name, False, *common, **arguments, num_classes=len(classes))
            if pretrained:
                tensors = create_backbone(name, True, *common, **arguments).state_dict()
                backbone.load_state_dict(with_head_for(backbone, classes, tensors, published_ids(name)), strict=False)
        normalise = Normalise.of(backbone, own.mean, own.std)
        return Classifier(normalise, backbone, own.freeze_backbone, own.ema is not None, own.mirror)

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        tensors, backbone = under(source["state_dict"], "net."), self.net.backbone
        trunk = under(tensors, "average.") or under(tensors, "backbone.")
        if same_task:
            trunk = with_head_for(backbone, self.facts["classes"], trunk, source[ENTRY]["facts"]["classes"])
        heads = tuple(f"{name}." for name in head_layers(backbone))
        trunk = {name: tensor for name, tensor in backbone.state_dict().items() if name.startswith(heads)} | trunk
        # A frozen layer that kept its random start would spoil the probe.
        (load_exactly if self.settings.freeze_backbone else load_fitting)(backbone, trunk, self.weights)
        if not (self.settings.mean or self.settings.std):
            self.net.normalise.load_state_dict(under(tensors, "normalise."), strict=False)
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
        soft = targets(labels, own_share, logits.shape[1], self.settings.smoothing)
        return classification_loss(logits, soft, self.settings.loss == "bce")

    def after_step(self) -> None:
        updates, between = divmod(self.position.step, self.settings.ema_every)
        if self.settings.ema is not None and not between:
            # Early on the decay is lower, so that the average is never mostly the random start.
            self.net.update_average(min(self.settings.ema, (updates - 1) / (updates + 9)))
        elif self.settings.ema is not None and not updates:
            self.net.update_average(0)

    def measure(self, batch: Batch) -> Rows:
        logits = self.net(batch["image"])
        ranked, probability = ranking(logits, 5, self.settings.loss == "bce")
        loss = F.cross_entropy(logits, batch["label"], reduction="none")
        return {"ranked": ranked, "probability": probability, "loss": loss, "label": batch["label"]}

    def score(self, rows: Rows) -> dict[str, float]:
        counts, shares = per_class(rows["ranked"], rows["label"], len(self.facts["classes"]))
        return {
            "top1": accuracy(rows["ranked"], rows["label"], 1),
            "majority_top1": int(counts.max()) / len(rows["label"]),
            "top5": accuracy(rows["ranked"], rows["label"], 5),
            "loss": rows["loss"].double().mean().item(),
            "mean_class_top1": shares.nanmean().item(),
        }

    def report(self, rows: Rows, folder: Path) -> None:
        report.write_reports(rows, self.data, self.facts["classes"], folder)

    def panel(self, rows: Rows) -> np.ndarray:
        return report.panel(rows, self.data, self.facts["classes"])

    def predict(self, inputs: Any, *, top: int = 5, batch_size: int = 64) -> list[Prediction]:
        """Classify images and folders of them."""
        with self.predicting():
            return classify(self.net, self.facts, inputs, top, self.settings.loss == "bce", batch_size)

    def predict_to(self, inputs: list[str], output: Path, *, top: Count = 5, batch_size: Count = 64) -> None:
        """top: how many classes to list for each image
        batch_size: images classified at once
        """
        write_predictions(output, self.predict(inputs, top=top, batch_size=batch_size))

    @classmethod
    def convert(cls, source: Path) -> Self:
        """Read the `checkpoint.t7` of a ResNet-18 or -34."""
        backbone, tensors = from_original(read_state(source / "checkpoint.t7" if source.is_dir() else source))
        count = len(tensors.get("fc.bias", ())) or 1000
        facts = {
            "classes": imagenet_ids() if count == 1000 else list(map(str, range(count))),
            "network": dict.fromkeys(_NETWORK_KEYS) | {"backbone": backbone},
        }
        task = cls(backbone).create(facts | {"sizes": (224, 256), "resizes": False, "exif": False, "held_out": []})
        load_exactly(task.net.backbone, tensors, source)
        return task

    def export_tensors(self) -> dict[str, torch.Tensor]:
        return self.net.final.state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["sizes"][0]
        return {"": Graph(self.net, {"images": torch.rand(2, 3, size, size)}, ["logits"])}
