"""From a user's imagery and labels to the tiles of each split."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pydantic
import shapely
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from project.data import seeding
from project.data.pictures import save_image
from project.data.scan import listed, scan
from project.data.scenes import demo_folder, make_scene
from project.data.store.cache import cached
from project.data.store.pack import Pack
from project.data.store.packing import Item, Place, Source
from project.engine.arguments import to_builtin
from project.engine.datamodule import DataModule
from project.errors import MissingSplit, UserError
from project.files import PathLike
from project.tasks.polygon.geo.layouts import SceneFinder
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS
from project.tasks.polygon.geo.tiling import IMAGES, SUMMARY, TABLE, Tiler
from project.tasks.polygon.geo.vectors import VECTOR_ENDINGS
from project.tasks.polygon.samples import TileSamples, pipeline
from project.tasks.polygon.shapes import apply
from project.tasks.polygon.tokens import Vocabulary

log = logging.getLogger(__name__)

_LAYOUT = 1  # raised when the cached tiles change
_SIDECARS = frozenset({".prj", ".shx", ".xml", ".tfw", ".pgw", ".jgw", ".wld", ".msk"})

BandList = Annotated[list[PositiveInt], pydantic.Field(min_length=1, max_length=3)]


@dataclass(eq=False, kw_only=True)
class PolygonData(DataModule):
    """Rasters with vectors or masks, or COCO tiles, with or without `train/` and `val/`.

    split: the split that is scored, or `all`.
    labels_path, layer: a label file or a folder of them, where the root leaves doubt; a GeoPackage's layer.
    area: a vector file of the region that is labelled. Nothing outside it is used.
    geometry: `polygons` or `lines`; by default what most labels are.
    resolution: metres per pixel; `native`; or `auto`, which is as fine as lets typical buildings fit a tile.
    bands: the file's bands for red, green and blue, from 1.
    values: the (low, high) that become 0 and 255 in deep files; `scene` for each one's extremes; by default measured.
    overlap: pixels that neighbouring tiles share.
    mosaic: whether adjoining rasters are one scene.
    hold_out: what `val_fraction` counts: `block`, `scene`, or the `first` scenes by name.
    val_pattern: a regular expression for the names, without endings, of the images that are held out.
    simplify: a tolerance in pixels; by default 1.8 for masks and none for vectors.
    order: of the vertices in a target.
    whole_pixels: round vertices to pixel indices and trace masks through them, as the original does.
    """

    of_root = ("labels_path", "layer", "area")
    sample_keys = ("image", "shapes")

    batch_size: PositiveInt = 24
    val_batch_size: PositiveInt | None = 128
    labels_path: PathLike | None = None
    layer: str | None = None
    area: PathLike | None = None
    geometry: Literal["auto", "polygons", "lines"] = "auto"
    resolution: Literal["auto", "native"] | PositiveFloat = "auto"
    bands: BandList | None = None
    values: Literal["scene"] | tuple[float, float] | None = None
    overlap: NonNegativeInt = 34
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
            key: path and str(Path(path).expanduser().absolute()) for key, path in paths.items()
        }

    def demo_root(self, count: int) -> Path:
        return generated_scenes(count, self.image_size)

    def read(self, root: Path, training: bool, profile: ImageryProfile | None = None) -> None:
        self._reading = root, training
        folder = self._cut(root, profile)
        summary = json.loads((folder / SUMMARY).read_text(encoding="utf-8", errors="surrogateescape"))
        self.scenes, self.kind, self.profile = summary["scenes"], summary["geometry"], ImageryProfile(**summary["look"])
        if self.kind == "lines" and self.order == "shuffled":
            raise UserError("data.order=shuffled would lose where each line starts. Use sorted or stored.")
        table = pa.ipc.open_file(pa.memory_map(str(folder / TABLE))).read_all()
        pack = self.pack(_source(root, folder, table, summary["unreadable"]))
        train, scored = self._split(table, pack, [split for split, _, _ in summary["unreadable"]], training)
        if not len(scored) and self.split != "val":
            raise MissingSplit(f"{root} has no samples in the split {self.split}. Check data.root and data.split.")
        self.validation = TileSamples(pack, table, scored, self.kind, training=False) if len(scored) else None
        if training:
            steps = pipeline(self.augment, self.whole_pixels)
            self.training = TileSamples(
                pack,
                table,
                train,
                self.kind,
                training=True,
                augment=steps,
                order=self.order,
                whole_pixels=self.whole_pixels,
            )
        if self.root is not None:
            metres = self.profile.resolution
            scale = (
                f"{np.mean(metres):.3g} m per pixel" if metres else f"1/{self.profile.shrink:.3g} of the images' size"
            )
            files = sum(scene["files"] for scene in self.scenes)
            log.info(
                f"Tiles of {self.kind} at {scale}: {len(table):,} (images: {files:,}, scenes: {len(self.scenes):,})."
            )
        for note in summary["notes"] if profile is None else ():
            log.warning(note)

    def adopt(self, facts: dict[str, Any]) -> None:
        if facts["image_size"] != self.image_size:
            raise UserError(f"This model takes tiles of {facts['image_size']} pixels. Set data.image_size to that.")
        if facts["geometry"] != self.kind:
            raise UserError(f"This model draws {facts['geometry']}, but the labels are {self.kind}. Use other data.")
        # What the settings leave open follows the model, so that other imagery looks like what it learned from.
        known, profile = ImageryProfile(**facts["look"]), self.profile
        if self.resolution == "auto":
            profile = replace(profile, resolution=profile.resolution and known.resolution, shrink=known.shrink)
        if self.values is None and profile.values and known.values:
            profile = replace(profile, values=known.values)
        if profile != self.profile:
            self.read(*self._reading, profile)
        vocabulary = Vocabulary(self.image_size, facts["bins"], facts["slots"])
        if self.training and self.training.vocabulary != vocabulary:
            self.training.vocabulary, counts = vocabulary, self.training.column("vertices")
            if crowded := np.count_nonzero(counts > vocabulary.slots):
                log.log(
                    logging.INFO if self.root is None else logging.WARNING,
                    f"{crowded:,} of {len(counts):,} training tiles have more than {vocabulary.slots} vertices (at "
                    f"most {counts.max()}), so their targets lose whole shapes. To keep all, raise model.slots, set "
                    "data.simplify or use a finer data.resolution.",
                )

    def _cut(self, root: Path, profile: ImageryProfile | None) -> Path:
        if 2 * self.overlap > self.image_size:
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
        listing = scan(root, endings, quiet=True)
        named = [*(labels or ()), *filter(None, [area])]
        beside = listed(root, (str(path.with_suffix(end)) for path in named for end in (path.suffix, ".prj")))
        version = (_LAYOUT, listing.fingerprint, scan(root, _SIDECARS, quiet=True).fingerprint, beside.fingerprint)
        values = self.values if self.values in (None, "scene") else [to_builtin(self.values)] * 3
        tiler = Tiler(
            size=self.image_size,
            overlap=self.overlap,
            geometry=self.geometry,
            resolution=self.resolution,
            values=values,
            bands=to_builtin(self.bands),
            simplify=self.simplify,
            whole_pixels=self.whole_pixels,
            hold_out=self.hold_out,
            profile=profile,
        )
        split = "val" if self.split in ("train", "test", "all") else self.split
        choices: dict[str, Any] = {
            "layer": self.layer,
            "val_pattern": self.val_pattern,
            "mosaic": self.mosaic,
            "exif": self.exif,
            "split": split,
        }
        identity = (str(root), str(labels_path), str(area), tuple(choices.values()), asdict(tiler))
        finder = SceneFinder(listing, labels or None, area, **choices)
        return cached("tiles", identity, version, lambda folder: tiler.cut(finder, folder))

    def _existing(self, key: str) -> Path | None:
        """A path setting, which may be relative to the root."""
        if (given := getattr(self, key)) is None:
            return None
        for path in (Path(given).expanduser().absolute(), self._reading[0] / given):
            if path.exists():
                setattr(self, key, path)
                return path
        raise UserError(f"data.{key}: {given} does not exist.")

    def _split(self, table: pa.Table, pack: Pack, damaged: list[str], training: bool) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train on and to score."""
        scene, unit = table["scene"].to_numpy(), table["unit"].to_numpy()
        splits = np.array([entry["split"] or "train" for entry in self.scenes], object)[scene]
        if not {"val", "test"} & set(splits):
            pool = np.flatnonzero(splits == "train")
            units, inverse = np.unique(unit[pool], return_inverse=True)
            if self.hold_out == "first":
                held = np.arange(len(units)) < max(
                    int(self.val_fraction * len(units)), len(units) > 1 and self.val_fraction > 0
                )
            else:
                labelled = np.bincount(inverse, table["vertices"].to_numpy()[pool]) > 0
                held = seeding.hold_out(len(units), self.val_fraction, self.seed, labelled)
            splits[pool[held[inverse]]] = "val"
            self.records["split.json"] = {"held_out": list(self._described(table, pool[held[inverse]]))}
        scored = "test" if self.split == "val" and "val" not in splits else self.split
        names = {*splits, *(split or "train" for split in damaged)} if scored == "all" else {scored}
        for name in sorted(names | {"train"} if training else names):
            bad = [len(table) + index for index, split in enumerate(damaged) if (split or "train") == name]
            # A tile stands in for each sound file, so that the share of damaged ones is a share of files.
            sound = sum(entry["files"] for entry in self.scenes if (entry["split"] or "train") == name)
            pack.usable(np.array([*range(min(sound, len(table))), *bad], int), name == "train", self.problems)
        return np.flatnonzero(splits == "train"), np.flatnonzero(np.isin(splits, list(names)))

    def _described(self, table: pa.Table, rows: np.ndarray) -> Iterator[dict[str, Any]]:
        """The scene and bounds of each unit that `rows` are in."""
        ranges = [(axis, end) for end in ("min", "max") for axis in "xy"]
        for unit in table.take(rows).group_by(["scene", "unit"], use_threads=False).aggregate(ranges).to_pylist():
            scene = self.scenes[unit["scene"]]
            box = np.reshape([unit[f"{axis}_{end}"] for axis, end in ranges], (2, 2)) + np.array(
                [[0], [self.image_size]]
            )
            bounds = np.sort(apply(np.array(scene["transform"]), box), 0).ravel().tolist()
            yield {"scene": scene["name"], "crs": scene["crs"], "bounds": bounds}


def _source(root: Path, folder: Path, table: pa.Table, unreadable: list[list[str]]) -> Source:
    """The tiles where they lie, and after them an entry for each file that could not be read."""

    def items() -> Iterator[Item]:
        for row, extent in enumerate(zip(table["offset"].to_pylist(), table["length"].to_pylist(), strict=True)):
            yield Item(f"tile {row}", Place(str(folder / IMAGES), *extent))  # type: ignore[arg-type]
        for _, path, problem in unreadable:

            def fail(problem: str = problem.removeprefix(f"Cannot read {path}: ").rstrip(".")) -> bytes:
                raise ValueError(problem)

            yield Item(path, fail)

    size = (folder / IMAGES).stat().st_size
    return Source(root, folder.parent.name, folder.name, size, len(table) + len(unreadable), items, True, True)


def generated_scenes(count: int, tile: int) -> Path:
    """`count` scenes in `train/` and a tenth as many in `val/`, each a PNG beside a GeoJSON file in pixels."""

    def write(folder: Path) -> None:
        kinds, extent = ("square", "square", "triangle", "corner"), (0.22 * tile, 0.44 * tile)
        for split, scenes in (("train", count), ("val", max(count // 10, 1))):
            for number in range(scenes):
                rng = seeding.generator("outlines", split, number)
                scene = make_scene(rng, 4 * tile, 4 * tile, (16, 24), extent, kinds, stretch=1.5)
                outlines = shapely.MultiPolygon([shapely.Polygon(shape.outline.round(2)) for shape in scene.shapes])
                (folder / split).mkdir(exist_ok=True)
                save_image(folder / split / f"{number:04}.png", scene.image)
                (folder / split / f"{number:04}.geojson").write_text(shapely.to_geojson(outlines))

    return demo_folder("outlines", (count, tile), write)
