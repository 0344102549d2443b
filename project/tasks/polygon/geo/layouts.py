"""Working out which files in a folder are imagery, which are its labels, and which split each belongs to."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import shapely

from project.data.folders import split_names
from project.data.inputs import Input
from project.data.scan import Listing, ending, no_files
from project.data.threads import stream_map
from project.errors import UserError, format_list
from project.tasks.polygon.geo.grouping import adjoining, other_products, without_repeats
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS, Raster, is_overlay, open_or_fail, overview
from project.tasks.polygon.geo.vectors import Vectors, coco_labels, has_outlines, is_coco, read_json, read_vectors

_SPLITS = dict.fromkeys(split_names("val"), "val") | {"train": "train", "training": "train", "test": "test"}
_MASK_FOLDERS = {"gt", "label", "labels", "mask", "masks", "map"}
_MASK_SUFFIX = re.compile(r"[-_.](mask|label|gt)$")
_SPACENET_COLOUR = {"rgb-pansharpen", "ps-rgb", "3band"}  # beside these lie the same chips in other bands
_INRIA = re.compile(r"(austin|chicago|kitsap|tyrol-w|vienna)\d+")
_INRIA_VALIDATION = r"\D+[1-5]"


class Scene(NamedTuple):
    """Rasters that form one mosaic. Without `vectors`, each has a mask."""

    split: str
    rasters: list[Raster]
    vectors: Vectors | None


@dataclass
class SceneFinder:
    """Finds the scenes under a root. The settings are the data module's, and `split` is one more folder name."""

    listing: Listing
    labels: list[Path] | None
    area: Path | None
    layer: str | None
    val_pattern: str | None
    mosaic: bool
    exif: bool
    split: str
    where: str | None = None
    nodata: float | None = None
    last_band: int = 1
    notes: list[str] = field(default_factory=list)
    unreadable: list[tuple[str, str, str]] = field(default_factory=list)  # split, path, problem

    @cached_property
    def labelled_area(self) -> Vectors | None:
        return read_vectors([self.area]) if self.area else None

    @cached_property
    def scenes(self) -> list[Scene]:
        paths = [self.listing.root / name for name in self.listing]
        rasters = [path for path in paths if ending(path.name) in RASTER_ENDINGS and not is_overlay(path)]
        given = [path for path in paths if self.area is None or path.resolve() != self.area.resolve()]
        labels = self.labels or given
        masks = [
            path for path in labels if ending(path.name) in RASTER_ENDINGS and (self.labels or self._is_mask(path))
        ]
        images = sorted({path for path in rasters if not self._is_mask(path)} - set(masks))
        if self.last_band <= 3:
            images = [path for path in images if _SPACENET_COLOUR & self._folders(path)] or images
        if not images:
            raise no_files(self.listing, "imagery")
        vectors, cocos = [], {}
        for path in (path for path in labels if ending(path.name) not in RASTER_ENDINGS):
            if ending(path.name) != ".json":
                vectors.append(path)
            elif is_coco(content := read_json(path)):
                cocos[path] = content
            elif isinstance(content, dict) and "features" in content:
                vectors.append(path)
        if not (cocos or vectors or masks):
            raise UserError(
                f"{self.listing.root} has imagery but no labels. Put a GeoJSON, GeoPackage, shapefile or COCO file "
                "beside it, or masks in masks/, or name them with data.labels_path."
            )
        if cocos and (vectors or masks):
            cocos, images = self._coco_or_others(cocos, images, [*vectors, *masks])
        if self.where and (cocos or not vectors):
            raise UserError("data.where filters the features of vector files, and these labels are COCO or masks.")
        stems = [path.stem for path in images if self._split(path) != "test"]
        if self.val_pattern is None and all(map(_INRIA.fullmatch, stems)):
            # The published split needs scenes on both of its sides.
            sides = {bool(re.fullmatch(_INRIA_VALIDATION, stem)) for stem in stems}
            self.val_pattern = _INRIA_VALIDATION if len(sides) == 2 else None
        scenes = self._coco(cocos, images) if cocos else self._by_folder(images, vectors, masks)
        if not scenes:
            reason = f"No label is named like {format_list(images, 2)}."
            if self.unreadable:
                reason = "Cannot read {1}: {2}.".format(*self.unreadable[0])
            raise UserError(f"{self.listing.root} has no readable imagery with labels. {reason}")
        files = {scene.vectors for scene in scenes if scene.vectors}
        if left_out := sum(vectors.left_out for vectors in files):
            self.notes.append(
                f"{left_out:,} features are tagged as something other than a building or a road, and are left out. "
                "data.where chooses others."
            )
        return scenes

    def _coco_or_others(
        self, cocos: dict[Path, dict], images: list[Path], others: list[Path]
    ) -> tuple[dict[Path, dict], list[Path]]:
        """COCO files are the labels if they outline most of the images. Returns those to use, and the images."""
        outlined = {path: content for path, content in cocos.items() if has_outlines(content)}
        named = {PurePosixPath(name).name for path in outlined for name in coco_labels(path, outlined[path])}
        rest = [path for path in images if path.name not in named]
        if 2 * len(rest) < len(images):
            self.notes.append(
                f"The labels are the COCO files, and not {format_list(others, 3)}. data.labels_path chooses."
            )
            return cocos, images
        self.notes.append(
            f"The labels are {format_list(others, 3)}. The COCO file {format_list(cocos, 3)} outlines "
            f"{len(images) - len(rest):,} of {len(images):,} images, and is left out. data.labels_path chooses."
        )
        paired, placed = _pairs(images, others), self._open("", [path for path in images if path.name in named])
        return {}, [path for path in images if path not in placed or path in paired or placed[path].is_placed]

    def _folders(self, path: Path) -> set[str]:
        root = self.listing.root
        return {name.lower() for name in path.relative_to(root).parts[:-1]} if path.is_relative_to(root) else set()

    def _is_mask(self, path: Path) -> bool:
        return bool(_MASK_FOLDERS & self._folders(path) or _MASK_SUFFIX.search(path.stem.lower()))

    def _split(self, path: Path, words: set[str] | None = None) -> str:
        known = {self.split.lower(): self.split} | _SPLITS
        return next((known[word] for word in sorted(self._folders(path) | (words or set())) if word in known), "")

    def _open(self, split: str, paths: list[Path], nodata: float | None = None) -> dict[Path, Raster]:
        opened = stream_map(lambda path: open_or_fail(Input(str(path), path), self.exif, nodata), paths, 16)
        results = dict(zip(paths, opened, strict=True))
        for path, result in results.items():
            if isinstance(result, UserError):
                self.unreadable.append(
                    (split, str(path), str(result).removeprefix(f"Cannot read {path}: ").rstrip("."))
                )
        return {path: raster for path, raster in results.items() if isinstance(raster, Raster)}

    def _held(self, split: str, path: Path) -> str:
        held = split in ("", "train") and self.val_pattern and re.fullmatch(self.val_pattern, path.stem)
        return "val" if held else split

    def _coco(self, files: dict[Path, dict], images: list[Path]) -> list[Scene]:
        by_name, by_split = defaultdict(list), defaultdict(list)
        for path in images:
            by_name[path.name].append(path)
        for file in files:
            by_split[self._split(file, set(re.findall("[a-z]+", file.stem.lower())))].append(file)
        scenes = []
        for split, candidates in by_split.items():
            chosen = [file for file in candidates if file.name == "annotation.json"] or candidates
            if len({file.parent for file in chosen}) < len(chosen):
                raise UserError(f"These COCO files are rivals: {format_list(chosen)}. Name one with data.labels_path.")
            for file in chosen:
                labelled = coco_labels(file, files[file])
                paths = [_coco_image(file, name, by_name[PurePosixPath(name).name], split) for name in labelled]
                rasters = self._open(split, paths, self.nodata)
                for path, vectors in zip(paths, labelled.values(), strict=True):
                    if path in rasters:
                        scenes.append(Scene(self._held(split, path), [rasters[path]], vectors))
        return scenes

    def _by_folder(self, images: list[Path], vectors: list[Path], masks: list[Path]) -> list[Scene]:
        scenes = []
        for split in sorted(set(map(self._split, images))):
            members = [path for path in images if self._split(path) == split]
            files, mask_files = ([p for p in paths if self._split(p) == split] for paths in (vectors, masks))
            files = files or [path for path in vectors if not self._split(path)]
            pairs, mask_pairs = _pairs(members, files), _pairs(members, mask_files or masks * bool(self.labels))
            if len(files) > 1 and 2 * len(pairs) <= min(len(files), len(members) + 1) and not self.labels:
                raise UserError(
                    f"Several files could hold the labels: {format_list(files)}. Name one with data.labels_path."
                )
            if len(files) == 1 and len(members) > 1:
                pairs = {}
            labelled = list(pairs) or (members if files else list(mask_pairs))
            left = sorted(set(members) - set(labelled))
            if left and (labelled or split != "test"):  # a test set often comes without its labels
                self.notes.append(f"{len(left):,} images have no label file, and are left out: {format_list(left, 3)}")
            rasters = self._distinct(self._open(split, labelled, self.nodata))
            opened = self._open(split, [mask_pairs[path] for path in rasters if path in mask_pairs])
            for path, raster in list(rasters.items()):
                raster.mask = _fitting(opened.get(mask_pairs.get(path, path)), raster, needed=not files)
                if not files and raster.mask is None:
                    del rasters[path]
            scenes += self._grouped(split, rasters, files, pairs)
        return scenes

    def _distinct(self, rasters: dict[Path, Raster]) -> dict[Path, Raster]:
        kept = without_repeats(list(rasters.values()))
        others = other_products(kept, self.last_band)
        if others:
            names = format_list(sorted(raster.entry.name for raster in others), 3)
            self.notes.append(f"These lie over imagery with other bands, and are left out: {names}.")
        return {raster.entry.source: raster for raster in kept if raster not in others}

    def _grouped(
        self, split: str, rasters: dict[Path, Raster], files: list[Path], pairs: dict[Path, Path]
    ) -> list[Scene]:
        in_pixels = any("pixel_annotations" in self._folders(file) for file in files)
        shared = read_vectors(files, self.layer, self.where) if files and not pairs else None
        unplaced = [path for path, raster in rasters.items() if (raster.corners[0] == 0).all() and raster.crs is None]
        if shared and unplaced and len(rasters) > 1:
            raise UserError(
                f"{format_list(unplaced, 2)} has no georeference, so {shared.name} cannot be placed on it. "
                "Use GeoTIFFs, or "
                "give each image a label file of its own name, in pixels."
            )
        masked = any(raster.mask for raster in rasters.values())
        # Centre lines beside road masks are the better labels. Polygons may as well be the labelled region.
        if shared and masked and not self.labels and (shapely.get_dimensions(shared.shapes) == 2).any():
            raise UserError(
                f"Both {shared.name} and the masks could be the labels. Name them with data.labels_path or, if that "
                "file is the labelled region, give it as data.area."
            )
        scenes = []
        for name in sorted({self._held(split, path) for path in rasters}):
            members = [raster for path, raster in rasters.items() if self._held(split, path) == name]
            groups, rivals = adjoining(members) if self.mosaic and not in_pixels else ([[r] for r in members], [])
            if rivals:
                names = format_list((f"{first.entry.name} and {second.entry.name}" for first, second in rivals), 2)
                self.notes.append(f"These overlap but differ, so each is a scene of its own: {names}.")
            for group in groups:
                vectors = shared
                if pairs:
                    vectors = read_vectors([pairs[raster.entry.source] for raster in group], self.layer, self.where)
                    vectors.in_pixels = in_pixels
                scenes.append(Scene(name, group, vectors))
        return scenes


def _pairs(images: list[Path], labels: list[Path]) -> dict[Path, Path]:
    """Each image's label file: the one of its name or, as in SpaceNet, of its area and chip number."""

    def key(path: Path) -> str:
        stem = re.sub(r"^[38]band_|(?<=\d)_geo$", "", _MASK_SUFFIX.sub("", path.stem.lower()))
        return "".join(chip.groups()) if (chip := re.search(r"(aoi_\d+).*(_img\d+)$", stem)) else stem

    by_key = defaultdict(list)
    for path in labels:
        by_key[key(path)].append(path)
    return {image: _nearest(image, by_key[key(image)]) for image in images if by_key[key(image)]}


def _nearest(path: Path, candidates: list[Path]) -> Path:
    """Of files with one name, that which shares most folders with `path`."""
    shared = [len(set(path.parts[:-1]) & set(other.parts[:-1])) for other in candidates]
    if shared.count(max(shared)) > 1:
        raise UserError(f"{format_list(candidates)} could each belong to {path}. Move away all but one.")
    return candidates[shared.index(max(shared))]


def _coco_image(file: Path, name: str, candidates: list[Path], split: str) -> Path:
    candidates = [path for path in candidates if path.as_posix().endswith(f"/{name}")] or candidates
    in_split = [path for path in candidates if split and any(split in part.lower() for part in path.parts[-3:-1])]
    return _nearest(file, in_split or candidates) if candidates else file.parent / name


def _fitting(mask: Raster | None, image: Raster, needed: bool) -> Raster | None:
    """The mask in the image's CRS. One without a georeference of its own lies on the image's grid."""
    if mask is None:
        return None
    if mask.windowed and needed:
        # A background is often declared as nodata. Only beside a background of 0 does nodata mean "not labelled".
        values, known = overview(mask)
        mask.nodata_is_zero = not values[~known].any() or bool(known.any() and values[known].any(1).all())
    if mask.is_placed and image.is_placed:
        placed = mask.warped(image.crs) if mask.windowed and image.crs and mask.crs not in (None, image.crs) else mask
        if shapely.Polygon(placed.corners).intersection(shapely.Polygon(image.corners)).area:
            return placed
        problem = "lies elsewhere on the ground than its image" if mask.crs else None
    else:
        problem = None
    if not problem and (mask.width, mask.height) == (image.width, image.height) and not image.warp_to:
        return replace(mask, transform=image.transform, crs=image.crs)
    if not needed:
        return None
    problem = problem or f"is {mask.width} x {mask.height}, unlike the {image.width} x {image.height} of its image"
    raise UserError(f"The mask {mask.entry.name} {problem} {image.entry.name}. Export both on one grid.")
