"""Photos with their disparity, as batches of crops that warp-back turns into training samples."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from project.data.decode import Kind
from project.data.profiles import to_srgb
from project.data.samples import Batch, Request, Samples
from project.data.splits import Identities, by_position
from project.data.store.pack import Pack
from project.data.store.packing import Item, Source
from project.data.streams import upload
from project.data.transforms.pipelines import Pipeline, require_rgb
from project.errors import format_list
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.agreement import aligned
from project.tasks.view_synthesis.disparity.estimator import Estimator
from project.tasks.view_synthesis.disparity.maps import Size
from project.tasks.view_synthesis.layout import Layout
from project.tasks.view_synthesis.rendering.camera import PoseSampler

log = logging.getLogger(__name__)

_LONGEST = 32  # times the other side


def map_pack(layout: Layout, photos: Pack, size: Size, depth: bool, antialias: bool, estimator: Estimator) -> Pack:
    """The prepared maps, row for row with `photos`, so that each is checked, resized and sharpened only once."""
    shapes = list(zip(photos.height.tolist(), photos.width.tolist(), strict=True))

    notes: list[str] = []

    def prepare(row: int, file: Path | None, given: bool) -> bytes:
        shape = shapes[row]
        if file is None:
            raise maps.MapError("its photo is unreadable")
        if max(shape) > _LONGEST * min(shape):
            raise maps.MapError(f"its photo is over {_LONGEST} times as long as it is wide; crop it")
        disparity = maps.to_disparity(maps.read_values(file), given and (depth or layout.depth))
        maps.check_upright((len(disparity), disparity.shape[1]), shape)
        if given and photos.kind[row] != Kind.UNREADABLE:
            disparity, note = aligned(photos.image(row), disparity, int(photos.orientation[row]))
            notes.extend([f"{file} {note}"] if note else [])
        return maps.encode(maps.prepared(disparity, maps.cover_size(shape, size), antialias))

    def items() -> Iterable[Item]:
        files = layout.map_files()
        lacking = [row for row, file in enumerate(files) if file is None and photos.kind[row] != Kind.UNREADABLE]
        estimates = dict(zip(lacking, estimator.cached(photos, lacking), strict=True))
        for row, file in enumerate(files):
            yield Item(str(file or photos.path(row)), partial(prepare, row, file or estimates.get(row), bool(file)))

    variant = ("maps", size, depth, antialias, photos.folder.parent.name, photos.exif, estimator.name, estimator.depth)
    fingerprint = (layout.photos.fingerprint, layout.depth, layout.maps and layout.maps.fingerprint, estimator.version)
    room = 2 * size[0] * size[1] * len(photos)
    pack = Pack.of(Source(layout.photos.root, variant, fingerprint, room, len(photos), items))
    if notes:
        log.warning(
            "%s maps do not suit their photos as they are: %s", f"{len(notes):,}", format_list(sorted(notes), 3)
        )
    return pack


class FoundPhotos(NamedTuple):
    """Some `rows` of a folder's photos. Their maps are opened only when needed, since that may estimate them."""

    photos: Pack
    open_maps: Callable[[], Pack]
    rows: np.ndarray

    def identities(self) -> Identities:
        return Identities(self.photos.fingerprints(self.rows), lambda index: self.photos.name(self.rows[index]))

    def only(self, kept: np.ndarray) -> "FoundPhotos":
        return self._replace(rows=self.rows[kept])

    def usable(self, training: bool, problems: dict[str, str]) -> "FoundPhotos":
        readable = self.only(self.photos.usable(self.rows, training, problems))
        return readable.only(self.open_maps().usable(readable.rows, training, problems))

    def positional_hold_out(self, settings: dict[str, Any]) -> np.ndarray | None:
        usable = self.open_maps().kind[self.rows] != Kind.UNREADABLE
        if (drawn := by_position(settings, int(usable.sum()))) is None:
            return None
        held = np.zeros(len(self.rows), bool)
        held[usable] = drawn
        return held


@dataclass
class Photos(Samples):
    """Crops of `size`, each with a pose, which `make(images, disparities, poses, threads)` turns into a batch.

    That happens in the feeder thread and on the device, so the step never waits for the rasteriser's counts.
    """

    photos: Pack
    maps: Pack
    rows: np.ndarray
    size: Size
    poses: PoseSampler
    make: Callable[[Tensor, Tensor, Tensor, int], Batch]
    antialias: bool = True
    srgb: bool = False
    pipeline: Pipeline | None = None

    @property
    def threaded(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return self.photos.path(self.rows[index])

    def load(self, request: Request) -> Batch:
        offsets = dict(zip(request.indices.tolist(), request.uniform("crop", 2), strict=True))
        crops = request.map(lambda index: self._crop(index, offsets[index], request))
        image, disparity = (
            upload(torch.from_numpy(np.stack(part)), request.device) for part in zip(*crops, strict=True)
        )
        pose = upload(self.poses.draw(request.uniform("pose", 12)), request.device)
        with torch.no_grad():
            return self.make(image.permute(0, 3, 1, 2) / 255, disparity[:, None], pose, request.threads)

    def _crop(self, index: int, offset: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray]:
        row = self.rows[index]
        disparity = maps.decode(self.maps.encoded(row))
        image = maps.resized(self.photos.image(row), (len(disparity), disparity.shape[1]), self.antialias)
        if self.srgb:
            image = to_srgb(image, self.photos.path(row))
        if self.pipeline:
            changed = self.pipeline(request.sample_seed(index), image=image.copy(), mask=disparity)
            size = maps.cover_size(require_rgb(changed["image"]).shape[:2], self.size)  # type: ignore[arg-type]
            image = maps.resized(changed["image"], size, self.antialias)
            disparity = maps.sharpened(maps.resized(changed["mask"].clip(0, 1), size))
        top, left = (offset * np.subtract(disparity.shape, self.size)).astype(int)
        window = np.s_[top : top + self.size[0], left : left + self.size[1]]
        return image[window], disparity[window]
