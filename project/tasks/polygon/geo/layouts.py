"""Working out which files in a folder are imagery, which are its labels, and which split each belongs to."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import shapely

from project.data.folders import split_names
from project.data.inputs import Input
from project.data.scan import Listing, ending, no_files
from project.data.threads import stream_map
from project.errors import UserError, format_list
from project.tasks.polygon.geo.mosaic import adjoining
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS, Raster, open_or_fail
from project.tasks.polygon.geo.vectors import Vectors, coco_labels, is_coco, read_json, read_vectors

_SPLITS = dict.fromkeys(split_names("val"), "val") | {"train": "train", "training": "train", "test": "test"}
_MASK_FOLDERS = {"gt", "label", "labels", "mask", "masks", "map"}
_MASK_SUFFIX = re.compile(r"[-_.](mask|label|gt)$")
_SPACENET_COLOUR = {"rgb-pansharpen", "ps-rgb"}  # beside these lie the same chips in other bands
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
    notes: list[str] = field(default_factory=list)
    unreadable: list[tuple[str, str, str]] = field(default_factory=list)  # split, path, problem

    @cached_property
    def labelled_area(self) -> Vectors | None:
        return read_vectors([self.area]) if self.area else None

    @cached_property
    def scenes(self) -> list[Scene]:
        paths = [self.listing.root / name for name in self.listing]
        rasters = [path for path in paths if ending(path.name) in RASTER_ENDINGS]
        given = [path for path in paths if self.area is None or path.resolve() != self.area.resolve()]
        labels = self.labels or given
        masks = [
            path for path in labels if ending(path.name) in RASTER_ENDINGS and (self.labels or self._is_mask(path))
        ]
        images = sorted({path for path in rasters if not self._is_mask(path)} - set(masks))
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
        stems = [path.stem for path in images if self._split(path) != "test"]
        if self.val_pattern is None and stems and all(map(_INRIA.fullmatch, stems)):
            self.val_pattern = _INRIA_VALIDATION
        scenes = self._coco(cocos, images) if cocos else self._by_folder(images, vectors, masks)
        if not scenes:
            reason = f"No label is named like {format_list(images, 2)}."
            if self.unreadable:
                reason = "Cannot read {1}: {2}.".format(*self.unreadable[0])
            raise UserError(f"{self.listing.root} has no readable imagery with labels. {reason}")
        return scenes

    def _folders(self, path: Path) -> set[str]:
        root = self.listing.root
        return {name.lower() for name in path.relative_to(root).parts[:-1]} if path.is_relative_to(root) else set()

    def _is_mask(self, path: Path) -> bool:
        return bool(_MASK_FOLDERS & self._folders(path) or _MASK_SUFFIX.search(path.stem.lower()))

    def _split(self, path: Path, words: set[str] | None = None) -> str:
        known = {self.split.lower(): self.split} | _SPLITS
        return next((known[word] for word in sorted(self._folders(path) | (words or set())) if word in known), "")

    def _open(self, split: str, paths: list[Path]) -> dict[Path, Raster]:
        opened = stream_map(lambda path: open_or_fail(Input(str(path), path), self.exif), paths, 16)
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
                rasters = self._open(split, paths)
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
            rasters = self._open(split, labelled)
            opened = self._open(split, [mask_pairs[path] for path in rasters if path in mask_pairs])
            for path, raster in list(rasters.items()):
                raster.mask = _fitting(opened.get(mask_pairs.get(path, path)), raster, needed=not files)
                if not files and raster.mask is None:
                    del rasters[path]
            scenes += self._grouped(split, rasters, files, pairs)
        return scenes

    def _grouped(
        self, split: str, rasters: dict[Path, Raster], files: list[Path], pairs: dict[Path, Path]
    ) -> list[Scene]:
        in_pixels = any("pixel_annotations" in self._folders(file) for file in files)
        shared = read_vectors(files, self.layer) if files and not pairs else None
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
            for group in adjoining(members) if self.mosaic and not in_pixels else [[raster] for raster in members]:
                vectors = shared
                if pairs:
                    vectors = read_vectors([pairs[raster.entry.source] for raster in group], self.layer)
                    vectors.in_pixels = in_pixels
                scenes.append(Scene(name, group, vectors))
        return scenes


def _pairs(images: list[Path], labels: list[Path]) -> dict[Path, Path]:
    """Each image's label file: the one of its name or, as in SpaceNet, of its area and chip number."""

    def key(path: Path) -> str:
        stem = _MASK_SUFFIX.sub("", path.stem.lower())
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
    if mask is None or (mask.width, mask.height) == (image.width, image.height):
        return mask
    if needed:
        raise UserError(
            f"The mask {mask.entry.name} is {mask.width} x {mask.height}, but its image {image.entry.name} is "
            f"{image.width} x {image.height}. Export both on one grid."
        )
    return None
