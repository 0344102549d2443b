"""From a user's imagery and labels to the tiles of each split."""

import functools
import logging
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from project.data.scan import DiskSpelling, listed, scan
from project.data.store.cache import cached
from project.engine.arguments import to_builtin
from project.engine.datamodule import DataModule
from project.errors import UserError
from project.files import PathLike
from project.tasks.polygon.crops import RandomCrops
from project.tasks.polygon.demo import generated_scenes
from project.tasks.polygon.geo.blocks import Blocks
from project.tasks.polygon.geo.layouts import SceneFinder
from project.tasks.polygon.geo.listing import list_root
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS
from project.tasks.polygon.geo.regions import as_in_format_1, described, regions_of
from project.tasks.polygon.geo.survey import Surveyor, read_survey
from project.tasks.polygon.geo.tiling import Region, Tiler, Tiles
from project.tasks.polygon.geo.vectors import VECTOR_ENDINGS
from project.tasks.polygon.samples import TileSamples, pipeline
from project.tasks.polygon.tokens import Vocabulary

log = logging.getLogger(__name__)

_LAYOUT = 3  # raised when the cached tiles change
AUTO_AREA = "auto"

BandList = Annotated[list[PositiveInt], pydantic.Field(min_length=1)]


@dataclass(eq=False, kw_only=True)
class PolygonData(DataModule):
    """Rasters with vectors or masks, or COCO tiles, with or without `train/` and `val/`.

    split: the split that is scored, or `all`.
    labels_path, layer: a label file or a folder of them, where the root leaves doubt; a GeoPackage's layer.
    where: an SQL condition on the labels' attributes.
    area: a vector file of the region that is labelled. Nothing outside it is used. `auto` leaves out large stretches
        without labels, and `None` takes all imagery as labelled.
    geometry: `polygons` or `lines`; by default what most labels are.
    resolution: metres per pixel; `native`; or `auto`, which is as fine as lets typical buildings fit a tile.
    bands: the file's bands for red, green and blue, from 1; a longer list; or `all`.
    nodata: a fill value that the files do not declare.
    values: the (low, high) that become 0 and 255 in deep files; `scene` for each one's extremes; by default measured.
    overlap: pixels that neighbouring tiles share; `None` for a quarter of a tile.
    crops: train on so many crops an epoch, at random places, angles and scales, and not on the tiles.
    crop_size: their side; by default a tile's, which is the only one that Pix2Poly takes.
    mosaic: whether adjoining rasters are one scene.
    hold_out: what `val_fraction` counts: `block`, `scene`, or the `first` scenes by name.
    val_pattern: a regular expression for the names, without endings, of the images that are held out.
    simplify: a tolerance in pixels; by default 1.8 for masks and none for vectors.
    order: of the vertices in a target.
    whole_pixels: round vertices to pixel indices and trace masks through them, as the original does.
    """

    of_root = ("labels_path", "layer", "where", "area")
    root_may_be_file = True
    sample_keys = ("image", "shapes")

    batch_size: PositiveInt = 24
    val_batch_size: PositiveInt | None = 128
    labels_path: PathLike | None = None
    layer: str | None = None
    where: str | None = None
    area: PathLike | None = AUTO_AREA
    geometry: Literal["auto", "polygons", "lines"] = "auto"
    resolution: Literal["auto", "native"] | PositiveFloat = "auto"
    bands: BandList | Literal["all"] | None = None
    nodata: float | None = None
    values: Literal["scene"] | tuple[float, float] | None = None
    overlap: NonNegativeInt | None = 34
    crops: PositiveInt | None = None
    crop_size: PositiveInt | None = None
    mosaic: bool = True
    hold_out: Literal["auto", "block", "scene", "first"] = "auto"
    val_pattern: str | None = None
    simplify: NonNegativeFloat | None = None
    order: Literal["sorted", "stored", "shuffled"] = "sorted"
    whole_pixels: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        paths = {key: getattr(self, key) for key in ("labels_path", "area")}
        return super().arguments | {
            key: str(Path(path).expanduser().absolute()) for key, path in paths.items() if path not in (None, AUTO_AREA)
        }

    @property
    def tile_overlap(self) -> int:
        return self.image_size // 4 if self.overlap is None else self.overlap

    @property
    def training_size(self) -> int:
        return (self.crops and self.crop_size) or self.image_size

    def demo_root(self, count: int) -> Path:
        return generated_scenes(count, self.image_size)

    def read(self, root: Path, training: bool, profile: ImageryProfile | None = None) -> None:
        self._reading = root, training
        finder, state = self._finder(root)
        values = self.values if self.values in (None, "scene") else [to_builtin(self.values)]
        settings = (self.geometry, self.resolution, values, to_builtin(self.bands), profile, self.area == AUTO_AREA)
        surveyor = Surveyor(self.training_size, self.training_size != self.image_size, *settings)
        # Settings are part of an entry's version, so that trying several leaves no copies.
        identity, version = (str(root), profile is None), (state, asdict(surveyor))
        survey = cached("scenes", identity, version, functools.partial(surveyor.write, finder), root)
        summary, columns = read_survey(survey)
        self.scenes, self.kind, self.profile = summary["scenes"], summary["geometry"], ImageryProfile(**summary["look"])
        if self.kind == "lines" and self.order == "shuffled":
            raise UserError("data.order=shuffled would lose where each line starts. Use sorted or stored.")
        for note in summary["notes"] if profile is None else ():
            log.warning(note)
        scores_a_model = profile is None and not training and self.model_facts
        if scores_a_model and (wanted := self._profile_for(self.model_facts)) != self.profile:
            return self.read(root, training, wanted)
        tiler = Tiler(
            self.image_size,
            self.tile_overlap,
            self.kind,
            self.simplify,
            self.whole_pixels,
            self.profile,
            self.values is None,
        )

        def cut(side: str, regions: list[Region]) -> Tiles:
            version = (state, asdict(tiler), [(region.scene, region.outline.wkb) for region in regions])
            folder = cached("tiles", (*identity, side), version, functools.partial(tiler.cut, finder, regions), root)
            return Tiles(folder, self.image_size, self.tile_overlap, self.profile.channels)

        every = Blocks(columns, np.arange(len(columns["scene"])), self.scenes, summary["files"])
        train, scored = self._regions(every, summary["unreadable"], functools.partial(cut, "pool"))
        self.validation = (
            TileSamples(cut(self.split, scored), self.scenes, self.kind, False) or None if scored else None
        )
        if train:
            self.training = self._training_samples(cut("training", train))
        if self.root is not None:
            metres = self.profile.resolution
            scale = (
                f"{np.mean(metres):.3g} m per pixel" if metres else f"1/{self.profile.shrink:.3g} of the images' size"
            )
            log.info(
                f"Reading {self.kind} at {scale} (images: {len(summary['files']):,}, scenes: {len(self.scenes):,})."
            )

    def _training_samples(self, tiles: Tiles) -> TileSamples:
        steps, crops = self.augment, None
        if self.crops and len(tiles):
            crops, steps = RandomCrops(tiles, self.kind, self.crops, self.training_size, steps is None), steps or []
        augment = pipeline(steps, self.whole_pixels, self.profile.channels)
        return TileSamples(tiles, self.scenes, self.kind, True, augment, self.order, self.whole_pixels, crops)

    def adopt(self, facts: dict[str, Any]) -> None:
        dense = facts.get("head") == "dense"
        if not dense and facts["image_size"] != self.image_size:
            raise UserError(f"This model takes tiles of {facts['image_size']} pixels. Set data.image_size to that.")
        if not dense and self.training_size != self.image_size:
            raise UserError("Pix2Poly trains and predicts at one size. Set data.crop_size=null.")
        if facts["geometry"] != self.kind:
            raise UserError(f"This model draws {facts['geometry']}, but the labels are {self.kind}. Use other data.")
        if (profile := self._profile_for(facts)) != self.profile:
            self.read(*self._reading, profile)
        if self.training:
            self.training.with_maps = dense or facts.get("with_maps", False)
        if dense:
            return
        vocabulary = Vocabulary(self.image_size, facts["bins"], facts["slots"])
        if self.training and self.training.vocabulary != vocabulary:
            self.training.vocabulary, counts = vocabulary, self.training.column("vertices")
            if crowded := np.count_nonzero(counts > vocabulary.slots):
                log.log(
                    logging.INFO if self.root is None else logging.WARNING,
                    f"{crowded:,} of {len(counts):,} training tiles have more than {vocabulary.slots} vertices (at "
                    f"most {counts.max()}), so their targets lose whole shapes. To keep all, set model.slots=auto or "
                    "data.simplify, or use a finer data.resolution.",
                )

    def _profile_for(self, facts: dict[str, Any]) -> ImageryProfile:
        """What the settings leave open follows the model, so that other imagery looks like what it learned from."""
        known, profile = ImageryProfile(**facts["look"]), self.profile
        if self.resolution == "auto":
            profile = replace(profile, resolution=profile.resolution and known.resolution, shrink=known.shrink)
        if self.values is None and profile.values and known.values:
            profile = replace(profile, values=known.values)
        if profile.channels != known.channels:
            raise UserError(f"This model takes {known.channels} bands, and not {profile.channels}. Set data.bands.")
        return profile

    def _finder(self, root: Path) -> tuple[SceneFinder, object]:
        """What finds the scenes, and a value that changes whenever its result may."""
        if 2 * self.tile_overlap > self.image_size:
            raise UserError(f"data.overlap={self.overlap} is over half of data.image_size={self.image_size}. Lower it.")
        if isinstance(self.values, tuple | list) and self.values[0] >= self.values[1]:
            raise UserError(f"data.values={list(self.values)} should be [low, high].")
        try:
            re.compile(self.val_pattern or "")
        except re.error as error:
            raise UserError(f"data.val_pattern is not a regular expression: {error}.") from error
        endings = RASTER_ENDINGS | VECTOR_ENDINGS
        area, labels_path = self._existing("area"), self._existing("labels_path")
        labels = labels_path and [labels_path]
        if labels_path and labels_path.is_dir():
            labels = [labels_path / name for name in scan(labels_path, endings, quiet=True)]
            if not labels:
                raise UserError(f"data.labels_path: {labels_path} holds no vector files or masks.")
        listing, state = list_root(root)
        named = [*(labels or ()), *filter(None, [area])]
        beside = listed(
            listing.root, (str(path.with_suffix(end)) for path in named for end in (path.suffix, ".prj", ".dbf"))
        )
        split = "val" if self.split in ("train", "test", "all") else self.split
        choices: dict[str, Any] = {
            "layer": self.layer,
            "val_pattern": self.val_pattern,
            "mosaic": self.mosaic,
            "exif": self.exif,
            "split": split,
            "where": self.where,
            "nodata": self.nodata,
            "last_band": 5 if self.bands == "all" else max(self.bands or [1]),
        }
        version = (_LAYOUT, state, beside.fingerprint, str(labels_path), str(area), choices)
        return SceneFinder(listing, labels or None, area, **choices), version

    def _existing(self, key: str) -> Path | None:
        """A path setting, which may be relative to the root."""
        if (given := getattr(self, key)) in (None, AUTO_AREA):
            return None
        root = self._reading[0]
        for folder in (Path.cwd(), root.parent if root.is_file() else root):
            if (path := folder / DiskSpelling(folder)(str(Path(given).expanduser()))).exists():
                setattr(self, key, path)
                return path
        raise UserError(f"data.{key}: {given} does not exist.")

    def _regions(
        self, every: Blocks, damaged: list[list[str]], cut: Callable[[list[Region]], Tiles]
    ) -> tuple[list[Region], list[Region]]:
        """The regions to train on and to score."""
        root, training = self._reading
        splits = np.array([scene["split"] or "train" for scene in self.scenes], object)
        undivided = not {"val", "test"} & set(splits)
        if self.hold_out == "first" and undivided and self.val_fraction and not self.folds:
            first = np.flatnonzero(splits == "train")
            splits[first[: max(int(self.val_fraction * len(first)), len(first) > 1)]] = "val"

        @functools.cache
        def find(name: str) -> Blocks | None:
            everything = name == "all" or (self.split == "all" and not training)
            unreadable = {path: problem for split, path, problem in damaged if everything or (split or "train") == name}
            part = replace(every.only((splits[every["scene"]] == name) | everything), unreadable=unreadable)
            if not len(part.rows):
                part.usable(name == "train", self.problems)
                return None
            if name != "train" or everything:
                return part
            part = part.grouped(self.hold_out, self._known)
            if undivided and "val" not in splits and self._known:
                return as_in_format_1(part, self._known, self.image_size, self.tile_overlap, self.hold_out, cut)
            return part

        train, scored = self.choose(root, find, training)
        if scored is not None and len(scored.rows) and not scored["labelled"].any():
            log.warning("The scored imagery has no labels, so its scores say little. Label more of it.")
        held_out = scored is not None and self.scored_name == "val" and (self.folds or "val" not in splits)
        if scored is not None and self.scored_name == "val" and (held_out or undivided):
            self.records["split.json"] = {"held_out": list(described(scored))}
        pool = find("train")
        others = pool.only(~np.isin(pool.rows, scored.rows)) if held_out and pool and scored else None
        return regions_of(train) if train else [], regions_of(scored, others) if scored else []
