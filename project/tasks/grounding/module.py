"""Referring grounding as a LightningModule."""

import hashlib
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from project.data.samples import Batch
from project.data.split_record import SplitRecord
from project.engine.arguments import validated
from project.engine.backbones import BackboneSpec, Normalise
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_exactly
from project.engine.distributed import from_all_ranks
from project.engine.intervals import Interval
from project.engine.optim.optimizer import ParameterGroup
from project.engine.scoring import Metrics, Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.engine.user_data import UserBatches, check_images
from project.errors import UserError
from project.files import PathLike, write_json_lines
from project.tasks.grounding import user_batches
from project.tasks.grounding.convert import PUBLISHED_FACTS, PUBLISHED_SETTINGS, published_text, renamed
from project.tasks.grounding.data import GroundingData
from project.tasks.grounding.loss import grounding_loss
from project.tasks.grounding.metrics import PrecisionAtIoU, detections, hits_interval, paired_iou, precisions
from project.tasks.grounding.network import anchors as anchor_sets
from project.tasks.grounding.network.context import ContextName
from project.tasks.grounding.network.darknet import load_darknet
from project.tasks.grounding.network.lbyl import LBYLNet, create_feature_backbone
from project.tasks.grounding.network.text import BiLSTM, TextEncoder, Transformer, describe_transformer
from project.tasks.grounding.predict import Match, ground, locate, read_queries
from project.tasks.grounding.results import Results
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import PADDING, SPECIAL, Tokeniser, build_vocabulary

log = logging.getLogger(__name__)

_INPUT_FACTS = ("image_size", "fill", "whole_pixels", "exif")

AnchorList = Annotated[list[tuple[PositiveFloat, PositiveFloat]], pydantic.Field(min_length=9, max_length=9)]


class Grounding(Task):
    """backbone, backbone_args: a timm name, or `yolov3` for Darknet-53 with its neck; and arguments for either.
        From Python, it may be a module that returns feature maps.
    text_encoder: `lstm` (`text_width` a direction), or a Hugging Face model's name or folder.
    text_lr: the text encoder's learning rate; by default the optimiser's for the LSTM, and a tenth of it otherwise.
    width, context: the fused maps' channels, and the context module; `None` gives the paper's baseline model.
    anchors: `fit` to the training boxes, a published set, or nine (width, height) in input pixels, largest first.
    scale_anchors: whether a published set is scaled from 416 pixels to the input size.
    box_weight: the weight of the box's squared error in the loss.
    mean, std, bgr: the RGB input normalisation, by default the backbone's own; and whether channels are then reversed.
    lagged_schedule: the original's learning rate: constant within an epoch, and an epoch late.
    score_shuffled: also score with the phrases shuffled, as a baseline.
    weights: may also be `yolov3.weights`. With anything but `None`, a Hugging Face encoder starts pretrained.
    """

    name = "grounding"
    default_optimizer = {"lr": 3e-4, "weight_decay": 0.01}
    default_schedule = {"warmup_fraction": 0.05}
    baseline = "shuffled_pr50"
    baseline_advice = "Label more images, train for longer, or start from a pretrained trunk and text encoder."
    batch_keys = GroundingData.sample_keys
    outputs = (".jsonl",)
    predict_example = "IMAGE --phrase 'the red square'"

    net: LBYLNet
    data: GroundingData
    _fetch_text = False  # whether the next build loads the text encoder's published weights

    def __init__(
        self,
        backbone: str | nn.Module = "resnet50.a1_in1k",
        *,
        backbone_args: Settings = None,
        text_encoder: str = "lstm",
        text_width: PositiveInt = 512,
        text_lr: NonNegativeFloat | None = None,
        freeze_text: bool = False,
        width: Annotated[int, pydantic.Field(ge=2)] = 256,
        context: ContextName | None = "p4",
        anchors: Literal["fit", "coco", "referit", "flickr"] | AnchorList = "fit",
        scale_anchors: bool = True,
        box_weight: NonNegativeFloat = 5.0,
        mean: tuple[float, float, float] | None = None,
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None,
        bgr: bool = False,
        lagged_schedule: bool = False,
        score_shuffled: bool = False,
        weights: PathLike | None = "pretrained",
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)
        self.backbone_spec = BackboneSpec(backbone, backbone_args)
        self.text_encoder, self.text_width = text_encoder, text_width
        self.text_lr, self.freeze_text = text_lr, freeze_text
        self.width, self.context, self.box_weight = width, context, box_weight
        self.anchors, self.scale_anchors = anchors, scale_anchors
        self.mean, self.std, self.bgr = mean, std, bgr
        self.lagged_schedule, self.score_shuffled = lagged_schedule, score_shuffled

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "pr50", "max"

    def derive(self, data: GroundingData, inherited: Facts | None) -> Facts:
        if not data.training and not inherited:
            raise UserError("A grounding model must be trained before it is scored. Give checkpoint=FILE.")
        facts = {key: getattr(data, key) for key in _INPUT_FACTS}
        if not data.training:
            return self._complete_facts(facts, (), np.empty((0, 2)), inherited)
        return self._complete_facts(facts, data.training.split.phrases, data.training.split.input_sizes(), inherited)

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        for image in user_batches.read_images(batches.first):
            check_images(image[None], normalised=self.mean is not None)
        facts = {key: getattr(self._datamodule or GroundingData, key) for key in _INPUT_FACTS}
        if self._datamodule is None:
            facts = {key: (inherited or facts)[key] for key in _INPUT_FACTS}
            facts["image_size"] = user_batches.common_input_size(batches.first) or facts["image_size"]
        phrases, sizes = user_batches.scan_batches(batches, facts["image_size"])
        # A random loader shows each rank other samples, and all ranks must build the same network.
        return from_all_ranks(self._complete_facts(facts, phrases, sizes, inherited))[0]

    def _complete_facts(
        self, facts: Facts, phrases: Iterable[str], sizes: np.ndarray, inherited: Facts | None
    ) -> Facts:
        """Add what follows from the training phrases, and from their boxes' `sizes` (N, 2) in input pixels."""
        name = self.text_encoder
        text = inherited["text"] if inherited and inherited["text"]["name"] == name else None
        self._fetch_text = text is None and self.weights is not None
        if name == "lstm":
            text = {"name": name, "vocabulary": build_vocabulary(phrases, text["vocabulary"] if text else SPECIAL)}
        return facts | {
            "text": text or describe_transformer(name),
            "anchors": self._anchor_sizes(facts["image_size"], sizes, inherited),
            "bgr": inherited["bgr"] if inherited else self.bgr,  # like the normalisation, part of the weights
            "darknet_sha256": inherited and inherited["darknet_sha256"],
        }

    def _anchor_sizes(self, image_size: int, box_sizes: np.ndarray, inherited: Facts | None) -> Any:
        if not isinstance(self.anchors, str):
            return self.anchors
        if self.anchors != "fit":
            scale = image_size / anchor_sets.PUBLISHED_AT if self.scale_anchors else 1
            return np.array(anchor_sets.PUBLISHED[self.anchors]) * scale
        if inherited:  # the heads have learnt these
            return np.array(inherited["anchors"]) * (image_size / inherited["image_size"])
        return anchor_sets.fit_anchors(box_sizes)

    def build(self, pretrained: bool) -> LBYLNet:
        spec, size, text_facts = self.backbone_spec, self.facts["image_size"], self.facts["text"]
        assert spec.backbone is not None
        backbone = create_feature_backbone(spec.backbone, pretrained, size, spec.backbone_args or {})
        self.tokeniser = Tokeniser(text_facts)
        text: TextEncoder
        if "vocabulary" in text_facts:
            text = BiLSTM(len(text_facts["vocabulary"]), self.text_width, self.text_width, self.text_width)
        else:
            text = Transformer(text_facts, self._fetch_text)
        text.requires_grad_(not self.freeze_text)
        normalise = Normalise.of(backbone.model if spec.is_module else backbone, self.mean, self.std)
        anchors = anchor_sets.Anchors(self.facts["anchors"], size)
        return LBYLNet(
            normalise, backbone, text, anchors, width=self.width, context=self.context, bgr=self.facts["bgr"]
        )

    def network_suits(self, facts: Facts) -> bool:
        return all(facts[key] == self.facts[key] for key in ("image_size", "text", "anchors", "bgr"))

    def known_split(self) -> SplitRecord:
        return self.split_record if Path(self.weights or "").suffix == ".weights" else super().known_split()

    def read_weights(self) -> dict[str, Any] | None:
        if (path := Path(self.weights or "").expanduser()).suffix != ".weights":
            return super().read_weights()
        if self.backbone_spec.backbone != "yolov3":
            raise UserError(f"model.weights: {path} is Darknet's. Add model.backbone=yolov3.")
        # The file is bare numbers, which only the built backbone can tell apart.
        return {ENTRY: {"task": "darknet"}, "darknet_file": path}

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        if path := source.get("darknet_file"):
            load_darknet(self.net.backbone, path)
            with path.open("rb") as file:
                self.facts["darknet_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
            return
        tensors = dict(source["state_dict"])
        table = "net.text.embedding.weight"
        if same_task and table in tensors and table in (fresh := self.state_dict()):
            known = tensors[table]
            if known.shape[1] == fresh[table].shape[1]:  # new words follow the known ones
                tensors[table] = torch.cat([known, fresh[table][len(known) :]])
        super().start_from(source | {"state_dict": tensors}, same_task)

    def advice(self) -> str | None:
        if self.facts["darknet_sha256"] and (getattr(self.data, "dataset", None) or "").startswith("refcoco"):
            return "yolov3.weights was trained on RefCOCO's evaluation images. Say so when you report these scores."
        if self.weights is None and (self.freeze_text or self.tokeniser.pieces):
            return "With model.weights=null the text encoder starts from random weights too."
        return None

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.net(images, tokens)

    def parameter_groups(self) -> list[ParameterGroup]:
        usual = self.optimizer_settings.lr / (10 if self.tokeniser.pieces else 1)
        rest = [module for module in self.net.children() if module is not self.net.text]
        return [
            ParameterGroup(rest),
            ParameterGroup(self.net.text, usual if self.text_lr is None else self.text_lr),
        ]

    def lr_factor(self, step: int) -> float:
        if not self.lagged_schedule:
            return super().lr_factor(step)
        epoch, epochs = step // self.steps_per_epoch - 1, math.ceil(self.total_steps / self.steps_per_epoch)
        warmup, start = self.schedule.warmup_epochs, self.schedule.warmup_start or 0.0
        if epoch < warmup and warmup:
            return start + (1 - start) * max(epoch, 0) / warmup
        return 1.0 if epoch <= warmup + 1 else (1 + math.cos(math.pi * (epoch - warmup) / (epochs - warmup))) / 2

    def on_train_start(self) -> None:
        if self.compiles and self.tokeniser.pieces:
            with self.predicting():  # transformers installs hooks in a model's first call, which cannot be traced
                self.net.text(self.tokeniser(["it"]).to(self.device))

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        # The text has a graph of its own, so that a new phrase length does not compile the trunk again.
        encode = self.fast(self.net.text) if self.tokeniser.pieces else self.net.text
        return self.fast(self._losses)(batch["image"], encode(batch["tokens"]), batch["box"])

    def _losses(self, images: torch.Tensor, sentences: torch.Tensor, boxes: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.net.score_candidates(self.net.encode_image(images), sentences)
        return grounding_loss(outputs, boxes, self.net.anchors, self.box_weight)

    def convert_batch(self, batch: Batch) -> Batch:
        return user_batches.with_boxes(user_batches.to_inputs(batch, self.facts, self.tokeniser), batch)

    def _locate(self, images: torch.Tensor, phrases: list[list[str]], letterboxes: list[Letterbox]) -> list[np.ndarray]:
        """Per image, (its phrases, 5): the likeliest xyxy box in image pixels, and its score."""
        pairs = len(images) if self.data is None else self.data.val_batch_size or min(self.data.batch_size, 256)
        found = locate(self.net, self.tokeniser, images, phrases, pairs * (4 if images.is_cuda else 1))
        return [
            np.c_[fit.to_image(rows[:, 0, :4]), rows[:, 0, 4]] for fit, rows in zip(letterboxes, found, strict=True)
        ]

    def measure(self, batch: Batch) -> Rows:
        """Metrics get a dict per image, as those of `torchmetrics.detection` do, with a box for each of its phrases."""
        if self.data is None:
            truth = list(batch["image_box"][:, None])
            found = self._locate(batch["image"], [[phrase] for phrase in batch["phrase"]], batch["letterbox"])
        else:
            samples, indices = self.data.validation, batch["index"]
            truth = [samples.split.boxes[samples.expressions[index]] for index in indices]
            phrases = [samples.phrases(index, self.score_shuffled) for index in indices]
            found = self._locate(batch["image"], phrases, samples.letterboxes(indices))
        rows: Rows = {"found": found}
        if self.data is not None and self.score_shuffled:
            shuffled = [paired_iou(boxes[1::2, :4], true) for boxes, true in zip(found, truth, strict=True)]
            rows = {"found": [boxes[::2] for boxes in found], "shuffled_iou": shuffled}
        rows["iou"] = [paired_iou(boxes[:, :4], true) for boxes, true in zip(rows["found"], truth, strict=True)]
        return rows | {"preds": list(map(detections, rows["found"])), "target": list(map(detections, truth))}

    def configure_metrics(self) -> Metrics:
        return {"": PrecisionAtIoU()}

    def score(self, rows: Rows) -> dict[str, float]:
        if "shuffled_iou" in rows:
            return {"shuffled_pr50": precisions(np.concatenate(rows["shuffled_iou"]))["pr50"]}
        if self.score_shuffled:
            log.info("There is no shuffled_pr50 for your own Dataset, whose phrases are only known batch by batch.")
        return {}

    def interval(self, score: float, rows: Rows) -> Interval | None:
        return hits_interval([ious > 0.5 for ious in rows["iou"]]) if "iou" in rows else None

    def report(self, rows: Rows, folder: Path) -> None:
        write_json_lines(folder / "predictions.jsonl", Results(self.data.validation, rows).records())

    def panel(self, rows: Rows) -> np.ndarray:
        return Results(self.data.validation, rows).panel()

    def predict_batch(self, batch: Batch) -> list[dict[str, torch.Tensor]]:
        """Per image, the `boxes` (P, 4) in its own pixels, `scores` (P,) and `labels` (P,) of its P phrases."""
        if self.data is None:
            inputs = user_batches.to_inputs(batch, self.facts, self.tokeniser)
            images, letterboxes, phrases = inputs["image"], inputs["letterbox"], [[text] for text in inputs["phrase"]]
        else:
            images, letterboxes = batch["image"], self.data.validation.letterboxes(batch["index"])
            phrases = [self.data.validation.phrases(index) for index in batch["index"]]
        return list(map(detections, self._locate(images.to(self.device), phrases, letterboxes)))

    @validated
    def predict(
        self,
        inputs: Any,
        phrase: list[str] | str | None = None,
        *,
        top_k: PositiveInt = 1,
        draw: PathLike | None = None,
        image_column: str = "image",
        phrase_column: str = "phrase",
        batch_size: PositiveInt = 32,
    ) -> list[Match]:
        """Find each phrase in each image, and each row's phrase in its image where an input is a table.

        phrase: what to find in each image; repeat it for more, or give a .csv or .jsonl table as the input
        top_k: boxes per phrase; all but the best go under "others"
        draw: a folder for a picture of each image with its boxes
        image_column: a table's column of image paths, which start from the table's folder
        phrase_column: a table's column of phrases
        batch_size: images, and phrases, handled at once
        """
        with self.predicting():
            phrases = [phrase] if isinstance(phrase, str) else phrase or []
            queries = read_queries(inputs, phrases, {"image": image_column, "phrase": phrase_column}, self.tokeniser)
            return ground(self.net, self.tokeniser, self.facts, queries, top_k=top_k, draw=draw, batch_size=batch_size)

    def predict_to(self, inputs: list[str], output: Path, **options: Any) -> None:
        with_others = options.get("top_k", 1) > 1
        write_json_lines(output, [match.record(with_others) for match in self.predict(inputs, **options)])

    @classmethod
    def convert(cls, source: Path, *, vocabulary: Path | None = None) -> Self:
        """Read a published `lbyl_*.pkl`.

        vocabulary: for an LSTM file, its data set's corpus.pth; for a BERT file, a local copy of bert-base-uncased
        """
        tensors = read_state(source, "params")
        text = published_text(source, tensors, vocabulary)
        task = cls(text_encoder=text["name"], **PUBLISHED_SETTINGS).create(PUBLISHED_FACTS | {"text": text})
        normalisation = task.net.normalise.state_dict(prefix="normalise.")
        load_exactly(task.net, renamed(tensors, task.net.backbone) | normalisation, source)
        return task

    def export_graphs(self) -> dict[str, Graph]:
        size, tokens = self.facts["image_size"], self.tokeniser(["the left one", "it"])
        tokens = torch.nn.functional.pad(tokens, (0, self.tokeniser.limit - tokens.shape[1]), value=PADDING)
        return {"": Graph(self.net, {"images": torch.rand(2, 3, size, size), "tokens": tokens}, ["boxes", "scores"])}
