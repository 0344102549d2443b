"""Referring grounding as a LightningModule."""

import hashlib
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
from project.engine.arguments import Fraction, validated
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_exactly, uncompiled
from project.engine.distributed import from_all_ranks
from project.engine.intervals import Interval
from project.engine.optim.optimizer import ParameterGroup
from project.engine.recipes import RecipeChoice, Situation
from project.engine.scoring import Metrics, Rows
from project.engine.task import Task
from project.engine.task_hooks import Facts, Graph, Settings
from project.engine.user_data import UserBatches, check_images
from project.errors import UserError
from project.files import PathLike, write_json_lines
from project.tasks.grounding import user_batches
from project.tasks.grounding.building import build_frozen, build_lbyl, check_settings, network_facts
from project.tasks.grounding.convert import PUBLISHED_FACTS, PUBLISHED_SETTINGS, published_text, renamed
from project.tasks.grounding.data import GroundingData
from project.tasks.grounding.features import FeatureStore, TrainingImages
from project.tasks.grounding.loss import cell_loss, grounding_loss
from project.tasks.grounding.metrics import PrecisionAtIoU, detections, hits_interval
from project.tasks.grounding.network.context import ContextName
from project.tasks.grounding.network.darknet import load_darknet
from project.tasks.grounding.network.frozen import encoders_are_frozen, half_encoders
from project.tasks.grounding.predict import Match, ground, locate, phrase_encoder, read_queries
from project.tasks.grounding.recipes import choose_recipe, suggest_settings
from project.tasks.grounding.results import Results, baselines_and_groups, result_rows
from project.tasks.grounding.schedule import lagged_factor
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import PADDING, Tokeniser

_INPUT_FACTS = ("image_size", "fill", "whole_pixels", "exif", "stretch")

AnchorList = Annotated[list[tuple[PositiveFloat, PositiveFloat]], pydantic.Field(min_length=9, max_length=9)]


class Grounding(Task):
    """architecture: `lbyl` trains all of LBYL-Net, and `frozen` a small head on frozen encoders.
    backbone, backbone_args: a timm name, or `yolov3` for Darknet-53 with its neck; and arguments for either. For
        `frozen` it may be a SigLIP model's name or folder. From Python, it may be a module that returns feature maps.
    word_fusion, alignment: whether `frozen` uses single words, and SigLIP's own match of the phrase with each cell.
    text_encoder: `lstm` (`text_width` a direction), or a Hugging Face model's name or folder.
    text_lr: the text encoder's learning rate; by default the optimiser's for the LSTM, and a tenth of it otherwise.
    width, context: the fused maps' channels, and the context module; `None` gives the paper's baseline model.
    anchors: `fit` to the training boxes, a published set, or nine (width, height) in input pixels, largest first.
    scale_anchors: whether a published set is scaled from 416 pixels to the input size.
    box_weight: the weight of the box's squared error in the loss.
    mean, std, bgr: the RGB input normalisation, by default the backbone's own; and whether channels are then reversed.
    lagged_schedule: the original's learning rate: constant within an epoch, and an epoch late.
    score_shuffled: has no effect, since the baselines are always scored.
    weights: may also be `yolov3.weights`. With anything but `None`, a Hugging Face encoder starts pretrained.
    """

    name = "grounding"
    default_optimizer = {"lr": 3e-4, "weight_decay": 0.01}
    default_schedule = {"warmup_fraction": 0.05}
    baseline = "shuffled_pr50"
    baseline_advice = "Label more images, train for longer, or use pretrained encoders: recipe=grounding/small."
    batch_keys = GroundingData.sample_keys
    outputs = (".jsonl",)
    predict_example = "IMAGE --phrase 'the red square'"

    data: GroundingData
    _fetch_text = False  # whether the next build loads the text encoder's published weights

    def __init__(
        self,
        backbone: str | nn.Module = "resnet50.a1_in1k",
        *,
        architecture: Literal["lbyl", "frozen"] = "lbyl",
        backbone_args: Settings = None,
        text_encoder: str = "lstm",
        text_width: PositiveInt = 512,
        text_lr: NonNegativeFloat | None = None,
        freeze_text: bool = False,
        width: Annotated[int, pydantic.Field(ge=2)] = 256,
        context: ContextName | None = "p4",
        word_fusion: bool = True,
        alignment: bool = True,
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
        check_settings(self.settings)
        self.architecture, self.text_lr, self.box_weight = architecture, text_lr, box_weight
        self.lagged_schedule = lagged_schedule
        self._features = FeatureStore()

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "pr50", "max"

    @classmethod
    def choose_recipe(cls, situation: Situation) -> RecipeChoice:
        return choose_recipe(situation)

    @classmethod
    def suggest_settings(cls, situation: Situation) -> dict[str, Any]:
        return suggest_settings(situation)

    def derive(self, data: GroundingData, inherited: Facts | None) -> Facts:
        if not data.training and not inherited:
            raise UserError("A grounding model must be trained before it is scored. Give checkpoint=FILE.")
        facts = {key: getattr(data, key) for key in _INPUT_FACTS}
        if not data.training:
            return self._complete_facts(facts, (), np.empty((0, 2)), inherited)
        return self._complete_facts(facts, data.training.split.phrases, data.training.split.input_sizes(), inherited)

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        for image in user_batches.read_images(batches.first):
            check_images(image[None], normalised=self.settings.mean is not None)
        facts = {key: getattr(self._datamodule or GroundingData, key) for key in _INPUT_FACTS}
        if self._datamodule is None:
            facts = {key: (inherited or {}).get(key, usual) for key, usual in facts.items()}
            facts["image_size"] = user_batches.common_input_size(batches.first) or facts["image_size"]
        phrases, sizes = user_batches.scan_batches(batches, facts["image_size"])
        # A random loader shows each rank other samples, and all ranks must build the same network.
        return from_all_ranks(self._complete_facts(facts, phrases, sizes, inherited))[0]

    def _complete_facts(self, facts: Facts, phrases: Iterable[str], sizes: np.ndarray, old: Facts | None) -> Facts:
        self._fetch_text = self.weights is not None and not (old and old["text"]["name"] == self.settings.text_encoder)
        return facts | network_facts(self.settings, facts["image_size"], phrases, sizes, old)

    def build(self, pretrained: bool) -> nn.Module:
        self.tokeniser = Tokeniser(self.facts["text"])
        build = build_frozen if self.architecture == "frozen" else build_lbyl
        return build(self.settings, self.facts, pretrained, self._fetch_text)

    def network_suits(self, facts: Facts) -> bool:
        return all(facts[key] == self.facts[key] for key in ("image_size", "text", "anchors", "bgr"))

    def backbone(self) -> nn.Module:
        return self.net.backbone.model if self.architecture == "frozen" else self.net.backbone

    def known_split(self) -> SplitRecord:
        return self.split_record if Path(self.weights or "").suffix == ".weights" else super().known_split()

    def read_weights(self) -> dict[str, Any] | None:
        if (path := Path(self.weights or "").expanduser()).suffix != ".weights":
            return super().read_weights()
        if self.settings.backbone != "yolov3":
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
        if self.weights is None and (self.settings.freeze_text or self.tokeniser.pieces):
            return "With model.weights=null the text encoder starts from random weights too."
        return None

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.net(images, tokens)

    def parameter_groups(self) -> list[ParameterGroup]:
        usual = self.optimizer_settings.lr / (10 if self.tokeniser.pieces else 1)
        rest = [module for module in self.net.children() if module is not self.net.text]
        return [ParameterGroup(rest), ParameterGroup(self.net.text, usual if self.text_lr is None else self.text_lr)]

    def lr_factor(self, step: int) -> float:
        if not self.lagged_schedule:
            return super().lr_factor(step)
        return lagged_factor(self.schedule, step, self.total_steps, self.steps_per_epoch)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self._features = FeatureStore()  # the encoders may be others

    def on_train_start(self) -> None:
        if isinstance(self.data and self.data.training, TrainingImages):
            self._features.of(self.net, self.tokeniser, self.data.training).calibrate()
        if self.compiles and self.tokeniser.pieces:
            with self.predicting():  # transformers installs hooks in a model's first call, which cannot be traced
                self.net.text(self.tokeniser(["it"]).to(self.device))

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        if "image" not in batch:
            features = self._features.of(self.net, self.tokeniser, self.data.training)
            return self.fast(self._frozen_losses)(*features.of_batch(batch), batch["box"])
        # The text has a graph of its own, so that a new phrase length does not compile the trunk again.
        phrases = (self.fast(self.net.text) if self.tokeniser.pieces else self.net.text)(batch["tokens"])
        if self.architecture == "lbyl":
            return self.fast(self._losses)(batch["image"], phrases, batch["box"])
        images = self.fast(self.net.image_features)(batch["image"])
        self.net.calibrate_once(images, phrases)
        return self.fast(self._frozen_losses)(images, phrases[:, None], batch["box"][:, None])

    def _losses(self, images: torch.Tensor, sentences: torch.Tensor, boxes: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = self.net.score_candidates(self.net.encode_image(images), sentences)
        return grounding_loss(outputs, boxes, self.net.anchors, self.box_weight)

    def _frozen_losses(self, images: torch.Tensor, phrases: torch.Tensor, boxes: torch.Tensor) -> dict[str, Any]:
        proposals, cells = self.net.propose(images), self.net.proposer.cells
        return cell_loss(self.net.matcher(proposals, phrases), proposals.boxes, cells, boxes / self.net.size)

    def convert_batch(self, batch: Batch) -> Batch:
        return user_batches.with_boxes(user_batches.to_inputs(batch, self.facts, self.tokeniser), batch)

    def _locate(self, batch: Batch, phrases: list[list[str]], letterboxes: list[Letterbox]) -> list[np.ndarray]:
        """Per image, (its phrases, 5): the likeliest xyxy box in image pixels, and its score."""
        if self.data and self.data.caches and self.architecture == "frozen" and encoders_are_frozen(self.net):
            features = self._features.of(self.net, self.tokeniser, self.data.validation)
            levels, encode = self.net.propose(features.images(batch["index"])), features.phrases
        else:
            levels = self.net.encode_image(batch["image"].to(self.device))
            encode = phrase_encoder(self.net, self.tokeniser)  # type: ignore[assignment]
        pairs = len(phrases) if self.data is None else self.data.val_batch_size or min(self.data.batch_size, 256)
        found = locate(self.net, levels, encode, phrases, pairs * (4 if self.device.type == "cuda" else 1))
        return [
            np.c_[fit.to_image(rows[:, 0, :4]), rows[:, 0, 4]] for fit, rows in zip(letterboxes, found, strict=True)
        ]

    def measure(self, batch: Batch) -> Rows:
        """Metrics get a dict per image, as those of `torchmetrics.detection` do, with a box for each of its phrases."""
        if self.data is None:
            truth, letterboxes = list(batch["image_box"][:, None]), batch["letterbox"]
            phrases = [[phrase] for phrase in batch["phrase"]]
            return result_rows(self._locate(batch, phrases, letterboxes), truth, phrases, letterboxes)
        samples, indices = self.data.validation, batch["index"]
        truth = [samples.split.boxes[samples.expressions[index]] for index in indices]
        letterboxes = samples.letterboxes(indices)
        found = self._locate(batch, [samples.phrases(index, with_shuffled=True) for index in indices], letterboxes)
        return result_rows(found, truth, list(map(samples.phrases, indices)), letterboxes, with_shuffled=True)

    def configure_metrics(self) -> Metrics:
        return {"": PrecisionAtIoU()}

    def score(self, rows: Rows) -> dict[str, float]:
        baselines, groups = baselines_and_groups(rows)
        self.baseline = max(baselines, key=baselines.__getitem__)
        return baselines | groups

    def interval(self, score: float, rows: Rows) -> Interval | None:
        return hits_interval([ious > 0.5 for ious in rows["iou"]])

    def report(self, rows: Rows, folder: Path) -> None:
        write_json_lines(folder / "predictions.jsonl", Results(self.data.validation, rows).records())

    def panel(self, rows: Rows) -> np.ndarray:
        return Results(self.data.validation, rows).panel()

    def predict_batch(self, batch: Batch) -> list[dict[str, torch.Tensor]]:
        """Per image, the `boxes` (P, 4) in its own pixels, `scores` (P,) and `labels` (P,) of its P phrases."""
        if self.data is None:
            batch = user_batches.to_inputs(batch, self.facts, self.tokeniser)
            letterboxes, phrases = batch["letterbox"], [[text] for text in batch["phrase"]]
        else:
            letterboxes = self.data.validation.letterboxes(batch["index"])
            phrases = [self.data.validation.phrases(index) for index in batch["index"]]
        return list(map(detections, self._locate(batch, phrases, letterboxes)))

    @validated
    def predict(
        self,
        inputs: Any,
        phrase: list[str] | str | None = None,
        *,
        top: PositiveInt = 1,
        top_k: PositiveInt = 1,
        min_score: Fraction = 0.0,
        draw: PathLike | None = None,
        image_column: str = "image",
        phrase_column: str = "phrase",
        batch_size: PositiveInt = 32,
    ) -> list[Match]:
        """Find each phrase in each image, and each row's phrase in its image where an input is a table.

        phrase: what to find in each image; repeat it for more, or give a .csv or .jsonl table as the input
        top: distinct boxes per phrase; all but the best go under "others"
        top_k: another name for --top
        min_score: leave out boxes that score lower; if the best one does, "box" is null
        draw: a folder for a picture of each image with its boxes
        image_column: a table's column of image paths, which start from the table's folder
        phrase_column: a table's column of phrases
        batch_size: images, and phrases, handled at once
        """
        with self.predicting():
            phrases = [phrase] if isinstance(phrase, str) else phrase or []
            queries = read_queries(inputs, phrases, {"image": image_column, "phrase": phrase_column}, self.tokeniser)
            options: Any = {"top_k": max(top, top_k), "min_score": min_score, "draw": draw, "batch_size": batch_size}
            return ground(self.net, self.tokeniser, self.facts, queries, **options)

    def predict_to(self, inputs: list[str], output: Path, **options: Any) -> None:
        with_others = max(options.get("top", 1), options.get("top_k", 1)) > 1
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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self.architecture == "frozen":
            checkpoint["state_dict"] |= uncompiled(half_encoders(self.net, "net."))

    def export_graphs(self) -> dict[str, Graph]:
        size, tokens = self.facts["image_size"], self.tokeniser(["the left one", "it"])
        tokens = torch.nn.functional.pad(tokens, (0, self.tokeniser.limit - tokens.shape[1]), value=PADDING)
        return {"": Graph(self.net, {"images": torch.rand(2, 3, size, size), "tokens": tokens}, ["boxes", "scores"])}
