"""Pix2Poly as a LightningModule."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import nn

from project.data.samples import Batch, stack
from project.data.threads import stream_map
from project.engine.arguments import Fraction, construct, named_parameters, validate_arguments, validated
from project.engine.backbones import BackboneSpec, Normalise, create_backbone
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.weights import load_exactly
from project.engine.intervals import Interval, mean_interval
from project.engine.scoring import Metrics, Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.engine.user_data import UserBatches, check_images
from project.errors import UserError
from project.files import PathLike
from project.tasks.polygon import metrics, report
from project.tasks.polygon.convert import from_original
from project.tasks.polygon.data import BandList, PolygonData
from project.tasks.polygon.decoding.decode import Decoded, Search, create_search, decode
from project.tasks.polygon.export import graphs
from project.tasks.polygon.geo import writing
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.loss import link_loss, sinkhorn, token_loss
from project.tasks.polygon.network import Decoder, Pix2Poly, SmallTrunk, SpatialBackbone
from project.tasks.polygon.predict import Outlines, ScenePredictor, large_enough, open_scenes
from project.tasks.polygon.shapes import Geometry, Shapes, vertex_count
from project.tasks.polygon.tokens import Detections, Vocabulary
from project.tasks.polygon.user_data import find_geometry, tile_images, tile_shapes

log = logging.getLogger(__name__)


AtLeastTwo = Annotated[int, pydantic.Field(ge=2)]
Bands = Annotated[BandList, pydantic.BeforeValidator(lambda bands: bands.split(",") if type(bands) is str else bands)]


class Polygon(Task):
    """backbone, backbone_args: a timm name or `small`, and arguments for `timm.create_model`.
        From Python, it may be a module that returns feature maps or tokens.
    slots: the most vertices in a tile.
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
    baseline_advice = "Train for longer, label more imagery, or check in panel.png that the labels lie on their roofs."
    batch_keys = PolygonData.sample_keys
    outputs = (".geojson", ".gpkg", ".json")
    predict_example = "IMAGERY"

    net: Pix2Poly
    data: PolygonData
    _search: Search | None = None  # shared by the batches of one validation, test or prediction
    _warned_of_slots = False

    def __init__(
        self,
        backbone: str | nn.Module = "vit_small_patch8_224.dino",
        *,
        backbone_args: Settings = None,
        slots: AtLeastTwo = 192,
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
        self.slots, self.bins, self.geometry = slots, bins, geometry
        self.width, self.layers, self.heads = width, layers, heads
        self.feedforward, self.dropout, self.score_widths = feedforward, dropout, score_widths
        self.sinkhorn_steps, self.link_weight = sinkhorn_steps, link_weight
        self.mean, self.std = mean, std
        self.min_area, self.scoring = min_area, scoring

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "iou", "max"

    def derive(self, data: PolygonData, inherited: Facts | None) -> Facts:
        if self.geometry not in (None, data.kind):
            raise UserError(f"model.geometry is for your own Dataset. For files, set data.geometry={self.geometry}.")
        tiles = {"image_size": data.image_size, "overlap": data.overlap, "exif": data.exif}
        imagery = {"geometry": data.kind, "look": asdict(data.profile)}
        return tiles | self._token_facts(data.image_size, inherited) | imagery

    def derive_from_batches(self, batches: UserBatches, inherited: Facts | None) -> Facts:
        images = tile_images(batches.first)
        check_images(images, normalised=self.mean is not None)
        size = images.shape[-1]
        geometry = self.geometry or find_geometry(batches) or (inherited or {}).get("geometry", "polygons")
        tiles = {"image_size": size, "overlap": size * PolygonData.overlap // PolygonData.image_size, "exif": True}
        return tiles | self._token_facts(size, inherited) | {"geometry": geometry, "look": asdict(ImageryProfile())}

    def _token_facts(self, size: int, inherited: Facts | None) -> Facts:
        return {"slots": self.slots, "bins": self.bins or (inherited or {}).get("bins", size + 1)}

    def convert_batch(self, batch: Batch) -> Batch:
        vocabulary = self.net.vocabulary
        images = tile_images(batch, vocabulary.size)
        shapes = tile_shapes(batch, self.facts["geometry"], vocabulary.size)
        if not self._warned_of_slots and (most := max(map(vertex_count, shapes))) > vocabulary.slots and self.training:
            self._warned_of_slots = True
            log.warning(f"A tile has {most} vertices, so its target loses whole shapes. Raise model.slots to keep all.")
        targets = [dict(zip(("tokens", "successors"), vocabulary.encode(tile), strict=True)) for tile in shapes]
        return batch | {"image": images, "shapes": shapes} | stack(targets)

    def build(self, pretrained: bool) -> Pix2Poly:
        if self.width % self.heads:
            raise UserError(f"model.heads={self.heads} must divide model.width={self.width}.")
        vocabulary = Vocabulary(self.facts["image_size"], self.facts["bins"], self.facts["slots"])
        backbone = self._create_backbone(pretrained)
        normalise = Normalise.of(
            backbone.model if isinstance(backbone, SpatialBackbone) else backbone, self.mean, self.std
        )
        decoder = Decoder(vocabulary, self.width, self.layers, self.heads, self.feedforward, self.dropout)
        return Pix2Poly(normalise, backbone, decoder, vocabulary, self.score_widths)

    def _create_backbone(self, pretrained: bool) -> nn.Module:
        backbone, arguments = self.backbone_spec.backbone, self.backbone_spec.backbone_args or {}
        if isinstance(backbone, nn.Module):
            return SpatialBackbone(backbone)
        if backbone != "small":
            return create_backbone(
                str(backbone), pretrained, self.facts["image_size"], False, **{"num_classes": 0} | arguments
            )
        if pretrained:
            raise UserError("model.backbone=small has no pretrained weights. Add model.weights=null.")
        return construct(SmallTrunk, arguments, "model.backbone_args")

    def network_suits(self, facts: Facts) -> bool:
        return all(facts[key] == self.facts[key] for key in ("image_size", "bins", "slots"))

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.net(images, tokens)

    def lr_factor(self, step: int) -> float:
        # A rate that falls to 0 gets there after the last step, as the original's does, and wastes none.
        # A total that is estimated from the clock already lies beyond the current step.
        is_estimate = self._run_length is not None and not self._run_length.is_counted
        extra_step = self.schedule.final == 0 and not is_estimate
        return self.schedule.factor(step, self.total_steps + extra_step, self.steps_per_epoch)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        return self.fast(self._losses)(batch["image"], batch["tokens"], batch["successors"])

    def _losses(self, images: torch.Tensor, tokens: torch.Tensor, successors: torch.Tensor) -> dict[str, torch.Tensor]:
        logits, scores = self.net(images, tokens[:, :-1])
        with torch.autocast(images.device.type, enabled=False):
            vertices = token_loss(logits, tokens[:, 1:], self.net.vocabulary.pad)
            links = link_loss(sinkhorn(scores, self.net.dustbin, self.sinkhorn_steps), successors)
        return {"loss": vertices + self.link_weight * links, "tokens": vertices, "links": links}

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._search = create_search(self.net)

    def on_validation_epoch_end(self) -> None:
        self._search = None  # training needs the memory of its caches
        super().on_validation_epoch_end()

    def on_test_start(self) -> None:
        self._search = create_search(self.net)

    def on_test_epoch_end(self) -> None:
        self._search = None

    def on_predict_start(self) -> None:
        self._search = create_search(self.net)

    def on_predict_epoch_end(self) -> None:
        self._search = None

    def _detections(self, decoded: Decoded) -> Detections:
        return large_enough(decoded.found(self.net.vocabulary, self.facts["geometry"]), self.min_area)

    def measure(self, batch: Batch) -> Rows:
        """Metrics get a dictionary for each tile, as torchmetrics' detection metrics take it: see `Instances`."""
        size, geometry = self.facts["image_size"], self.facts["geometry"]

        def measure_tile(pair: tuple[Decoded, Shapes]) -> dict[str, Any]:
            found = self._detections(pair[0])
            preds = metrics.instances(found.shapes, size, geometry, found.confidence)
            target = metrics.instances(pair[1], size, geometry)
            scores, labelled = metrics.tile_scores(preds, target), metrics.union(target).any()
            return {"preds": preds, "target": target, "found": found, "scores": scores, "labelled": labelled}

        decoded = decode(self.net, batch["image"], self._search)
        return stack(list(stream_map(measure_tile, zip(decoded, batch["shapes"], strict=True), 4)))

    def configure_metrics(self) -> Metrics:
        collections = {"": metrics.tile_metrics(self.facts["geometry"])}
        if self.scoring == "published" and self.facts["geometry"] == "polygons":
            collections["published"] = metrics.PublishedScores()
        return collections

    def score(self, rows: Rows) -> dict[str, float]:
        """The published scores of roads are by scene. In the user's own Dataset, each tile is one."""
        if self.scoring != "published" or self.facts["geometry"] != "lines":
            return {}
        scenes = rows["scores"] if self.data is None else report.scene_scores(rows, self.data)
        return {f"published_{name}": float(np.mean([s[name] for s in scenes])) for name in ("iou", "f1", "accuracy")}

    def interval(self, score: float, rows: Rows) -> Interval | None:
        interval = mean_interval([tile["iou"] for tile in rows["scores"]])
        return interval and (max(interval[0], 0.0), min(interval[1], 1.0))

    def report(self, rows: Rows, folder: Path) -> None:
        report.write_tiles(rows, self.data, folder / "tiles.csv")

    def panel(self, rows: Rows) -> np.ndarray:
        return report.panel(rows, self.data)

    def predict_batch(self, batch: Batch) -> list[Detections]:
        """Each tile's shapes in its pixels, with their confidence."""
        images = tile_images(batch, self.facts["image_size"])
        return [self._detections(decoded) for decoded in decode(self.net, images, self._search)]

    @validated
    def predict(
        self,
        inputs: Any,
        *,
        resolution: PositiveFloat | None = None,
        bands: Bands | None = None,
        min_confidence: Fraction = 0.0,
        batch_size: PositiveInt | None = None,
    ) -> list[Outlines]:
        """Map rasters, photos, arrays and folders. Adjoining rasters give one result.

        resolution: metres per pixel of inputs that have no CRS (default: as in training)
        bands: the bands for red, green and blue, as in 3,2,1 (default: as in training)
        min_confidence: leave out shapes below this
        batch_size: tiles decoded at once (default: up to 512 on a GPU, 16 on a CPU)
        """
        with self.predicting():
            predictor = ScenePredictor(self.net, self.facts, self.min_area, min_confidence, batch_size)
            with closing(predictor.map(open_scenes(inputs, self.facts, resolution, bands))) as scenes:
                return [Outlines.of(*scene) for scene in scenes]

    def predict_to(self, inputs: list[str], output: Path, *, draw: Path | None = None, **options: Any) -> None:
        """draw: a folder for pictures of each scene with its outlines"""
        # This does not call `predict`, which holds all shapes in memory.
        options = validate_arguments(named_parameters(Polygon.predict), options)
        resolution, bands = options.pop("resolution", None), options.pop("bands", None)
        ending, geometry, counts = output.suffix.lower(), self.facts["geometry"], Counter[str]()
        mosaics = open_scenes(inputs, self.facts, resolution, bands, join=ending != ".json")
        writing.check_format(ending, mosaics, geometry)

        def counted(found: Detections) -> Detections:
            counts[geometry] += len(found.shapes)
            return found

        with self.predicting():
            predictor = ScenePredictor(self.net, self.facts, self.min_area, **options)
            with closing(predictor.map(mosaics)) as mapped:
                scenes: Iterator[writing.SceneDetections] = (
                    (mosaic, map(counted, chunks)) for mosaic, chunks in mapped
                )
                writing.write(output, writing.with_overlays(scenes, draw) if draw else scenes, geometry)
        log.info("Found %s %s.", f"{counts[geometry]:,}", geometry)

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
        tokens = {"slots": tensors["decoder.positions"].shape[1] // 2, "bins": 224}
        task = cls(mean=(0, 0, 0), std=(1, 1, 1), weights=None, **tokens)  # type: ignore[arg-type]
        profile = ImageryProfile([resolution] * 2 if resolution else None, values="scene")
        task.create(
            tokens | {"image_size": 224, "overlap": 44, "exif": False, "geometry": geometry, "look": asdict(profile)}
        )
        load_exactly(task.net, tensors | task.net.normalise.state_dict(prefix="normalise."), source)
        return task

    def export_graphs(self) -> dict[str, Graph]:
        return graphs(self.net)
