"""Pix2Poly as a LightningModule."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import cv2
import numpy as np
import pydantic
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from project.data import pictures
from project.data.formats.tables import write_table
from project.data.inputs import Input
from project.data.samples import Batch, stack
from project.data.threads import stream_map
from project.engine.arguments import Fraction, construct
from project.engine.backbones import Normalise, create_backbone
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.weights import load_exactly
from project.engine.scoring import Rows
from project.engine.task import Facts, Graph, Settings, Task
from project.errors import UserError
from project.files import PathLike
from project.tasks.polygon import metrics, writing
from project.tasks.polygon.data import BandList, PolygonData
from project.tasks.polygon.decoding import Decoded, Search, create_search, decode
from project.tasks.polygon.graphs import graphs
from project.tasks.polygon.loss import link_loss, sinkhorn, token_loss
from project.tasks.polygon.mosaic import Look, Mosaic
from project.tasks.polygon.network import Decoder, Pix2Poly, SmallTrunk
from project.tasks.polygon.original import renamed
from project.tasks.polygon.predict import Mapped, Mapper, Outlines, large_enough, open_scenes
from project.tasks.polygon.rasters import open_raster
from project.tasks.polygon.shapes import Shapes, draw, moved, shift, zoom
from project.tasks.polygon.tokens import Found, Vocabulary

log = logging.getLogger(__name__)

_TRUE_COLOUR = (0, 255, 255)
_PANEL_SIDE = 256

Several = Annotated[int, pydantic.Field(ge=2)]


class Polygon(Task):
    """backbone, backbone_args: a timm name or `small`, and arguments for `timm.create_model`.
    slots: the most vertices in a tile.
    bins: coordinate tokens along a tile's side; by default one per pixel edge.
    width, layers, heads, feedforward, dropout: the decoder's.
    score_widths: the hidden layers of each of the two nets that score links.
    sinkhorn_steps, link_weight: the link loss's normalisation, and its weight beside the token loss.
    mean, std: the input normalisation; by default that of the backbone's published weights.
    min_area: polygons of up to this many pixels are dropped.
    scoring: `published` adds the original's scores, faults included, as `published_*`.
    """

    name = "polygon"
    default_optimizer = {"lr": 4e-4, "weight_decay": 1e-4, "betas": (0.9, 0.95)}
    default_schedule = {"name": "linear", "warmup_fraction": 0.05, "warmup_start": 0.0, "final": 0.0}
    outputs = (".geojson", ".gpkg", ".json")
    predict_example = "IMAGERY"

    net: Pix2Poly
    data: PolygonData
    _search: Search | None = None  # shared by the batches of one validation

    def __init__(
        self,
        backbone: str = "vit_small_patch8_224.dino",
        *,
        backbone_args: Settings = None,
        slots: Several = 192,
        bins: Several | None = None,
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
        weights: PathLike | None = "pretrained",
        optimizer: Settings = None,
        schedule: Settings = None,
    ) -> None:
        super().__init__(weights, optimizer, schedule)

    @property
    def monitor(self) -> tuple[str, Literal["min", "max"]]:
        return "iou", "max"

    def derive(self, data: PolygonData, inherited: Facts | None) -> Facts:
        own = self.settings
        kept = {name: getattr(data, name) for name in ("image_size", "overlap", "exif")}
        tokens = {"slots": own.slots, "bins": own.bins or (inherited or {}).get("bins", data.image_size + 1)}
        return kept | tokens | {"geometry": data.kind, "look": asdict(data.look)}

    def build(self, pretrained: bool) -> Pix2Poly:
        own, arguments = self.settings, self.settings.backbone_args or {}
        if own.width % own.heads:
            raise UserError(f"model.heads={own.heads} must divide model.width={own.width}.")
        vocabulary = Vocabulary(self.facts["image_size"], self.facts["bins"], self.facts["slots"])
        if own.backbone != "small":
            backbone = create_backbone(
                own.backbone, pretrained, vocabulary.size, False, **{"num_classes": 0} | arguments
            )
        elif pretrained:
            raise UserError("model.backbone=small has no pretrained weights. Add model.weights=null.")
        else:
            backbone = construct(SmallTrunk, arguments, "model.backbone_args")
        decoder = Decoder(vocabulary, own.width, own.layers, own.heads, own.feedforward, own.dropout)
        return Pix2Poly(Normalise.of(backbone, own.mean, own.std), backbone, decoder, vocabulary, own.score_widths)

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.net(images, tokens)

    def lr_factor(self, step: int) -> float:
        # A rate that falls to 0 gets there after the last step, as the original's does, and wastes none.
        return self.schedule.factor(step, self.total_steps + (self.schedule.final == 0), self.steps_per_epoch)

    def losses(self, batch: Batch) -> dict[str, torch.Tensor]:
        return self.fast(self._losses)(batch["image"], batch["tokens"], batch["successors"])

    def _losses(self, images: torch.Tensor, tokens: torch.Tensor, successors: torch.Tensor) -> dict[str, torch.Tensor]:
        logits, scores = self.net(images, tokens[:, :-1])
        with torch.autocast(images.device.type, enabled=False):
            vertices = token_loss(logits, tokens[:, 1:], self.net.vocabulary.pad)
            links = link_loss(sinkhorn(scores, self.net.dustbin, self.settings.sinkhorn_steps), successors)
        return {"loss": vertices + self.settings.link_weight * links, "tokens": vertices, "links": links}

    def on_validation_start(self) -> None:
        super().on_validation_start()
        self._search = create_search(self.net)

    def on_validation_epoch_end(self) -> None:
        self._search = None  # training needs the memory of its caches
        super().on_validation_epoch_end()

    def measure(self, batch: Batch) -> Rows:
        size, geometry = self.facts["image_size"], self.facts["geometry"]

        def measured(pair: tuple[Decoded, Shapes]) -> dict[str, Any]:
            found = large_enough(pair[0].found(self.net.vocabulary, geometry), self.settings.min_area)
            row = {"found": found, "measures": metrics.measure_tile(found, pair[1], size, geometry)}
            if self.settings.scoring == "published" and geometry == "polygons":
                row["published"] = metrics.measure_tile(found, pair[1], size, geometry, published=True)
            return row

        decoded = decode(self.net, batch["image"], self._search)
        return stack(list(stream_map(measured, zip(decoded, batch["shapes"], strict=True), 4)))

    def score(self, rows: Rows) -> dict[str, float]:
        scores = metrics.summarise(rows["measures"])
        if self.settings.scoring == "published":
            published = metrics.summarise(rows["published"]) if "published" in rows else self._road_scores(rows)
            scores |= {f"published_{name}": value for name, value in published.items() if name != "baseline_iou"}
        return scores

    def _road_scores(self, rows: Rows) -> dict[str, float]:
        """Whole scenes, drawn from all their tiles, against their masks or else their drawn labels."""
        tiles, indices, scores = self.data.validation, rows["index"].numpy(), []
        scenes, xs, ys = (tiles.column(name)[indices] for name in ("scene", "x", "y"))
        for number in np.unique(scenes):
            scene, own = self.data.scenes[number], np.flatnonzero(scenes == number)
            found, truth = (
                metrics.stroked(np.concatenate([moved(of(i), shift(xs[i], ys[i])) for i in own]), *scene["size"])
                for of in (lambda i: rows["found"][i].shapes, lambda i: tiles.shapes(indices[i]))
            )
            if scene["mask"] and scene["split"] in ("val", "test"):
                mask = Mosaic([open_raster(Input(scene["mask"], Path(scene["mask"])))], Look(), of_masks=True)
                truth = mask.read(0, 0, mask.width, mask.height).image.max(2) > 0
            scores.append(metrics.mask_scores(found, truth))
        return {name: float(np.mean([entry[name] for entry in scores])) for name in scores[0]}

    def report(self, rows: Rows, folder: Path) -> None:
        tiles, indices = self.data.validation, rows["index"].numpy()
        places = zip(*(tiles.column(name)[indices].tolist() for name in ("scene", "x", "y", "vertices")), strict=True)
        lines = (
            (self.data.scenes[scene]["name"], *rest, len(found.shapes), round(tile["iou"], 4), round(tile["ciou"], 4))
            for (scene, *rest), found, tile in zip(places, rows["found"], rows["measures"], strict=True)
        )
        write_table(folder / "tiles.csv", ["scene", "x", "y", "true_vertices", "found", "iou", "ciou"], lines)

    def panel(self, rows: Rows) -> np.ndarray:
        """Tiles from the best to the worst: the labels above, and the predictions below."""
        ranked = sorted(range(len(rows["found"])), key=lambda place: -rows["measures"][place]["iou"])
        ranked = [place for place in ranked if rows["measures"][place]["covered"]] or ranked
        chosen = [ranked[i] for i in np.linspace(0, len(ranked) - 1, min(6, len(ranked))).astype(int)]
        batch = self.data.fetch(self.data.validation, rows["index"][chosen].numpy())
        enlarge = zoom(*[_PANEL_SIDE / self.facts["image_size"]] * 2)

        def picture(image: np.ndarray, shapes: np.ndarray, colour: Any, caption: str) -> np.ndarray:
            canvas = cv2.resize(image, (_PANEL_SIDE, _PANEL_SIDE))
            return pictures.captioned(draw(canvas, moved(shapes, enlarge), colour, 2), caption)

        above, below = [], []
        for place, image, truth in zip(chosen, pictures.from_tensor(batch["image"]), batch["shapes"], strict=True):
            caption = f"predicted, IoU {rows['measures'][place]['iou']:.2f}"
            above.append(picture(image, truth, _TRUE_COLOUR, "labels"))
            below.append(picture(image, rows["found"][place].shapes, writing.FOUND_COLOUR, caption))
        return pictures.grid([above, below])

    def predict(
        self,
        inputs: Any,
        *,
        resolution: float | None = None,
        bands: list[int] | None = None,
        min_confidence: float = 0.0,
        batch_size: int | None = None,
    ) -> list[Outlines]:
        """Map rasters, photos, arrays and folders. Adjoining rasters give one result. Options are as `predict_to`'s."""
        with self.predicting():
            mapper = Mapper(self.net, self.facts, self.settings.min_area, min_confidence, batch_size)
            with closing(mapper.map(open_scenes(inputs, self.facts, resolution, bands))) as scenes:
                return [Outlines.of(*scene) for scene in scenes]

    def predict_to(
        self,
        inputs: list[str],
        output: Path,
        *,
        draw: Path | None = None,
        resolution: PositiveFloat | None = None,
        bands: str | None = None,
        min_confidence: Fraction = 0.0,
        batch_size: PositiveInt | None = None,
    ) -> None:
        """draw: a folder for pictures of each scene with its outlines
        resolution: metres per pixel of inputs that have no CRS (default: as in training)
        bands: the bands for red, green and blue, as in 3,2,1 (default: as in training)
        min_confidence: leave out shapes below this
        batch_size: tiles decoded at once (default: up to 512 on a GPU, 16 on a CPU)
        """
        ending, geometry, counts = output.suffix.lower(), self.facts["geometry"], Counter[str]()
        try:
            chosen = bands and pydantic.TypeAdapter(BandList).validate_python(bands.split(","))
        except pydantic.ValidationError:
            raise UserError(f"--bands {bands} should be one to three numbers from 1, as in 3,2,1.") from None
        mosaics = open_scenes(inputs, self.facts, resolution, chosen or None, join=ending != ".json")
        writing.check_format(ending, mosaics, geometry)

        def counted(found: Found) -> Found:
            counts[geometry] += len(found.shapes)
            return found

        with self.predicting():
            mapper = Mapper(self.net, self.facts, self.settings.min_area, min_confidence, batch_size)
            with closing(mapper.map(mosaics)) as mapped:
                scenes: Iterator[Mapped] = ((mosaic, map(counted, chunks)) for mosaic, chunks in mapped)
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
        tensors = renamed(read_state(source, "state_dict", "model_state_dict"))
        if "decoder.positions" not in tensors:
            raise UserError(f"{source} does not hold Pix2Poly's weights. Check the file and the task.")
        tokens = {"slots": tensors["decoder.positions"].shape[1] // 2, "bins": 224}
        task = cls(mean=(0, 0, 0), std=(1, 1, 1), weights=None, **tokens)  # type: ignore[arg-type]
        look = Look([resolution] * 2 if resolution else None, values="scene")
        task.create(
            tokens | {"image_size": 224, "overlap": 44, "exif": False, "geometry": geometry, "look": asdict(look)}
        )
        load_exactly(task.net, tensors | task.net.normalise.state_dict(prefix="normalise."), source)
        return task

    def export_graphs(self) -> dict[str, Graph]:
        return graphs(self.net)
