"""AdaMPI as a LightningModule."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from project.data import pictures
from project.data.samples import Batch
from project.engine.arguments import Fraction
from project.engine.backbones import create_backbone
from project.engine.checkpoint.weights import load_exactly
from project.engine.scoring import Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.errors import SharedError, UserError, require
from project.files import PathLike
from project.tasks.view_synthesis import maps, results, writers
from project.tasks.view_synthesis.camera import Motion
from project.tasks.view_synthesis.convert import read_predictor
from project.tasks.view_synthesis.data import ViewSynthesisData
from project.tasks.view_synthesis.loss import Terms, Weights, synthesis_loss
from project.tasks.view_synthesis.mesh import warp
from project.tasks.view_synthesis.metrics import mean_scores, view_scores
from project.tasks.view_synthesis.network import Predictor
from project.tasks.view_synthesis.pairs import plainly_filled
from project.tasks.view_synthesis.photo3d import Photo3D, sliced
from project.tasks.view_synthesis.predict import (
    Detail,
    Shot,
    Side,
    Strength,
    Subject,
    as_tensor,
    destinations,
    find_subjects,
    read_shots,
)
from project.tasks.view_synthesis.vgg import VGG, frozen_vgg

log = logging.getLogger(__name__)

PlaneCount = Annotated[int, pydantic.Field(ge=2, le=128)]
_PHASES = {1: "where the planes lie", 2: "what is on them", 3: "everything"}
_PAIR = ("source", "source_disparity", "target", "target_disparity", "pose", "occlusion", "imitation")


class ViewSynthesis(Task):
    """backbone, backbone_args: a timm name with features at strides 2 to 32, and arguments for `timm.create_model`.
    planes, width: how many planes there are, and a factor on the channels of all but the backbone.
    phases: the shares of the run at which phases 2 and 3 start.
    *_weight: of the loss's terms. With a perceptual weight of 0, training needs no VGG.
    lpips: whether to score LPIPS, which needs VGG.
    vgg_weights: `None` leaves VGG random, which serves only for timing without a download.
    """

    name = "view_synthesis"
    default_optimizer = {"name": "adam", "lr": 1e-4, "weight_decay": 4e-5, "decay_norms": True, "decay_biases": True}
    default_schedule = {"name": "step", "milestones": [0.5, 0.75]}
    outputs = (*writers.SIZES, "")
    predict_example = "PHOTO --disparity MAP"

    net: Predictor
    data: ViewSynthesisData

    def __init__(
        self,
        backbone: str = "resnet18",
        *,
        backbone_args: Settings = None,
        planes: PlaneCount = 32,
        width: PositiveFloat = 1.0,
        phases: tuple[Fraction, Fraction] = (0.25, 0.75),
        l1_weight: NonNegativeFloat = 1.0,
        ssim_weight: NonNegativeFloat = 1.0,
        disparity_weight: NonNegativeFloat = 1.0,
        occlusion_weight: NonNegativeFloat = 5.0,
        frequency_weight: NonNegativeFloat = 10.0,
        smoothness_weight: NonNegativeFloat = 0.01,
        perceptual_weight: NonNegativeFloat = 0.1,
        rank_weight: NonNegativeFloat = 100.0,
        assignment_weight: NonNegativeFloat = 10.0,
        imitation_weight: NonNegativeFloat = 10.0,
        lpips: bool = True,
        vgg_weights: Literal["pretrained"] | None = "pretrained",
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)
        if phases[0] > phases[1]:
            raise UserError(f"model.phases={list(phases)} are the starts of phases 2 and 3. Put the smaller first.")
        self.loss_weights = Weights(*(self.hparams[f"{term.name}_weight"] for term in fields(Weights)))
        self._announced = 0

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "psnr", "max"

    @property
    def phase(self) -> int:
        """1, 2 or 3, by the step alone, so that every device and a resumed run agree."""
        return 1 + sum(self.global_step >= round(share * self.total_steps) for share in self.settings.phases)

    def derive(self, data: ViewSynthesisData, inherited: Facts | None) -> Facts:
        return data.facts() | {"planes": self.settings.planes}

    def create(self, facts: Facts, pretrained: bool = False) -> Self:
        return super().create(facts | {"planes": self.settings.planes}, pretrained)

    def network_suits(self, facts: Facts) -> bool:
        return True

    def build(self, pretrained: bool) -> Predictor:
        own = self.settings
        arguments: dict[str, Any] = {"in_chans": 4, "features_only": True} | (own.backbone_args or {})
        backbone = create_backbone(own.backbone, pretrained, **arguments)
        if (strides := backbone.feature_info.reduction()) != [2, 4, 8, 16, 32]:
            raise UserError(
                f"model.backbone={own.backbone} has features at strides {strides}, and the decoder needs 2, 4, 8, 16 "
                "and 32. Choose a ResNet, RegNet, EfficientNet or MobileNet."
            )
        return Predictor(backbone, own.planes, own.width)

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        """A backbone that saw only colour starts blind to disparity, and otherwise as it was."""
        name, stem = next((name, p) for name, p in self.net.backbone.named_parameters("net.backbone") if p.ndim == 4)
        given = source["state_dict"].get(name)
        if given is not None and given.shape == stem[:, :3].shape:
            source["state_dict"][name] = F.pad(given, (0, 0, 0, 0, 0, 1))
        super().start_from(source, same_task)

    def forward(self, image: Tensor, disparity: Tensor) -> tuple[Tensor, ...]:
        return self.net(image, disparity)

    def on_train_start(self) -> None:
        world = self.trainer.world_size
        if self.data.global_batch(world) == world and max(self.data.size) <= 128:
            raise SharedError("Batch norm needs two samples a device at this size. Raise data.batch_size.")
        self._vgg(self.settings.lpips)  # a download that fails should do so now

    def frozen(self) -> Iterable[nn.Parameter]:
        return self._resting(self.phase)

    def _resting(self, phase: int) -> list[nn.Parameter]:
        parts: dict[int, list[nn.Module]] = {1: self.net.painters(), 2: [self.net.adjustment], 3: []}
        return [parameter for part in parts[phase] for parameter in part.parameters()]

    def losses(self, batch: Batch) -> Terms:
        phase = self.phase
        if phase != self._announced:
            again = " Compiling its step." if self.compiles and self._announced else ""
            log.info(f"Phase {phase} of 3, at step {self.global_step:,}: learning {_PHASES[phase]}.{again}")
            self._announced = phase
        self.net.adjustment.train(self.training and phase != 2)
        pair, vgg = {name: batch[name] for name in _PAIR}, self._vgg(self.settings.perceptual_weight)
        return self.fast(self._losses)(pair, phase, vgg)

    def _losses(self, pair: Batch, phase: int, vgg: VGG | None) -> Terms:
        prediction = self.net.predict(pair["source"], pair["source_disparity"], paint=phase > 1, adjust=phase != 2)
        terms, _ = synthesis_loss(prediction, pair, self.loss_weights, vgg)
        if resting := self._resting(phase):
            # DDP waits for every gradient, so the parts that rest get one of zero.
            terms["loss"] = terms["loss"] + 0 * torch.stack([parameter.sum() for parameter in resting]).sum()
        return {name: term.mean() for name, term in terms.items()}

    def _vgg(self, wanted: float) -> VGG | None:
        return frozen_vgg(self.settings.vgg_weights is not None, self.device) if wanted else None

    def measure(self, batch: Batch) -> Rows:
        parts = [self._judge(pair)[0] for pair in batch.get("pairs", [batch])]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _judge(self, pair: Batch) -> tuple[Rows, dict[str, Tensor]]:
        """The scores of made pairs or of a real one, and the pictures behind them."""
        source, disparity, target, pose = (pair[name] for name in ("source", "source_disparity", "target", "pose"))
        warped, losses = warp(source, disparity, pose), {}
        if "imitation" in pair:
            vgg = self._vgg(self.settings.perceptual_weight)
            terms, view = synthesis_loss(self.net.predict(source, disparity), pair, self.loss_weights, vgg, crop=True)
            image, losses = view.image, {name if name == "loss" else f"{name}_loss": terms[name] for name in terms}
        else:  # as `predict` would render it
            shot = Shot("", pictures.from_tensor(source[0]), disparity[0, 0].cpu().numpy())
            image = self._photo3d(shot, stretch=False).render(pose[:, :3, 3])
        image, plain, occlusion = image.clamp(0, 1), plainly_filled(warped)[0], (~warped.known).float()
        scores = view_scores(image, plain, source, target, occlusion, self._vgg(self.settings.lpips))
        shown = {"source": source, "disparity": disparity, "rendered": image, "target": target, "plain warp": plain}
        return scores | losses, shown | {"occlusion": occlusion}

    def score(self, rows: Rows) -> dict[str, float]:
        return mean_scores(rows)

    def report(self, rows: Rows, folder: Path) -> None:
        results.write_scores(rows, self.data.validation, folder)

    def panel(self, rows: Rows) -> np.ndarray:
        """A row per pair: the input, the rendered and the true view, a plain warp, and what the source hides."""
        batches = (self.data.fetch(self.data.validation, [index]) for index in results.shown(rows))
        return results.panel_of(self._judge(batch.get("pairs", [batch])[0])[1] for batch in batches)

    def predict(
        self,
        inputs: Any,
        *,
        disparity: Any = None,
        depth: bool = False,
        estimator: str | None = None,
        size: int = 1280,
        detail: float = 1.0,
    ) -> list[Photo3D]:
        """Make a 3D photo of each photo. The arguments are those of `predict_to`, and `disparity` may be arrays."""
        return list(self._predict(find_subjects(inputs, disparity, depth), estimator, size, detail))

    def predict_to(
        self,
        inputs: list[str],
        output: Path,
        *,
        disparity: Path | None = None,
        depth: bool = False,
        estimator: str | None = None,
        size: Side | None = None,
        detail: Detail = 1.0,
        motion: Motion = "swing",
        strength: Strength = 1.0,
        frames: Annotated[int, pydantic.Field(ge=2, le=3600)] = 90,
        fps: Annotated[int, pydantic.Field(ge=1, le=240)] = 30,
        format: Literal["html", "mp4", "gif", "png", "npz"] = "html",
    ) -> None:
        """disparity: the photo's map, or a folder of maps named like the photos (default: estimate them)
        depth: the maps hold depth, which is larger where farther
        estimator: the Hugging Face depth model (default: as in training)
        size: the longest side of the output, up to 4096 (default: 512 to 4096, by its ending)
        detail: a factor on the size at which the planes are found, up to 4
        motion: the camera's path in a video
        strength: a factor on how far the camera moves, up to 3
        frames: in a video
        fps: frames a second
        format: what to write for each photo when --output is a folder
        """
        ending = output.suffix.lower() or f".{format}"
        if ending == ".mp4":
            require("av", "video")
        subjects = find_subjects(inputs, disparity, depth)
        files = destinations(subjects, output, ending)
        for photo in self._predict(subjects, estimator, size or writers.SIZES[ending], detail):
            writers.write(photo, files[photo.name], motion, strength, frames, fps)

    def _predict(self, subjects: list[Subject], estimator: str | None, size: int, detail: float) -> Iterator[Photo3D]:
        for shot in read_shots(subjects, size, self.facts, estimator, self.device):
            with self.predicting():
                photo = self._photo3d(shot, detail)
            yield photo

    def _photo3d(self, shot: Shot, detail: float = 1.0, stretch: bool = True) -> Photo3D:
        """Find the planes at the area of the training images, where things have the size that the network knows."""
        area = np.prod(self.facts["image_size"]) / np.prod(shot.image.shape[:2])
        size = maps.shrunk_size(shot.image.shape, detail * area**0.5)
        image = maps.resized(shot.image, size)
        nearness = (
            maps.prepared(shot.disparity, size) if stretch else maps.sharpened(maps.resized(shot.disparity, size))
        )
        if isinstance(self.net, Predictor):
            planes = self.net(as_tensor(image, self.device), as_tensor(nearness, self.device))
            colour, opacity, places = planes.colour[0], planes.opacity()[0], planes.disparity[0]
        else:
            colour, opacity, places = (part.to(self.device) for part in sliced(image, nearness, self.settings.planes))
        return Photo3D.of(colour, opacity, places, as_tensor(shot.image, self.device)[0], shot.name)

    @classmethod
    def untrained(cls) -> Self:
        """A model without a network, which cuts a photo into planes by its disparity."""
        task = cls()
        task.facts, task.net = ViewSynthesisData(image_size=(640, 960)).facts(), nn.Identity()  # type: ignore[assignment]
        return task

    @classmethod
    def convert(cls, source: Path, *, planes: PlaneCount | None = None) -> Self:
        """planes: how many the network was trained with, which the files of the original's trainer do not say"""
        tensors, count = read_predictor(source, planes)
        task = cls(planes=count).create(ViewSynthesisData().facts())
        load_exactly(task.net, tensors | task.net.normalise.state_dict(prefix="normalise."), source)
        return task

    def export_tensors(self) -> dict[str, Tensor]:
        return self._network().state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["image_size"]
        inputs = {"image": torch.rand(2, 3, *size), "disparity": torch.rand(2, 1, *size)}
        return {"": Graph(self._network(), inputs, ["colour", "density", "plane_disparity"])}

    def _network(self) -> Predictor:
        if not isinstance(self.net, Predictor):
            raise UserError("Without training there is no network to export. Give a checkpoint.")
        return self.net
