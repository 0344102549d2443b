"""Both heads as one LightningModule."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from project.data.samples import Batch
from project.engine.arguments import Fraction, named_parameters, validate_arguments, validated
from project.engine.backbones import BackboneSpec
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_exactly
from project.engine.intervals import Interval
from project.engine.optim.optimizer import ParameterGroup
from project.engine.recipes import RecipeChoice, Situation
from project.engine.scoring import Metrics, Rows
from project.engine.task import Task
from project.engine.task_hooks import Facts, Graph, Settings
from project.engine.user_data import UserBatches
from project.errors import UserError
from project.files import PathLike
from project.tasks.polygon import building, map_scores, metrics, recipes, report
from project.tasks.polygon.convert import from_original
from project.tasks.polygon.data import BandList, PolygonData
from project.tasks.polygon.decoding.decode import Search, create_search, decode
from project.tasks.polygon.dense.detection import DenseDetector
from project.tasks.polygon.dense.network import map_losses
from project.tasks.polygon.export import graphs
from project.tasks.polygon.facts import facts_of_batches, facts_of_files, facts_of_original
from project.tasks.polygon.geo import writing
from project.tasks.polygon.geo.inputs import known_crs, open_scenes
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.loss import link_loss, sinkhorn, token_loss
from project.tasks.polygon.predict import Outlines, detections, map_scenes, write_map
from project.tasks.polygon.shapes import Geometry, vertex_count
from project.tasks.polygon.tokens import Detections
from project.tasks.polygon.user_data import tile_images, with_targets

log = logging.getLogger(__name__)


AtLeastTwo = Annotated[int, pydantic.Field(ge=2)]
Bands = Annotated[BandList, pydantic.BeforeValidator(lambda bands: bands.split(",") if type(bands) is str else bands)]


class Polygon(Task):
    """backbone, backbone_args: a timm name or `small`, and arguments for `timm.create_model`.
        From Python, it may be a module that returns feature maps or tokens.
    head: `sequence` is Pix2Poly, and `dense` traces shapes from per-pixel maps.
    backbone_lr_scale: with the dense head, the backbone's share of the learning rate.
    dense_width, views, square: the dense head's channels; the mirrored, turned and zoomed views that it averages in
        scoring and predicting; and whether it squares buildings that are nearly square.
    freeze_depthwise: with the dense head, keep the backbone's depthwise filters, whose gradients are slow on a CPU.
    dense_weight: the weight of the dense head's maps as an auxiliary loss of Pix2Poly.
    slots: the most vertices in a tile. `auto` is as many as the training data needs; `None` is that, but at least 192.
    bins: coordinate tokens along a tile's side; by default one per pixel edge.
    width, layers, heads, feedforward, dropout: the decoder's.
    score_widths: the hidden layers of each of the two nets that score links.
    sinkhorn_steps, link_weight: the link loss's normalisation, and its weight beside the token loss.
    mean, std: the input normalisation; by default that of the backbone's published weights.
    min_area: polygons of up to this many pixels are dropped.
    scoring: `published` adds the original's scores, faults included, as `published_*`.
    geometry: what your own Dataset's shapes are; by default their shapely type, and polygons for arrays.
    """

    name = "polygon"
    default_optimizer = {"lr": 4e-4, "weight_decay": 1e-4, "betas": (0.9, 0.95)}
    default_schedule = {"name": "linear", "warmup_fraction": 0.05, "warmup_start": 0.0, "final": 0.0}
    baseline = "baseline_iou"
    headline = ("building_f1", "apls", "building_precision", "building_recall", "corners", "true_corners")
    baseline_advice = "Train for longer, label more imagery, or check in panel.png that the labels lie on their roofs."
    batch_keys = PolygonData.sample_keys
    outputs = (".geojson", ".gpkg", ".shp", ".fgb", ".json", ".tif", ".tiff")
    predict_example = "IMAGERY"

    net: Any  # `Pix2Poly` or `DenseNet`
    data: PolygonData
    _search: Search | None = None  # shared by the batches of one validation, test or prediction
    _warned_of_slots = False
    _comparisons: Sequence[map_scores.Comparison] = ()

    def __init__(
        self,
        backbone: str | nn.Module = "vit_small_patch8_224.dino",
        *,
        backbone_args: Settings = None,
        head: Literal["sequence", "dense"] = "sequence",
        backbone_lr_scale: NonNegativeFloat = 1.0,
        dense_width: AtLeastTwo = 64,
        views: Annotated[int, pydantic.Field(ge=1, le=8)] = 4,
        square: bool = True,
        freeze_depthwise: bool = False,
        dense_weight: NonNegativeFloat = 0.0,
        slots: AtLeastTwo | Literal["auto"] | None = None,
        bins: AtLeastTwo | None = None,
        width: PositiveInt = 256,
        layers: PositiveInt = 6,
        heads: PositiveInt = 8,
        feedforward: PositiveInt = 2048,
        dropout: Fraction = 0.1,
        score_widths: Annotated[tuple[PositiveInt, ...], pydantic.Field(min_length=1)] = (256, 128, 64),
        sinkhorn_steps: PositiveInt = 100,
        link_weight: NonNegativeFloat = 10.0,
        mean: tuple[float, float, float] | None = None,
        std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None,
        min_area: NonNegativeFloat = 50.0,
        scoring: Literal["corrected", "published"] = "corrected",
        geometry: Geometry | None = None,
        weights: PathLike | None = "pretrained",
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)
        self.backbone_spec = BackboneSpec(backbone, backbone_args)
        self.is_dense, self.backbone_lr_scale, self.dense_weight = head == "dense", backbone_lr_scale, dense_weight
        self.dense_width, self.views, self.square, self.freeze_depthwise = dense_width, views, square, freeze_depthwise
        self.slots, self.bins, self.geometry = slots, bins, geometry
        self.width, self.layers, self.heads = width, layers, heads
        self.feedforward, self.dropout, self.score_widths = feedforward, dropout, score_widths
        self.sinkhorn_steps, self.link_weight = sinkhorn_steps, link_weight
        self.mean, self.std = mean, std
        self.min_area, self.scoring = min_area, scoring

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "iou", "max"

    @classmethod
    def choose_recipe(cls, situation: Situation) -> RecipeChoice:
        return recipes.choose(situation)

    def derive(self, data: PolygonData, inherited: Facts | None) -> Facts:
        return facts_of_files(self, data, inherited or {})

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        return facts_of_batches(self, batches, inherited or {})

    def _images(self, batch: Batch) -> torch.Tensor:
        return tile_images(batch, None if self.is_dense else self.net.vocabulary.size, self.net.bands)

    def convert_batch(self, batch: Batch) -> Batch:
        images, vocabulary = self._images(batch), None if self.is_dense else self.net.vocabulary
        batch = with_targets(batch, images, self.facts["geometry"], vocabulary, self.is_dense or self.dense_weight > 0)
        most = max(map(vertex_count, batch["shapes"]))
        if vocabulary and most > vocabulary.slots and self.training and not self._warned_of_slots:
            self._warned_of_slots = True
            log.warning(f"A tile has {most} vertices, so its target loses whole shapes. Raise model.slots to keep all.")
        return batch

    def build(self, pretrained: bool) -> nn.Module:
        if self.is_dense != (self.facts.get("head") == "dense"):
            raise UserError(
                "These weights are of the other model.head. To start from their backbone, use model.weights."
            )
        create = building.dense_network if self.is_dense else building.sequence_network
        return create(self.backbone_spec, self, self.facts, pretrained)

    def network_suits(self, facts: Facts) -> bool:
        keys = ["crop_size"] * self.net.fixed_size if self.is_dense else ["image_size", "bins", "slots"]
        same_bands = ImageryProfile(**facts["look"]).channels == self.net.bands
        return same_bands and all(facts[key] == self.facts[key] for key in keys)

    def start_from(self, source: dict[str, Any], same_task: bool) -> None:
        """A checkpoint of the other head gives its backbone."""
        facts = source[ENTRY]["facts"]
        same_head = same_task and facts.get("head", "sequence") == self.facts["head"]
        if same_head and not self.is_dense:
            self.net.set_slots(facts["slots"])
            super().start_from(source, same_head)
            self.net.set_slots(self.facts["slots"])
        else:
            super().start_from(source, same_head)

    def set_extra_state(self, state: torch.Tensor) -> None:
        """Lightning loads a checkpoint after the network was built for the data, which may need other slots."""
        super().set_extra_state(state)
        if not self.is_dense and self.facts.get("slots", self.net.vocabulary.slots) != self.net.vocabulary.slots:
            self.net.set_slots(self.facts["slots"])

    def parameter_groups(self) -> list[ParameterGroup]:
        if not self.is_dense:
            return super().parameter_groups()
        rest = [child for child in self.net.children() if child is not self.net.backbone]
        return [ParameterGroup(rest), ParameterGroup(self.net.backbone, self.backbone_lr_scale * self.lr)]

    def forward(self, images: torch.Tensor, *tokens: torch.Tensor) -> Any:
        return self.net(images, *tokens)

    def lr_factor(self, step: int) -> float:
        # A rate that falls to 0 gets there after the last step, as the original's does, and wastes none.
        # A total that is estimated from the clock already lies beyond the current step.
        is_estimate = self._run_length is not None and not self._run_length.is_counted
        extra_step = self.schedule.final == 0 and not is_estimate
        return self.schedule.factor(step, self.total_steps + extra_step, self.steps_per_epoch)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        return self.fast(self._losses)(batch["image"], batch.get("maps"), batch.get("tokens"), batch.get("successors"))

    def _losses(self, images: torch.Tensor, maps: Any, tokens: Any, successors: Any) -> dict[str, torch.Tensor]:
        if self.is_dense:
            return map_losses(self.net(images), maps)
        logits, scores, *dense = self.net(images, tokens[:, :-1], self.dense_weight > 0)
        with torch.autocast(images.device.type, enabled=False):
            vertices = token_loss(logits, tokens[:, 1:], self.net.vocabulary.pad)
            links = link_loss(sinkhorn(scores, self.net.dustbin, self.sinkhorn_steps), successors)
        losses = {"loss": vertices + self.link_weight * links, "tokens": vertices, "links": links}
        if dense:
            losses["maps"] = map_losses(dense[0], maps)["loss"]
            losses["loss"] = losses["loss"] + self.dense_weight * losses["maps"]
        return losses

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._search = None if self.is_dense else create_search(self.net)

    def on_validation_epoch_end(self) -> None:
        self._search = None  # training needs the memory of its caches
        super().on_validation_epoch_end()

    def on_test_start(self) -> None:
        self._search = None if self.is_dense else create_search(self.net)

    def on_test_epoch_end(self) -> None:
        self._search = None

    def on_predict_start(self) -> None:
        self._search = None if self.is_dense else create_search(self.net)

    def on_predict_epoch_end(self) -> None:
        self._search = None

    @property
    def detector(self) -> DenseDetector:
        return DenseDetector(self.net, self.facts["geometry"], self.views, self.min_area, self.square)

    def _detect(self, images: torch.Tensor, valid: list[np.ndarray] | None = None) -> list[Detections]:
        if self.is_dense:
            return self.detector.in_tiles(images, valid)
        return detections(
            decode(self.net, images, self._search), self.net.vocabulary, self.facts["geometry"], self.min_area
        )

    def measure(self, batch: Batch) -> Rows:
        """Metrics get a dictionary for each tile, as torchmetrics' detection metrics take it: see `Instances`."""
        found = self._detect(batch["image"], batch.get("valid") if self.data else None)
        rows = metrics.tile_rows(found, batch["shapes"], batch["image"].shape[-1], self.facts["geometry"])
        return rows if self.data else rows | {"truth": batch["shapes"]}

    def configure_metrics(self) -> Metrics:
        collections = {"": metrics.tile_metrics(self.facts["geometry"])}
        if self.scoring == "published" and self.facts["geometry"] == "polygons":
            collections["published"] = metrics.PublishedScores()
        return collections

    def score(self, rows: Rows) -> dict[str, float]:
        self._comparisons = map_scores.compare_maps(self, rows)
        return map_scores.run_scores(self, self._comparisons) | report.published_road_scores(self, rows)

    def interval(self, score: float, rows: Rows) -> Interval | None:
        return map_scores.interval(score, rows, self.facts.get("pooled", False))

    def report(self, rows: Rows, folder: Path) -> None:
        report.write_tiles(rows, self.data, folder / "tiles.csv")
        report.write_errors(self._comparisons, self.data, folder / "errors.geojson")

    def panel(self, rows: Rows) -> np.ndarray:
        return report.panel(rows, self.data)

    def predict_batch(self, batch: Batch) -> list[Detections]:
        """Each tile's shapes in its pixels, with their confidence."""
        return self._detect(self._images(batch))

    @validated
    def predict(
        self,
        inputs: Any,
        *,
        resolution: PositiveFloat | None = None,
        bands: Bands | None = None,
        nodata: float | None = None,
        area: PathLike | None = None,
        mosaic: bool = True,
        crs: str | None = None,
        min_confidence: Fraction = 0.0,
        min_area: NonNegativeFloat | None = None,
        batch_size: PositiveInt | None = None,
    ) -> list[Outlines]:
        """Map rasters, photos, arrays and folders. Adjoining rasters give one result.

        resolution: metres per pixel of inputs that have no CRS (default: as in training)
        bands: the bands for red, green and blue, as in 3,2,1 (default: as in training)
        nodata: a fill value that the files do not declare
        area: map only this: a vector file, or WEST,SOUTH,EAST,NORTH in degrees
        mosaic: join adjoining rasters
        crs: the CRS of the result, and of inputs that have a world file but no CRS
        min_confidence: leave out shapes below this
        min_area: leave out polygons of up to so many square metres, or pixels without a CRS (default: model.min_area)
        batch_size: tiles that Pix2Poly decodes at once (default: up to 512 on a GPU, 16 on a CPU)
        """
        crs = known_crs(crs)
        mosaics = open_scenes(inputs, self.facts, resolution, bands, mosaic=mosaic, nodata=nodata, area=area, crs=crs)
        with self.predicting(), closing(map_scenes(self, mosaics, min_confidence, min_area, batch_size)) as scenes:
            return [Outlines.of(*scene, crs) for scene in scenes]

    def predict_to(
        self,
        inputs: list[str],
        output: Path,
        *,
        draw: Path | None = None,
        probabilities: Path | None = None,
        **options: Any,
    ) -> None:
        """draw: a folder for pictures of each scene with its outlines
        probabilities: a GeoTIFF for the dense head's interior, boundary and distance maps
        """
        # This does not call `predict`, which holds all shapes in memory.
        options = validate_arguments(named_parameters(Polygon.predict), options)
        filters = {key: options.pop(key) for key in ("min_confidence", "min_area", "batch_size") if key in options}
        options["crs"] = known_crs(options.get("crs"))
        options["mosaic"] = options.get("mosaic", True) and output.suffix.lower() != ".json"
        mosaics, geometry = open_scenes(inputs, self.facts, **options), self.facts["geometry"]
        writing.check_format(output, mosaics, geometry, options["crs"], probabilities)
        with self.predicting(), closing(map_scenes(self, mosaics, **filters, probabilities=probabilities)) as scenes:
            write_map(scenes, geometry, output, options["crs"], draw)

    @classmethod
    def convert(
        cls,
        source: Path,
        *,
        geometry: Literal["polygons", "lines"] = "polygons",
        resolution: PositiveFloat | None = None,
    ) -> Self:
        """Read a published `.pth` file.

        geometry: what the network was trained to draw: lines for roads
        resolution: metres per pixel of its training data, to which other imagery is then resampled
        """
        tensors = from_original(read_state(source, "state_dict", "model_state_dict"))
        if "decoder.positions" not in tensors:
            raise UserError(f"{source} does not hold Pix2Poly's weights. Check the file and the task.")
        slots = tensors["decoder.positions"].shape[1] // 2
        task = cls(mean=(0, 0, 0), std=(1, 1, 1), weights=None, slots=slots, bins=224)
        task.create(facts_of_original(slots, geometry, resolution))
        load_exactly(task.net, tensors | task.net.normalise.state_dict(prefix="normalise."), source)
        return task

    def export_graphs(self) -> dict[str, Graph]:
        return graphs(self.net, self.facts["image_size"])
