"""The first stage of AdaMPI, which learns to fill the holes that a moved camera leaves, as a LightningModule."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from project.data import pictures
from project.data.samples import Batch
from project.engine.arguments import validated
from project.engine.intervals import Interval, mean_interval
from project.engine.optim.optimizer import ParameterGroup
from project.engine.scoring import Rows
from project.engine.task import Task
from project.engine.task_hooks import Facts, Graph, Settings
from project.engine.user_data import UserBatches
from project.errors import SharedError, UserError
from project.files import PathLike, write_arrays
from project.tasks.view_synthesis import report, user_batches
from project.tasks.view_synthesis.convert import load_inpainters
from project.tasks.view_synthesis.data import InpaintingData
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.estimator import ADAMPI_ESTIMATOR
from project.tasks.view_synthesis.inpainting.loss import InpaintingWeights, inpainting_loss
from project.tasks.view_synthesis.inpainting.network import InpaintingGAN
from project.tasks.view_synthesis.loss import Terms
from project.tasks.view_synthesis.metrics import masked_score, mean_scores, psnr
from project.tasks.view_synthesis.predict import (
    PhotoInput,
    as_tensor,
    find_photo_inputs,
    output_paths,
    read_rgbd,
    with_defaults,
)
from project.tasks.view_synthesis.rendering.camera import make_pose
from project.tasks.view_synthesis.rendering.mesh import warp
from project.tasks.view_synthesis.vgg import VGG, frozen_vgg
from project.tasks.view_synthesis.warpback.inpainter import InpainterOutput
from project.tasks.view_synthesis.warpback.pairs import inpainted, make_holes

_INPUTS = ("image", "disparity", "edges", "hole")
_TRUTHS = ("true_image", "true_disparity", "true_edges")
_LARGEST = 2048  # pixels; the generators keep 64 channels at full size


class Filled(NamedTuple):
    """A photo seen from a moved camera."""

    name: str
    image: np.ndarray  # uint8 (H, W, 3)
    disparity: np.ndarray  # float32 (H, W) in 0..1
    hole: np.ndarray  # bool (H, W): what the networks made up

    def save(self, path: PathLike) -> None:
        """Write the three arrays to an .npz file, or the image to any other."""
        if Path(path).suffix.lower() != ".npz":
            return pictures.save_image(path, self.image)
        write_arrays(path, {"image": self.image, "disparity": self.disparity, "hole": self.hole}, compressed=True)


class Inpainting(Task):
    """width, blocks: the channels of each network's first layer, and a generator's residual blocks.
    refine: whether the generators correct the fill from the background, which learns far sooner than painting anew.
    critic_rate: the critics' learning rate, as a factor on the generators'.
    matching_weight, edge_pixel_weight: of the edges' distance in their critic's features, and their cross-entropy.
    adversarial_weight: of the critics' verdict on colour and disparity.
    perceptual_weight, style_weight: of the colour's VGG terms. With both 0, training needs no VGG.
    vgg_weights: `None` leaves VGG random, which serves only for timing without a download.
    """

    name = "inpainting"
    default_optimizer = {"name": "adam", "lr": 1e-4, "betas": [0.0, 0.9]}
    default_schedule = {"name": "constant"}
    baseline = "mean_colour_hole_l1"
    baseline_advice = "Train for longer, or set model.refine=true, which learns far sooner."
    batch_keys = InpaintingData.sample_keys
    outputs = (".png", ".npz", "")
    predict_example = "PHOTO --disparity MAP"

    net: InpaintingGAN
    data: InpaintingData

    def __init__(
        self,
        *,
        width: PositiveInt = 64,
        blocks: PositiveInt = 8,
        refine: bool = False,
        critic_rate: NonNegativeFloat = 0.1,
        matching_weight: NonNegativeFloat = 10.0,
        edge_pixel_weight: NonNegativeFloat = 0.0,
        adversarial_weight: NonNegativeFloat = 0.1,
        perceptual_weight: NonNegativeFloat = 0.1,
        style_weight: NonNegativeFloat = 250.0,
        vgg_weights: Literal["pretrained"] | None = "pretrained",
        weights: PathLike | None = None,
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)
        self.width, self.blocks, self.refine = width, blocks, refine
        self.critic_rate, self.pretrained_vgg = critic_rate, vgg_weights is not None
        self.loss_weights = InpaintingWeights(
            matching=matching_weight,
            edge_pixel=edge_pixel_weight,
            adversarial=adversarial_weight,
            perceptual=perceptual_weight,
            style=style_weight,
            # The fill is often nearly right, and the kink of a plain L1 loss can hold its correction at zero.
            smooth_below=0.1 if refine else 0.0,
        )

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "hole_l1", "min"

    def derive(self, data: InpaintingData, inherited: Facts | None) -> Facts:
        return data.facts()

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        return user_batches.batch_facts(batches.first, self._data_settings)

    def convert_batch(self, batch: Batch) -> Batch:
        return user_batches.warp_back(batch, self._data_settings, make_holes, self.training)

    @property
    def _data_settings(self) -> InpaintingData:
        """How the user's own batches are warped: as their data module says, or else by the defaults."""
        return self._datamodule or InpaintingData()

    def network_suits(self, facts: Facts) -> bool:
        return True

    def build(self, pretrained: bool) -> InpaintingGAN:
        if pretrained:
            raise UserError(
                "model.weights=pretrained: no inpainter downloads. Import one with python -m project.convert."
            )
        return InpaintingGAN(self.width, self.blocks, self.refine)

    def backbone(self) -> torch.nn.Module:
        raise UserError(f"model.weights: inpainting has no backbone. Give a checkpoint of it, not {self.weights}.")

    def forward(self, image: Tensor, disparity: Tensor, edges: Tensor, hole: Tensor) -> InpainterOutput:
        return self.net.inpainter(image, disparity, edges, hole)

    def parameter_groups(self) -> list[ParameterGroup]:
        rate = self.critic_rate * self.optimizer_settings.lr
        return [ParameterGroup(self.net.inpainter), ParameterGroup(self.net.critics, rate, clip_set="critics")]

    def losses(self, batch: Batch) -> Terms:
        needs_vgg = self.loss_weights.perceptual or self.loss_weights.style
        vgg = frozen_vgg(self.pretrained_vgg, self.device) if needs_vgg else None
        return self.fast(self._losses)({name: batch[name] for name in (*_INPUTS, *_TRUTHS)}, vgg)

    def _losses(self, batch: Batch, vgg: VGG | None) -> Terms:
        output = self.net.inpainter(*(batch[name] for name in _INPUTS))
        return inpainting_loss(output, batch, self.net.critics, self.loss_weights, vgg)

    def measure(self, batch: Batch) -> Rows:
        """Metrics get the photos with their holes filled, and the true ones, (N, 3, H, W)."""
        output, hole = self.net.inpainter(*(batch[name] for name in _INPUTS)), batch["hole"]
        image, disparity, edges = (batch[name] for name in _TRUTHS)
        mean = (image * (1 - hole)).sum((2, 3), keepdim=True) / (1 - hole).sum((2, 3), keepdim=True).clamp(min=1)
        errors = {
            "hole_l1": output.image - image,
            "mean_colour_hole_l1": mean - image,
            "background_hole_l1": batch["image"] - image,
            "disparity_hole_l1": output.disparity - disparity,
            "background_disparity_hole_l1": batch["disparity"] - disparity,
            "edge_hole_l1": output.edges - edges,
        }
        rows = {name: masked_score(error.abs(), hole) for name, error in errors.items()}
        rows |= {"hole_psnr": psnr(output.image, image, hole), "hole_share": hole.mean((1, 2, 3))}
        return rows | {"preds": image.lerp(output.image, hole), "target": image}

    def score(self, rows: Rows) -> dict[str, float]:
        if not rows["hole_share"].any():
            raise SharedError("No validation photo gets a hole. Raise data.translation, or check the disparity maps.")
        return mean_scores(rows)

    def interval(self, score: float, rows: Rows) -> Interval | None:
        return mean_interval(rows["hole_l1"])

    def report(self, rows: Rows, folder: Path) -> None:
        report.write_scores(rows, self.data.validation, folder)

    def panel(self, rows: Rows) -> np.ndarray:
        """A row per photo: with its holes, filled, and as it is; then the edges and disparity that were filled in."""

        def line(index: int) -> dict[str, Tensor]:
            batch = self.data.fetch(self.data.validation, [index])
            image, disparity, _, hole = inputs = [batch[name] for name in _INPUTS]
            output = self.net.inpainter(*inputs)
            return {
                "holes": image.maximum(hole),
                "filled": image.lerp(output.image, hole),
                "photo": batch["true_image"],
                "edges": output.edges,
                "filled disparity": disparity.lerp(output.disparity, hole),
            }

        return report.make_panel(map(line, report.shown(rows)))

    def predict_batch(self, batch: Batch) -> list[Filled]:
        """The data module's photos with their holes filled. The user's own are moved first, as `predict` does it."""
        if self.data is None:
            return self.predict(**user_batches.predict_arguments(batch, self._data_settings), size=_LARGEST)
        output, hole = self.net.inpainter(*(batch[name] for name in _INPUTS)), batch["hole"]
        images = pictures.from_tensor(batch["image"].lerp(output.image, hole))
        disparities = batch["disparity"].lerp(output.disparity, hole)[:, 0].cpu().numpy()
        return [Filled("", *parts) for parts in zip(images, disparities, hole[:, 0].bool().cpu().numpy(), strict=True)]

    @validated
    def predict(
        self,
        inputs: Any,
        *,
        disparity: Any = None,
        depth: bool = False,
        estimator: str | None = None,
        estimator_depth: bool | None = None,
        size: Annotated[int, pydantic.Field(ge=16, le=_LARGEST)] | None = None,
        shift: Annotated[float, pydantic.Field(ge=-1, le=1)] = 0.15,
    ) -> list[Filled]:
        """Move each photo's camera and fill the holes. From Python, photos and maps may be arrays.

        disparity: the photo's map, or a folder of maps named like the photos (default: estimate them)
        depth: the maps hold depth, which is larger where farther
        estimator: the Hugging Face depth model (default: as in training)
        estimator_depth: whether that model gives depth or disparity (default: by its kind)
        size: the longest side of the output, up to 2048 (default: as in training)
        shift: how far the scene moves to the right, where the nearest thing is 1 away
        """
        photo_inputs = find_photo_inputs(inputs, disparity, depth)
        return list(self._predict(photo_inputs, (estimator, estimator_depth), size, shift))

    def predict_to(
        self, inputs: list[str], output: Path, *, format: Literal["png", "npz"] = "png", **options: Any
    ) -> None:
        """format: what to write for each photo when --output is a folder"""
        options = with_defaults(self.predict, options)
        photo_inputs = find_photo_inputs(inputs, options["disparity"], options["depth"])
        files = output_paths(photo_inputs, output, f".{format}")
        estimator = options["estimator"], options["estimator_depth"]
        for filled in self._predict(photo_inputs, estimator, options["size"], options["shift"]):
            filled.save(files[filled.name])

    def _predict(
        self, photo_inputs: list[PhotoInput], estimator: tuple[str | None, bool | None], size: int | None, shift: float
    ) -> Iterator[Filled]:
        pose = make_pose(torch.zeros(1, 3), torch.tensor([[float(shift), 0, 0]])).to(self.device)
        for rgbd in read_rgbd(photo_inputs, size, self.facts, *estimator, self.device):
            disparity_map = maps.prepared(rgbd.disparity, (len(rgbd.image), rgbd.image.shape[1]))
            with self.predicting():
                view = warp(as_tensor(rgbd.image, self.device), as_tensor(disparity_map, self.device), pose)
                image, filled = inpainted(view, self.net.inpainter)
            disparity, hole = (part[0, 0].cpu().numpy() for part in (filled, ~view.known))
            yield Filled(rgbd.name, pictures.from_tensor(image[0]), disparity, hole)

    @classmethod
    def convert(cls, source: Path) -> Self:
        """Read the folder of the three published generators. Their critics were not published, and start afresh."""
        task = cls().create(InpaintingData(estimator=ADAMPI_ESTIMATOR).facts())
        load_inpainters(task.net.inpainter, source)
        return task

    def export_tensors(self) -> dict[str, Tensor]:
        return self.net.inpainter.state_dict()

    def export_graphs(self) -> dict[str, Graph]:
        size = self.facts["image_size"]
        inputs = {name: torch.rand(2, 3 if name == "image" else 1, *size) for name in _INPUTS}
        inputs |= {name: (inputs[name] > 0.8).float() for name in ("edges", "hole")}
        return {"": Graph(self.net.inpainter, inputs, ["filled_image", "filled_disparity", "filled_edges"])}
