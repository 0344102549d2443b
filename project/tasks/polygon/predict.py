"""Mapping imagery of any size: windows are read, decoded and stitched as a stream."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import shapely
import torch
from tqdm import tqdm

from project.data.inputs import find_inputs, open_inputs
from project.data.streams import upload
from project.data.threads import in_chunks, prefetch, stream_map
from project.errors import UserError
from project.tasks.polygon.decoding.decode import Decoded, create_search, decode
from project.tasks.polygon.geo.mosaic import ImageryProfile, Mosaic, Window, adjoining, origins
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS, open_raster, value_range, value_sample
from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.geo.writing import SceneDetections
from project.tasks.polygon.network import Pix2Poly
from project.tasks.polygon.shapes import Shapes, as_shapes, clipped, moved
from project.tasks.polygon.tokens import Detections

log = logging.getLogger(__name__)

_CPU_BATCH, _GPU_BATCH = 16, 512  # on a GPU, a token costs about the same for any number of tiles
_GPU_BYTES_PER_TILE = 40 << 20
_FEATURES_AT_ONCE = 2000


class Outlines(NamedTuple):
    """What was found in one image, or in one mosaic of adjoining ones."""

    sources: list[str]
    shapes: Shapes  # shapely polygons or lines, in the coordinates of `crs` or, without one, in the image's pixels
    confidence: np.ndarray
    crs: str | None

    @classmethod
    def of(cls, mosaic: Mosaic, chunks: Iterator[Detections]) -> "Outlines":
        shapes, confidence = map(np.concatenate, zip(Detections(as_shapes([]), np.empty(0)), *chunks, strict=True))
        return cls([r.entry.name for r in mosaic.rasters], moved(shapes, mosaic.transform), confidence, mosaic.crs)


def open_scenes(
    inputs: Any, facts: dict[str, Any], resolution: float | None, bands: Sequence[int] | None, join: bool = True
) -> list[Mosaic]:
    """Open `inputs` so that they look like the training data. `resolution` is that of the files without a CRS."""
    profile, entries = ImageryProfile(**facts["look"]), find_inputs(inputs, RASTER_ENDINGS)
    rasters = [raster for _, raster in open_inputs(entries, lambda entry: open_raster(entry, facts["exif"]))]
    if bands:
        profile = replace(profile, bands=list(bands))
    if resolution and not profile.resolution:
        raise UserError("This model was trained without a ground resolution, so it cannot use --resolution.")
    if resolution:
        profile = replace(profile, shrink=float(np.mean(profile.resolution or 0)) / resolution)
    elif profile.resolution and (plain := next((raster for raster in rasters if raster.crs is None), None)):
        log.info(
            f"The input {plain.entry.name} has no CRS, so it is taken to have the model's "
            f"{np.mean(profile.resolution):.3g} m per pixel. If it has not, give its own with --resolution."
        )
    if profile.values != "scene" and len(sample := value_sample(rasters, profile.bands)):
        low, high = np.array(profile.values or [[np.inf, -np.inf]]).T
        if ((sample >= low) & (sample <= high)).mean() < 0.5:
            log.info("The imagery's values are on another scale than in training, so they are stretched anew.")
            profile = replace(profile, values=value_range(sample))
    return [Mosaic(group, profile) for group in (adjoining(rasters) if join else ([raster] for raster in rasters))]


class _Tile(NamedTuple):
    mosaic: Mosaic
    x: int
    y: int
    window: Window
    decoded: Decoded | None = None  # stays `None` where the window has no data


@dataclass
class ScenePredictor:
    """While a GPU decodes one batch, the host matches, assembles and stitches the one before and reads the next."""

    net: Pix2Poly
    facts: dict[str, Any]
    min_area: float
    min_confidence: float = 0.0
    batch_size: int | None = None

    def map(self, mosaics: list[Mosaic]) -> Generator[SceneDetections, None, None]:
        """Each scene in turn. A batch of tiles may span several. Close this before using the network otherwise."""
        with closing(self._decoded(self._read(mosaics))) as decoded:
            # Matching releases the interpreter lock. Assembling holds it, so more threads would only compete for it.
            matched = stream_map(lambda tile: (tile, tile.decoded and tile.decoded.successors()), decoded, 8)
            for mosaic, pairs in itertools.groupby(matched, lambda pair: pair[0].mosaic):
                found = ((tile.x, tile.y, self._assemble(tile, successors)) for tile, successors in pairs)
                yield mosaic, self._stitched(mosaic, found)
                mosaic.close()

    def _starts(self, mosaic: Mosaic) -> tuple[list[int], list[int]]:
        size = self.net.vocabulary.size
        overlap = max(self.facts["overlap"], size // 8)  # stitching needs some
        return origins(mosaic.width, size, overlap), origins(mosaic.height, size, overlap)

    def _stitched(self, mosaic: Mosaic, tiles: Iterator[Any]) -> Iterator[Detections]:
        vocabulary = self.net.vocabulary
        stitcher = Stitcher(
            *self._starts(mosaic), vocabulary.size, vocabulary.step, self.facts["geometry"], self.min_area
        )
        kept = (pair for pair in stitcher.stitch(tiles) if pair[1] >= self.min_confidence)
        for chunk in in_chunks(kept, _FEATURES_AT_ONCE):
            yield Detections(as_shapes(shape for shape, _ in chunk), np.array([score for _, score in chunk]))

    def _read(self, mosaics: list[Mosaic]) -> Iterable[_Tile]:
        size, starts = self.net.vocabulary.size, list(map(self._starts, mosaics))
        corners = ((mosaic, x, y) for mosaic, (xs, ys) in zip(mosaics, starts, strict=True) for y in ys for x in xs)
        tiles = stream_map(lambda corner: _Tile(*corner, corner[0].read(*corner[1:], size, size)), corners, 8)
        total = sum(len(xs) * len(ys) for xs, ys in starts)
        return tqdm(tiles, total=total, unit="tile", leave=False, delay=2, disable=None)

    def _decoded(self, tiles: Iterable[_Tile]) -> Generator[_Tile, None, None]:
        """Decode one batch ahead of the consumer, and never two at once, because they share the search's buffers."""
        device, decode_batch = self.net.dustbin.device, self._batch_decoder()
        size = self.batch_size or _CPU_BATCH
        if device.type == "cuda" and not self.batch_size:
            size = min(_GPU_BATCH, torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_TILE)
        batches = in_chunks(tiles, size)
        if not decodes_in_background(device):
            yield from itertools.chain.from_iterable(map(decode_batch, batches))
            return
        # Leaving waits for the batch under way, which must not run on once the network is back in training mode.
        with (
            ThreadPoolExecutor(1, "quintet-polygon") as executor,
            closing(prefetch(lambda batch: executor.submit(decode_batch, batch), batches, 1)) as decoded,
        ):
            yield from itertools.chain.from_iterable(decoded)

    def _batch_decoder(self) -> Callable[[list[_Tile]], list[_Tile]]:
        """A function for any thread. Autocast and gradient mode are per thread, so it takes this thread's along."""
        device, search = self.net.dustbin.device, create_search(self.net)
        dtype, autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

        def decode_batch(tiles: list[_Tile]) -> list[_Tile]:
            images = {index: tile.window.image for index, tile in enumerate(tiles) if tile.window.valid.any()}
            if not images:
                return tiles
            with (
                torch.cuda.device(device if device.type == "cuda" else -1),
                torch.autocast(device.type, dtype) if autocast else nullcontext(),
                torch.no_grad(),
            ):
                pixels = upload(torch.from_numpy(np.stack(list(images.values()))), device).permute(0, 3, 1, 2)
                results = dict(zip(images, decode(self.net, pixels, search), strict=True))
            return [tile._replace(decoded=results.get(index)) for index, tile in enumerate(tiles)]

        return decode_batch

    def _assemble(self, tile: _Tile, successors: Any) -> Detections:
        window, decoded, geometry = tile.window, tile.decoded, self.facts["geometry"]
        if decoded is None:
            return Detections(as_shapes([]), np.empty(0))
        found = self.net.vocabulary.assemble(decoded.tokens, successors, decoded.confidence, geometry)
        if window.valid.all():
            return found
        region = window.region()
        inside = [clipped(as_shapes([shape]), region, geometry) for shape in found.shapes]
        return Detections(as_shapes(itertools.chain(*inside)), np.repeat(found.confidence, list(map(len, inside))))


def decodes_in_background(device: torch.device) -> bool:
    """On a CPU the network already uses every core, so there is nothing to overlap."""
    return device.type == "cuda"


def large_enough(found: Detections, min_area: float) -> Detections:
    kept = (shapely.get_dimensions(found.shapes) == 1) | (shapely.area(found.shapes) > min_area)
    return Detections(found.shapes[kept], found.confidence[kept])
