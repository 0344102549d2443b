"""Referring grounding as a LightningModule."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from project.data import seeding
from project.data.samples import Batch
from project.engine.backbones import Normalise
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.weights import load_exactly
from project.engine.optim.optimizer import ParameterGroup
from project.engine.scoring import Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.errors import UserError
from project.files import PathLike, write_json_lines
from project.tasks.grounding import anchors as anchor_sets
from project.tasks.grounding.context import ContextName
from project.tasks.grounding.convert import PUBLISHED_FACTS, PUBLISHED_SETTINGS, published_text, renamed
from project.tasks.grounding.darknet import load_darknet
from project.tasks.grounding.data import GroundingData
from project.tasks.grounding.loss import grounding_loss
from project.tasks.grounding.metrics import precisions
from project.tasks.grounding.network import LBYLNet, create_trunk
from project.tasks.grounding.predict import Match, ground, locate, read_questions
from project.tasks.grounding.results import Results
from project.tasks.grounding.text import BiLSTM, TextEncoder, Transformer, describe_transformer
from project.tasks.grounding.words import PADDING, SPECIAL, Tokeniser, build_vocabulary

AnchorList = Annotated[list[tuple[PositiveFloat, PositiveFloat]], pydantic.Field(min_length=9, max_length=9)]


class Grounding(Task):
    """backbone, backbone_args: a timm name, or `yolov3` for Darknet-53 with its neck; and arguments for either.
    text_encoder: `lstm` (`text_width` a direction), or a Hugging Face model's name or folder.
    text_lr: the text encoder's rate; by default the optimiser's for the LSTM, and a tenth of it otherwise.
    width, context: the fused maps' channels, and the context module; `None` gives the paper's baseline model.
    anchors: `fit` to the training boxes, a published set, or nine (width, height) in input pixels, largest first.
    scale_anchors: whether a published set is scaled from 416 pixels to the input size.
    box_weight: the weight of the box's squared error in the loss.
    mean, std, bgr: the RGB input normalisation, by default the backbone's own; and whether channels are then reversed.
    lagged_schedule: the original's rate: constant within an epoch, and an epoch late.
    score_shuffled: also score with the phrases shuffled, as a baseline.
    weights: may also be `yolov3.weights`. With anything but `None`, a Hugging Face encoder starts pretrained.
    """

    name = "grounding"
    default_optimizer = {"lr": 3e-4, "weight_decay": 0.01}
    default_schedule = {"warmup_fraction": 0.05}
    outputs = (".jsonl",)
    predict_example = "IMAGE --phrase 'the red square'"

    net: LBYLNet
    data: GroundingData
    _fetch_text = False  # whether the next build loads the text encoder's published weights

    def __init__(
        self,
        backbone: str = "resnet50.a1_in1k",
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

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "pr50", "max"

    def derive(self, data: GroundingData, inherited: Facts | None) -> Facts:
        name = self.settings.text_encoder
        text = inherited["text"] if inherited and inherited["text"]["name"] == name else None
        if not data.training and not inherited:
            raise UserError("A grounding model must be trained before it is scored. Give checkpoint=FILE.")
        self._fetch_text = text is None and self.weights is not None
        if name == "lstm":
            phrases = data.training.split.phrases if data.training else ()
            text = {"name": name, "vocabulary": build_vocabulary(phrases, text["vocabulary"] if text else SPECIAL)}
        facts = {key: getattr(data, key) for key in ("image_size", "fill", "whole_pixels", "exif")}
        return facts | {
            "text": text or describe_transformer(name),
            "anchors": self._anchors(data, inherited),
            "bgr": inherited["bgr"] if inherited else self.settings.bgr,  # like the normalisation, part of the weights
            "darknet_sha256": inherited and inherited["darknet_sha256"],
        }

    def _anchors(self, data: GroundingData, inherited: Facts | None) -> Any:
        choice = self.settings.anchors
        if choice == "fit" and inherited:  # the heads have learnt these
            return np.array(inherited["anchors"]) * (data.image_size / inherited["image_size"])
        if choice == "fit":
            return anchor_sets.fit_anchors(data.training.split.input_sizes())
        if isinstance(choice, str):
            scale = data.image_size / anchor_sets.PUBLISHED_AT if self.settings.scale_anchors else 1
            return np.array(anchor_sets.PUBLISHED[choice]) * scale
        return choice

    def build(self, pretrained: bool) -> LBYLNet:
        own, size, described = self.settings, self.facts["image_size"], self.facts["text"]
        backbone = create_trunk(own.backbone, pretrained, size, own.backbone_args or {})
        self.tokeniser = Tokeniser(described)
        text: TextEncoder
        if "vocabulary" in described:
            text = BiLSTM(len(described["vocabulary"]), own.text_width, own.text_width, own.text_width)
        else:
            text = Transformer(described, self._fetch_text)
        text.requires_grad_(not own.freeze_text)
        normalise, anchors = Normalise.of(backbone, own.mean, own.std), anchor_sets.Anchors(self.facts["anchors"], size)
        return LBYLNet(normalise, backbone, text, anchors, own.width, own.context, self.facts["bgr"])

    def prepare(self, data: Any, training: bool = True) -> None:
        path = Path(self.weights or "").expanduser()
        if not hasattr(self, "net") and path.suffix == ".weights":
            if self.settings.backbone != "yolov3":
                raise UserError(f"model.weights: {path} is Darknet's. Add model.backbone=yolov3.")
            data.setup("fit" if training else "validate")
            load_darknet(self.create(self.derive(data, None)).net.backbone, path)  # type: ignore[arg-type]
            with path.open("rb") as file:
                self.facts["darknet_sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
            training = False  # its facts are those of this data already
        super().prepare(data, training)

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        tensors = dict(source["state_dict"])
        table = "net.text.embedding.weight"
        if same_task and table in tensors and table in (fresh := self.state_dict()):
            known = tensors[table]
            if known.shape[1] == fresh[table].shape[1]:  # new words follow the known ones
                tensors[table] = torch.cat([known, fresh[table][len(known) :]])
        super().start_from(source | {"state_dict": tensors}, same_task)

    def advice(self) -> str | None:
        if self.facts["darknet_sha256"] and (self.data.dataset or "").startswith("refcoco"):
            return "yolov3.weights was trained on RefCOCO's evaluation images. Say so when you report these scores."
        if self.weights is None and (self.settings.freeze_text or self.tokeniser.pieces):
            return "With model.weights=null the text encoder starts from random weights too."
        return None

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.net(images, tokens)

    def parameter_groups(self) -> list[ParameterGroup]:
        usual = self.optimizer_settings.lr / (10 if self.tokeniser.pieces else 1)
        rest = [module for module in self.net.children() if module is not self.net.text]
        return [
            ParameterGroup(rest),
            ParameterGroup(self.net.text, usual if self.settings.text_lr is None else self.settings.text_lr),
        ]

    def lr_factor(self, step: int) -> float:
        if not self.settings.lagged_schedule:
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
        outputs = self.net.answer(self.net.see(images), sentences)
        return grounding_loss(outputs, boxes, self.net.anchors, self.settings.box_weight)

    def measure(self, batch: Batch) -> Rows:
        """Per image, `found` is (its expressions, 1 or 2, 5): a box and its score, then those for a shuffled phrase."""
        samples = self.data.validation
        split, members = samples.split, [samples.members[index] for index in batch["index"]]
        if self.settings.score_shuffled:
            draws = [seeding.uniform(seeding.mix("shuffle"), own, 1)[:, 0] for own in members]
            members = [np.c_[own, (len(split) * draw).astype(int)] for own, draw in zip(members, draws, strict=True)]
        phrases = [split.phrases[own.ravel()].tolist() for own in members]
        at_once = self.data.val_batch_size or min(self.data.batch_size, 256)
        found = locate(
            self.net, self.tokeniser, batch["image"], phrases, at_once * (4 if batch["image"].is_cuda else 1)
        )
        for row, answers in zip(samples.rows[batch["index"]], found, strict=True):
            answers[..., :4] = split.images.letterbox(row).to_image(answers[..., :4])
        return {"found": [answers.reshape(len(own), -1, 5) for own, answers in zip(members, found, strict=True)]}

    def score(self, rows: Rows) -> dict[str, float]:
        scores = precisions(Results(self.data.validation, rows).ious)
        if not self.settings.score_shuffled:
            return scores
        shuffled = precisions(Results(self.data.validation, rows, shuffled=True).ious)
        return {"pr50": scores["pr50"], "shuffled_pr50": shuffled["pr50"]} | scores

    def report(self, rows: Rows, folder: Path) -> None:
        write_json_lines(folder / "predictions.jsonl", Results(self.data.validation, rows).records())

    def panel(self, rows: Rows) -> np.ndarray:
        return Results(self.data.validation, rows).panel()

    def predict(
        self,
        inputs: Any,
        phrase: str | Sequence[str] | None = None,
        *,
        top_k: int = 1,
        draw: PathLike | None = None,
        image_column: str = "image",
        phrase_column: str = "phrase",
        batch_size: int = 32,
    ) -> list[Match]:
        """Find each phrase in each image, and each row's phrase in its image where an input is a table."""
        with self.predicting():
            phrases = [phrase] if isinstance(phrase, str) else phrase or []
            columns = {"image": image_column, "phrase": phrase_column}
            questions = read_questions(inputs, phrases, columns, self.tokeniser)
            return ground(self.net, self.tokeniser, self.facts, questions, top_k, draw, batch_size)

    def predict_to(
        self,
        inputs: list[str],
        output: Path,
        *,
        phrase: list[str] | None = None,
        top_k: PositiveInt = 1,
        draw: Path | None = None,
        image_column: str = "image",
        phrase_column: str = "phrase",
        batch_size: PositiveInt = 32,
    ) -> None:
        """phrase: what to find in each image; repeat it for more, or give a .csv or .jsonl table as the input
        top_k: boxes per phrase; all but the best go under "others"
        draw: a folder for a picture of each image with its boxes
        image_column: a table's column of image paths, which start from the table's folder
        phrase_column: a table's column of phrases
        batch_size: images, and phrases, handled at once
        """
        columns = {"image_column": image_column, "phrase_column": phrase_column}
        matches = self.predict(inputs, phrase, top_k=top_k, draw=draw, batch_size=batch_size, **columns)
        write_json_lines(output, [match.record(top_k > 1) for match in matches])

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
