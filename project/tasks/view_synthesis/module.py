"""View synthesis as a LightningModule: AdaMPI, or a network that corrects the planes that need no training."""

import logging
from collections.abc import Iterable
from dataclasses import replace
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
from project.engine.arguments import Fraction, construct
from project.engine.backbones import BackboneSpec
from project.engine.batch_norm import SyncBatchNorm
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_exactly
from project.engine.intervals import Interval, mean_interval
from project.engine.recipes import RecipeChoice, Situation
from project.engine.scoring import Rows
from project.engine.task_hooks import Facts, Graph, Settings
from project.engine.user_data import UserBatches
from project.errors import SharedError, UserError
from project.files import PathLike
from project.tasks.view_synthesis import recipes, report, user_batches
from project.tasks.view_synthesis.convert import read_predictor
from project.tasks.view_synthesis.data import ViewSynthesisData
from project.tasks.view_synthesis.disparity.estimator import ADAMPI_ESTIMATOR
from project.tasks.view_synthesis.loss import LossWeights, Terms, synthesis_loss
from project.tasks.view_synthesis.metrics import mean_scores, view_scores, without_border
from project.tasks.view_synthesis.network import Predictor, create_encoder
from project.tasks.view_synthesis.photo_task import PLANES, Photo3DTask
from project.tasks.view_synthesis.predict import RGBDImage
from project.tasks.view_synthesis.rendering import writers
from project.tasks.view_synthesis.rendering.mesh import warp
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.slicing.corrector import Corrector, correction_loss
from project.tasks.view_synthesis.slicing.planes import CLUES
from project.tasks.view_synthesis.vgg import VGG, frozen_vgg
from project.tasks.view_synthesis.warpback.pairs import background_filled

log = logging.getLogger(__name__)

PlaneCount = Annotated[int, pydantic.Field(ge=2, le=128)]
_PHASES = {1: "where the planes lie", 2: "what is on them", 3: "everything"}
_PAIR = ("source", "source_disparity", "target", "target_disparity", "pose", "occlusion", "imitation")
_SLICED_PAIR = ("source", "source_disparity", "clues", "target", "untrained", "revealed")


class ViewSynthesis(Photo3DTask):
    """backbone, backbone_args: a timm name with features at strides 2 to 32, and arguments for `timm.create_model`.
        From Python, it may be a module that takes four channels and returns those five maps.
    refine: correct the planes that need no training. The backbone, the phases and the loss's weights are AdaMPI's.
    planes, width: how many planes there are, and a factor on the channels of all but the backbone.
    phases: the shares of the run at which phases 2 and 3 start.
    *_weight: of the loss's terms. With a perceptual weight of 0, training needs no VGG.
    lpips: whether to score LPIPS, which needs VGG.
    vgg_weights: `None` leaves VGG random, which serves only for timing without a download.
    """

    name = "view_synthesis"
    default_optimizer = {"name": "adam", "lr": 1e-4, "weight_decay": 4e-5, "decay_norms": True, "decay_biases": True}
    default_schedule = {"name": "step", "milestones": [0.5, 0.75]}
    batch_keys = ViewSynthesisData.sample_keys

    net: Any
    data: ViewSynthesisData

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        *,
        backbone_args: Settings = None,
        refine: bool = False,
        planes: PlaneCount = PLANES,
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
        if refine and (backbone != "resnet18" or weights == "pretrained"):
            raise UserError("model.refine=true has no backbone. To choose or download one, set model.refine=false.")
        self.backbone_spec = BackboneSpec(backbone, backbone_args)
        self.refine, self.planes, self.width, self.phases = refine, planes, width, phases
        self.lpips, self.pretrained_vgg = lpips, vgg_weights is not None
        self.loss_weights = LossWeights(
            l1=l1_weight,
            ssim=ssim_weight,
            disparity=disparity_weight,
            occlusion=occlusion_weight,
            frequency=frequency_weight,
            smoothness=smoothness_weight,
            perceptual=perceptual_weight,
            rank=rank_weight,
            assignment=assignment_weight,
            imitation=imitation_weight,
        )
        self._logged_phase = 0

    @property
    def facts(self) -> Facts:
        return self._facts

    @facts.setter
    def facts(self, facts: Facts) -> None:
        # The data module makes its pairs for the facts' planes. No weight depends on their number, so this model's
        # argument counts, whether a checkpoint's facts have another number or none.
        self._facts = facts | {"planes": self.planes, "refine": self.refine} if facts else {}

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "psnr", "max"

    @property
    def baseline(self) -> str:  # type: ignore[override]
        if isinstance(self.net, nn.Identity):
            return "warp_psnr"
        # Generated scenes have exact maps and plain colours, which leave AdaMPI nothing to learn beyond slicing.
        return "unmoved_psnr" if self.data and self.data.root is None and not self.refine else "untrained_psnr"

    @property
    def baseline_advice(self) -> str:  # type: ignore[override]
        cure = "Add more photos" if self.refine else "Use recipe=view_synthesis/refine, add photos"
        return f"{cure}, and check that the maps are larger where nearer."

    @property
    def scores_start(self) -> bool:
        return self.refine

    @classmethod
    def choose_recipe(cls, situation: Situation) -> RecipeChoice:
        return recipes.choose(situation)

    @property
    def phase(self) -> int:
        """1, 2 or 3, by the step alone, so that every device and a resumed run agree."""
        return 1 + sum(self.global_step >= round(share * self.total_steps) for share in self.phases)

    def derive(self, data: ViewSynthesisData, inherited: Facts | None) -> Facts:
        return data.facts()

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        return user_batches.batch_facts(batches.first, self._data_settings)

    def convert_batch(self, batch: Batch) -> Batch:
        if "target" in batch or "pose" in batch:
            return user_batches.ready_pair(batch, self.planes, self.refine)
        settings = self._data_settings
        maker = replace(settings.maker(), planes=self.planes, refine=self.refine)
        return user_batches.warp_back(batch, settings, maker, self.training)

    @property
    def _data_settings(self) -> ViewSynthesisData:
        """How the user's own batches are warped: as their data module says, or else by the defaults."""
        return self._datamodule or ViewSynthesisData()

    def network_suits(self, facts: Facts) -> bool:
        return True

    def build(self, pretrained: bool) -> nn.Module:
        if self.refine:
            return Corrector(self.width)
        return Predictor(create_encoder(self.backbone_spec, pretrained), self.planes, self.width)

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        """A backbone that saw only colour starts blind to disparity, and otherwise as it was."""
        if self.refine != (same_task and source[ENTRY]["facts"].get("refine", False)):
            wanted = str(not self.refine).lower()
            raise UserError(f"model.weights: {source['name']} is for another network. Set model.refine={wanted}.")
        if self.refine:
            return super().start_from(source, same_task)
        name, stem = next((name, p) for name, p in self.net.backbone.named_parameters("net.backbone") if p.ndim == 4)
        given = source["state_dict"].get(name)
        if given is not None and given.shape == stem[:, :3].shape:
            source["state_dict"][name] = F.pad(given, (0, 0, 0, 0, 0, 1))
        super().start_from(source, same_task)

    def forward(self, image: Tensor, disparity: Tensor, *clues: Tensor) -> Any:
        return self.net(image, disparity, *clues)

    def on_train_start(self) -> None:
        world = self.trainer.world_size
        synchronised = world > 1 and any(
            isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm) for layer in self.net.modules()
        )
        one_per_device = self._datamodule and self._datamodule.global_batch(world) == world
        if one_per_device and not (synchronised or self.refine) and max(self.facts["image_size"]) <= 128:
            raise SharedError("Batch norm needs two samples a device at this size. Raise data.batch_size.")
        self._vgg(self.lpips)  # a download that fails should do so now

    def frozen(self) -> Iterable[nn.Parameter]:
        return () if self.refine else self._frozen_in(self.phase)

    def _frozen_in(self, phase: int) -> list[nn.Parameter]:
        parts: dict[int, list[nn.Module]] = {1: self.net.appearance_modules(), 2: [self.net.adjustment], 3: []}
        return [parameter for part in parts[phase] for parameter in part.parameters()]

    def losses(self, batch: Batch) -> Terms:
        if self.refine:
            return self.fast(self._correction_losses)({name: batch[name] for name in _SLICED_PAIR})
        phase = self.phase
        if phase != self._logged_phase:
            again = " Compiling its step." if self.compiles and self._logged_phase else ""
            log.info(f"Phase {phase} of 3, at step {self.global_step:,}: learning {_PHASES[phase]}.{again}")
            self._logged_phase = phase
        self.net.adjustment.train(self.training and phase != 2)
        pair, vgg = {name: batch[name] for name in _PAIR}, self._vgg(self.loss_weights.perceptual)
        return self.fast(self._losses)(pair, phase, vgg)

    def _losses(self, pair: Batch, phase: int, vgg: VGG | None) -> Terms:
        prediction = self.net.predict(pair["source"], pair["source_disparity"], paint=phase > 1, adjust=phase != 2)
        terms, _ = synthesis_loss(prediction, pair, self.loss_weights, vgg)
        if frozen := self._frozen_in(phase):
            # DDP waits for every gradient, so the frozen parts get one of zero.
            terms["loss"] = terms["loss"] + 0 * torch.stack([parameter.sum() for parameter in frozen]).sum()
        return {name: term.mean() for name, term in terms.items()}

    def _correction_losses(self, pair: Batch) -> Terms:
        return correction_loss(self.net(pair["source"], pair["source_disparity"], pair["clues"]), pair)

    def _vgg(self, wanted: float) -> VGG | None:
        return frozen_vgg(self.pretrained_vgg, self.device) if wanted else None

    def measure(self, batch: Batch) -> Rows:
        """Metrics get the rendered and the true views (N, 3, H, W) without their border; as lists if sizes differ."""
        scores, images = zip(*map(self._evaluate_pair, batch.get("pairs", [batch])), strict=True)
        rows: Rows = {name: torch.cat([part[name] for part in scores]) for name in scores[0]}
        for key, name in (("preds", "rendered"), ("target", "target")):
            views = [view for part in images for view in without_border(part[name])]
            rows[key] = torch.stack(views) if len({view.shape for view in views}) == 1 else views
        return rows

    def _evaluate_pair(self, pair: Batch) -> tuple[Rows, dict[str, Tensor]]:
        """The scores of made pairs or of a real one, and the pictures behind them."""
        source, disparity, target, pose = (pair[name] for name in ("source", "source_disparity", "target", "pose"))
        warped, losses = warp(source, disparity, pose), {}
        untrained = self._rendered(pair, trained=False)
        if isinstance(self.net, Predictor) and "imitation" in pair:
            vgg = self._vgg(self.loss_weights.perceptual)
            terms, view = synthesis_loss(self.net.predict(source, disparity), pair, self.loss_weights, vgg, crop=True)
            image, losses = view.image, {name if name == "loss" else f"{name}_loss": terms[name] for name in terms}
            image = image.clamp(0, 1)
        else:
            image = untrained if isinstance(self.net, nn.Identity) else self._rendered(pair)
        plain, occlusion, vgg = background_filled(warped)[0], (~warped.known).float(), self._vgg(self.lpips)
        views = {"untrained": untrained, "source": source, "target": target}
        scores = view_scores(image, plain=plain, occlusion=occlusion, vgg=vgg, **views)
        shown = {"source": source, "disparity": disparity, "rendered": image} | views | {"plain warp": plain}
        return scores | losses, shown | {"occlusion": occlusion}

    def _rendered(self, pair: Batch, trained: bool = True) -> Tensor:
        """The target views, as `predict` would render them."""
        photos = zip(self._source_photos(pair, trained), pair["pose"].split(1), strict=True)
        return torch.cat([photo.render(pose) for photo, pose in photos]).clamp(0, 1)

    def score(self, rows: Rows) -> dict[str, float]:
        return mean_scores(rows)

    def interval(self, score: float, rows: Rows) -> Interval | None:
        return mean_interval(rows["psnr"])

    def report(self, rows: Rows, folder: Path) -> None:
        report.write_scores(rows, self.data.validation, folder)

    def panel(self, rows: Rows) -> np.ndarray:
        """A row per pair: the input; the rendered, untrained and true views; a plain warp; and the occlusions."""
        batches = (self.data.fetch(self.data.validation, [index]) for index in report.shown(rows))
        return report.make_panel(self._evaluate_pair(batch.get("pairs", [batch])[0])[1] for batch in batches)

    def predict_batch(self, batch: Batch) -> list[Photo3D]:
        """A 3D photo of each image, or of each pair's source."""
        if self.data is None:
            return self.predict(**user_batches.predict_arguments(batch, self._data_settings), size=writers.LARGEST)
        return [photo for pair in batch.get("pairs", [batch]) for photo in self._source_photos(pair)]

    def _source_photos(self, pair: Batch, trained: bool = True) -> list[Photo3D]:
        """A stereo pair's measured map is fitted to its photo. A made source has the edges of its map already."""
        sliced = not (trained and isinstance(self.net, Predictor))
        fit = sliced and "measured" in pair
        disparities = pair["measured" if fit else "source_disparity"][:, 0].cpu().numpy()
        sources = [
            RGBDImage("", *parts) for parts in zip(pictures.from_tensor(pair["source"]), disparities, strict=True)
        ]
        if sliced:
            return [self._sliced(source, stretch=False, fit=fit, trained=trained) for source in sources]
        return [self._photo3d(source, stretch=False) for source in sources]

    @classmethod
    def untrained(cls, **arguments: Any) -> Self:
        """A model without a network, which cuts a photo into planes by its disparity."""
        task = construct(cls, arguments, "model")
        task.facts, task.net = ViewSynthesisData(srgb=True).facts(), nn.Identity()
        return task

    @classmethod
    def convert(cls, source: Path, *, planes: PlaneCount | None = None) -> Self:
        """planes: how many the network was trained with, which the files of the original's trainer do not say"""
        tensors, count = read_predictor(source, planes)
        task = cls(planes=count).create(ViewSynthesisData(estimator=ADAMPI_ESTIMATOR).facts())
        load_exactly(task.net, tensors | task.net.normalise.state_dict(prefix="normalise."), source)
        return task

    def export_tensors(self) -> dict[str, Tensor]:
        return self._network().state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["image_size"]
        inputs = {"image": torch.rand(2, 3, *size), "disparity": torch.rand(2, 1, *size)}
        if self.refine:
            return {"": Graph(self.net, inputs | {"clues": torch.rand(2, CLUES, *size)}, ["correction"])}
        return {"": Graph(self._network(), inputs, ["colour", "density", "plane_disparity"])}

    def _network(self) -> nn.Module:
        if isinstance(self.net, nn.Identity):
            raise UserError("Without training there is no network to export. Give a checkpoint.")
        return self.net
