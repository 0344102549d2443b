"""Classification as a LightningModule."""

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from project.data.framing import Framing
from project.data.samples import Batch
from project.data.windows import sides
from project.engine.arguments import Fraction, validated
from project.engine.backbones import BackboneSpec, Normalise
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.sources import backbone_settings, separate
from project.engine.checkpoint.weights import load_exactly, load_fitting, strip_prefix, with_positions_for
from project.engine.embedding_task import EmbeddingTask
from project.engine.intervals import Interval, share_interval
from project.engine.optim.layers import FineTuning
from project.engine.optim.optimizer import ParameterGroup
from project.engine.pretrained import LARGE_SET, finetune_or_scratch
from project.engine.recipes import RecipeChoice, Situation
from project.engine.scoring import Metrics, Rows
from project.engine.task_hooks import Facts, Graph, Settings
from project.engine.user_data import UserBatches, check_images, require_parts
from project.errors import SharedError, UserError, format_list
from project.files import PathLike
from project.tasks.imagenet import defaults, multi_label, probe, report, user_data
from project.tasks.imagenet.data import ImageNetData
from project.tasks.imagenet.loss import balancing_weights, classification_loss, targets
from project.tasks.imagenet.metrics import Accuracy, macro_auc, macro_f1, per_class
from project.tasks.imagenet.network import (
    Classifier,
    create_classifier,
    from_original,
    head_classes,
    head_layers,
    with_head_for,
)
from project.tasks.imagenet.predict import Prediction, classify, ranking, thresholds, write_predictions
from project.tasks.imagenet.wordnet import imagenet_ids, published_ids

_MAX_AUC_CLASSES = 100  # the score keeps each image's probability of each class


class ImageNet(EmbeddingTask):
    """backbone: a timm name, file or `hf-hub:` name, or one of `CLASSIC`; by default that of `weights`, or resnet18.
        From Python, it may be a module, which gets a new last layer unless it has one output for each class.
    backbone_args: arguments for `timm.create_model`.
    small_stem: a 3x3 stem without pooling, for images of about 32 pixels.
    freeze_backbone: train only the last layer, with batch norm's statistics fixed.
    fit_head: before the first step, fit the last layer to the frozen backbone's features, and score that.
    full_lr_error: if the fitted head's cross-validated error is below this, learning rates shrink in proportion.
    backbone_lr, layer_decay, frozen_share, freeze_norms: see `FineTuning`.
    class_weights: the loss's weight for each class, by name; or `balanced`, against each class's frequency.
    loss, smoothing: cross-entropy or binary cross-entropy, and the share of each target that is spread evenly.
    ema, ema_every: the decay of a running average of the weights, and the steps between its updates.
    mirror: in evaluation, average the logits of the image and its mirror image.
    mean, std: the input normalisation; by default that of the weights or the backbone.
    classes: their names or number, for your own Dataset or DataLoader; by default they are read from it.
    """

    name = "imagenet"
    default_optimizer = {"name": "sgd", "lr": 0.1, "weight_decay": 1e-4}
    default_schedule = {"warmup_fraction": 0.05}
    baseline_advice = "Start from pretrained weights (recipe=imagenet/finetune), train for longer, or check the labels."
    batch_keys = ImageNetData.sample_keys
    outputs = (".csv", ".jsonl", ".npz")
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
        fit_head: bool = False,
        full_lr_error: PositiveFloat | None = None,
        backbone_lr: NonNegativeFloat | None = None,
        layer_decay: Fraction = 1.0,
        frozen_share: Fraction = 0.0,
        freeze_norms: bool = False,
        class_weights: Literal["balanced"] | dict[str | int, NonNegativeFloat] | None = None,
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
        backbone, weights = separate(backbone, weights)
        super().__init__(weights, optimizer, schedule)
        self.backbone_spec = BackboneSpec(backbone, backbone_args, small_stem)
        self.freeze_backbone, self.mirror, self.mean, self.std = freeze_backbone, mirror, mean, std
        self.tuning = FineTuning(backbone_lr, layer_decay, frozen_share, freeze_norms)
        self.fit_head, self.full_lr_error, self._head_is_new = fit_head, full_lr_error, True
        self.loss_name, self.smoothing, self.class_weights = loss, smoothing, class_weights
        self.ema, self.ema_every = ema, ema_every
        self.given_classes = list(map(str, range(classes))) if isinstance(classes, int) else classes

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "map" if self.multi_label else "top1", "max"

    @property
    def baseline(self) -> str:  # type: ignore[override]
        return "chance_map" if self.multi_label else "majority_top1"

    @property
    def multi_label(self) -> bool:
        return self.facts.get("multi_label", False)

    @property
    def binary_loss(self) -> bool:
        return self.multi_label or self.loss_name == "bce"

    @property
    def scores_start(self) -> bool:
        return self.fit_head

    @classmethod
    def choose_recipe(cls, situation: Situation) -> RecipeChoice:
        return finetune_or_scratch("imagenet", situation, situation.count_images(LARGE_SET))

    @classmethod
    def suggest_settings(cls, situation: Situation) -> dict[str, Any]:
        return defaults.suggest_settings(situation)

    def derive(self, data: ImageNetData, inherited: Facts | None) -> Facts:
        if self.given_classes and data.training:
            raise UserError("model.classes is for your own Dataset. To name numbered classes, set data.class_file.")
        network = self._network(inherited)
        classes = data.classes if data.training else self._trained_classes(network["backbone"], data, inherited)
        if hasattr(self, "net") and set(classes) <= set(self.facts["classes"]):
            classes = self.facts["classes"]  # a model that trains on with some of its classes keeps the others
        facts = {"classes": classes, "network": network, "exif": data.exif} | data.framing.facts
        facts["resizes"] = {sides(data.image_size), sides(data.start_size or data.image_size)} != {
            sides(data.framing.size)
        }
        if inherited and not data.training:
            return facts | {
                key: inherited[key] for key in ("multi_label", "thresholds", "thresholds_from") if key in inherited
            }
        self._head_is_new = not (inherited and set(classes) <= set(inherited["classes"]))
        return facts | {"multi_label": data.has_tags}

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        require_parts(batches.first, "image", "label")
        check_images(batches.first["image"], normalised=self.mean is not None)
        classes = self.given_classes or user_data.find_classes(batches, (inherited or {}).get("classes"))
        height, width = batches.first["image"].shape[2:]
        facts = Framing(height if height == width else (height, width), min(height, width)).facts
        facts |= {"resizes": False, "exif": True, "multi_label": user_data.as_labels(batches.first["label"]).ndim == 2}
        if self.class_weights == "balanced":
            facts["class_weights"] = balancing_weights(user_data.all_labels(batches), len(classes))
        return {"classes": classes, "network": self._network(inherited)} | facts

    def convert_batch(self, batch: Batch) -> Batch:
        require_parts(batch, "image", "label")
        labels = user_data.as_labels(batch["label"])
        return batch | {"label": labels, "own_share": torch.ones((), device=labels.device)}

    def _network(self, inherited: Facts | None) -> Facts:
        """The backbone's settings, which follow `weights` unless a backbone was given."""
        spec = self.backbone_spec
        if self.freeze_backbone and self.weights is None and not (inherited or spec.is_module):
            raise UserError("A frozen backbone needs model.weights: a SimCLR checkpoint, or pretrained.")
        if spec.backbone is None and inherited:
            return inherited["network"]
        return backbone_settings(spec, self.read_weights() if spec.backbone is None else None)

    def _trained_classes(self, backbone: str, data: ImageNetData, inherited: Facts | None) -> list[str]:
        """The classes of weights that are evaluated as they are."""
        if inherited:
            return inherited["classes"]
        source = self.read_weights()
        known = published_ids(backbone) if self.weights == "pretrained" else head_classes(source) if source else []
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
        return Classifier(normalise, backbone, self.tuning, self.freeze_backbone, self.ema is not None, self.mirror)

    def network_suits(self, facts: Facts) -> bool:
        fixed_size = getattr(self.net.backbone, "pretrained_cfg", {}).get("fixed_input_size")
        return all(facts[key] == self.facts[key] for key in ("classes", *(("sizes", "resizes") if fixed_size else ())))

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        tensors, backbone = strip_prefix(source["state_dict"], "net."), self.net.backbone
        trunk = strip_prefix(tensors, "average.") or strip_prefix(tensors, "backbone.")
        known = source[ENTRY]["facts"]["classes"] if same_task else head_classes(source)
        trunk = with_positions_for(backbone, with_head_for(backbone, self.facts["classes"], trunk, known))
        heads = tuple(f"{name}." for name in head_layers(backbone))
        trunk = {name: tensor for name, tensor in backbone.state_dict().items() if name.startswith(heads)} | trunk
        # A frozen layer that kept its random start would spoil the probe.
        (load_exactly if self.freeze_backbone else load_fitting)(backbone, trunk, source["name"])
        self.net.normalise.load_state_dict(strip_prefix(tensors, "normalise."), strict=False)
        self.net.final.load_state_dict(backbone.state_dict())

    def parameter_groups(self) -> list[ParameterGroup]:
        return self.tuning.groups([self.net], self.net.backbone, head_layers(self.net.backbone).values(), self.lr)

    def begin_training(self) -> None:
        self.net.class_weights = self._loss_weights()
        super().begin_training()

    def _loss_weights(self) -> torch.Tensor | None:
        classes = self.facts["classes"]
        if isinstance(self.class_weights, dict):
            given = {str(name): weight for name, weight in self.class_weights.items()}
            if unknown := sorted(given.keys() - set(classes)):
                raise SharedError(
                    f"model.class_weights names {format_list(unknown)}, but the classes are {format_list(classes)}."
                )
            return torch.tensor([given.get(name, 1.0) for name in classes], device=self.device)
        if self.class_weights is None:
            return None
        if self.data is None:
            return torch.tensor(self.facts["class_weights"], device=self.device)
        self.data.follow(self.facts)
        return torch.tensor(
            balancing_weights(torch.from_numpy(self.data.training.labels), len(classes)), device=self.device
        )

    def before_first_step(self) -> None:
        if not (self.fit_head and self._head_is_new):
            return
        if self.data is None:
            raise SharedError("fit_head needs an ImageNetData that reads files. With your own Dataset, leave it off.")
        samples, weights = self.data.plain_training(), self.net.class_weights
        if self.data.balanced and weights is None:
            weights = torch.tensor(balancing_weights(torch.from_numpy(samples.labels), len(self.facts["classes"])))
        weights = None if weights is None else weights.to(self.device)
        if (scale := probe.fit_head(self.net, samples, self.binary_loss, weights, self.full_lr_error)) < 1:
            self.facts["lr_scale"] = scale
        self._head_is_new = False

    def lr_factor(self, step: int) -> float:
        return super().lr_factor(step) * self.facts.get("lr_scale", 1.0)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.net(images)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": self.fast(self._loss)(batch["image"], batch["label"], batch["own_share"])}

    def _loss(self, images: torch.Tensor, labels: torch.Tensor, own_share: torch.Tensor) -> torch.Tensor:
        logits = self.net(images)
        return classification_loss(
            logits,
            targets(labels, own_share, logits.shape[1], self.smoothing),
            self.binary_loss,
            self.net.class_weights,
        )

    def after_step(self) -> None:
        updates, between = divmod(self.position.step, self.ema_every)
        if self.ema is not None and not between:
            # Early on the decay is lower, so that the average is never mostly the random start.
            self.net.update_average(min(self.ema, (updates - 1) / (updates + 9)))
        elif self.ema is not None and not updates:
            self.net.update_average(0)

    def measure(self, batch: Batch) -> Rows:
        """Metrics get each class's probability (N, classes), and the labels: (N,), or multi-label (N, classes)."""
        logits, labels = self.net(batch["image"]), batch["label"]
        ranked, probability = ranking(logits, 5, self.binary_loss)
        if self.multi_label:
            shares = logits.sigmoid()
            loss = F.binary_cross_entropy_with_logits(logits, labels.float(), reduction="none").mean(1)
        else:
            shares, loss = logits.softmax(1), F.cross_entropy(logits, labels, reduction="none")
        rows = {"ranked": ranked, "probability": probability, "loss": loss, "label": labels}
        if self.multi_label or logits.shape[1] <= _MAX_AUC_CLASSES:
            rows["probabilities"] = shares
        return rows | {"preds": shares, "target": labels.long()}

    def configure_metrics(self) -> Metrics:
        count = len(self.facts["classes"])
        return {} if self.multi_label else {"top1": Accuracy(count), "top5": Accuracy(count, 5)}

    def score(self, rows: Rows) -> dict[str, float]:
        labels, count, loss = rows["label"], len(self.facts["classes"]), {"loss": rows["loss"].double().mean().item()}
        if self.multi_label:
            rows["present"] = self._present_classes(rows["probabilities"], labels)
            scores = multi_label.scores(rows["probabilities"], rows["present"], labels) | loss
            return scores | macro_auc(rows["probabilities"], labels)
        counts, shares = per_class(rows["ranked"][:, 0], labels, count)
        scores = {"majority_top1": int(counts.max()) / len(labels)} | loss
        scores |= {
            "mean_class_top1": shares.nanmean().item(),
            "macro_f1": macro_f1(rows["ranked"][:, 0], labels, count),
        }
        return scores | (macro_auc(rows["probabilities"], F.one_hot(labels, count)) if "probabilities" in rows else {})

    def _present_classes(self, probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Validation during training chooses the thresholds, which then must not be judged on those same images."""
        key = self.data and self.data.validation_key
        if self.trainer.state.fn == "fit":
            self.facts["thresholds"] = multi_label.best_thresholds(probabilities, labels).tolist()
            self.facts["thresholds_from"] = key
        elif self.facts.get("thresholds_from", "") != key or (key is None and self.split_name == "test"):
            return probabilities > thresholds(self.facts)
        return multi_label.cross_fitted(probabilities, labels)

    def interval(self, score: float, rows: Rows) -> Interval | None:
        if self.multi_label:
            return multi_label.map_interval(rows["probabilities"], rows["label"])
        return share_interval(score, len(rows["index"]))

    def report(self, rows: Rows, folder: Path) -> None:
        if self.multi_label:
            report.write_multi_label_reports(rows, self.data, self.facts, folder)
        else:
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

    def plain_view(self, image: np.ndarray) -> np.ndarray:
        return Framing.of(self.facts).view(image)

    def features(self, images: torch.Tensor) -> torch.Tensor:
        return self.net.head_inputs(self.net.final, images)[0]

    def write_predictions(self, inputs: list[str], output: Path, **options: Any) -> None:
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
        return {"": Graph(self.net, {"images": torch.rand(2, 3, *sides(self.facts["sizes"][0]))}, ["logits"])}
