"""Mapping imagery of any size: windows are read, decoded and stitched as a stream."""

import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
import torch
from tqdm import tqdm

from project.data.streams import upload
from project.data.threads import prefetch, stream_map
from project.engine.devices import return_freed_memory
from project.errors import UserError
from project.tasks.polygon.decoding.decode import Decoded, create_search, decode
from project.tasks.polygon.dense.network import MAPS
from project.tasks.polygon.geo import writing
from project.tasks.polygon.geo.mosaic import Mosaic, Window, origins
from project.tasks.polygon.geo.raster_writing import geotiff, numbered, write_window
from project.tasks.polygon.geo.rasters import reprojected
from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.geo.writing import SceneDetections
from project.tasks.polygon.network import Pix2Poly
from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, clipped, moved
from project.tasks.polygon.tokens import Detections, Vocabulary

log = logging.getLogger(__name__)

_CPU_BATCH, _GPU_BATCH = 16, 512  # on a GPU, a token costs about the same for any number of tiles
_GPU_BYTES_PER_TILE = 40 << 20
_FEATURES_AT_ONCE = 2000

_Scene = tuple[Mosaic, Iterator[tuple[Any, float]]]  # with each of its shapes and that one's confidence


class Outlines(NamedTuple):
    """What was found in one image, or in one mosaic of adjoining ones."""

    sources: list[str]
    shapes: Shapes  # shapely polygons or lines, in the coordinates of `crs` or, without one, in the image's pixels
    confidence: np.ndarray
    crs: str | None

    @classmethod
    def of(cls, mosaic: Mosaic, chunks: Iterator[Detections], crs: str | None = None) -> "Outlines":
        shapes, confidence = map(np.concatenate, zip(Detections(as_shapes([]), np.empty(0)), *chunks, strict=True))
        shapes = reprojected(moved(shapes, mosaic.transform), mosaic.crs, crs, mosaic.name)
        return cls([r.entry.name for r in mosaic.rasters], shapes, confidence, mosaic.crs and (crs or mosaic.crs))


def map_scenes(
    model: Any,
    mosaics: list[Mosaic],
    min_confidence: float = 0.0,
    min_area: float | None = None,
    batch_size: int | None = None,
    probabilities: Path | None = None,
) -> Generator[SceneDetections, None, None]:
    """Each scene in turn, by either head of `model`. Close this before using the network otherwise."""

    def smallest(mosaic: Mosaic) -> float:
        return model.min_area if min_area is None else min_area / mosaic.pixel_area

    def dense() -> Generator[_Scene, None, None]:
        for number, mosaic in enumerate(mosaics, 1):
            with geotiff(numbered(probabilities, number), mosaic, MAPS) if probabilities else nullcontext() as file:
                detector = replace(model.detector, min_area=smallest(mosaic))
                yield mosaic, detector.in_scene(mosaic, file and functools.partial(write_window, file))
            mosaic.close()

    if probabilities and not model.is_dense:
        raise UserError("Pix2Poly has no probabilities by pixel. For a mask, give an --output that ends in .tif.")
    scenes = dense() if model.is_dense else ScenePredictor(model.net, model.facts, smallest, batch_size).map(mosaics)
    with closing(scenes):
        for mosaic, found in scenes:
            kept = _in_area((pair for pair in found if pair[1] >= min_confidence), mosaic.area)
            chunks = (tuple(zip(*chunk, strict=True)) for chunk in itertools.batched(kept, _FEATURES_AT_ONCE))
            yield mosaic, (Detections(as_shapes(shapes), np.array(scores)) for shapes, scores in chunks)


def _in_area(found: Iterator[tuple[Any, float]], area: Any) -> Iterator[tuple[Any, float]]:
    """Roads are cut at the area's edge. A building is kept whole if its centre lies inside."""
    shapely.prepare(area)
    for shape, score in found:
        if area is not None and isinstance(shape, shapely.LineString):
            yield from ((line, score) for line in clipped(as_shapes([shape]), area, "lines"))
        elif area is None or area.intersects(shape.centroid):
            yield shape, score


def write_map(
    scenes: Iterable[SceneDetections], geometry: Geometry, output: Path, crs: str | None, draw: Path | None
) -> None:
    counts = []

    def counted(found: Detections) -> Detections:
        counts.append(len(found.shapes))
        return found

    scenes = ((mosaic, map(counted, chunks)) for mosaic, chunks in scenes)
    writing.write(output, writing.with_overlays(scenes, draw) if draw else scenes, geometry, crs)
    log.info("Found %s %s.", f"{sum(counts):,}", geometry)


class _Tile(NamedTuple):
    mosaic: Mosaic
    x: int
    y: int
    window: Window
    decoded: Decoded | None = None  # stays `None` where the window has no data


@dataclass
class ScenePredictor:
    """Pix2Poly's. While a GPU decodes one batch, the host stitches the one before and reads the next."""

    net: Pix2Poly
    facts: dict[str, Any]
    min_area: Callable[[Mosaic], float]
    batch_size: int | None = None
    _warned_of_slots = False

    def map(self, mosaics: list[Mosaic]) -> Generator[_Scene, None, None]:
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

    def _stitched(self, mosaic: Mosaic, tiles: Iterator[Any]) -> Iterator[tuple[Any, float]]:
        vocabulary = self.net.vocabulary
        stitcher = Stitcher(
            *self._starts(mosaic), vocabulary.size, vocabulary.step, self.facts["geometry"], self.min_area(mosaic)
        )
        return stitcher.stitch(tiles)

    def _read(self, mosaics: list[Mosaic]) -> Iterable[_Tile]:
        size, starts = self.net.vocabulary.size, list(map(self._starts, mosaics))
        corners = ((mosaic, x, y) for mosaic, (xs, ys) in zip(mosaics, starts, strict=True) for y in ys for x in xs)
        blank = Window(np.zeros((1, 1, 3), np.uint8), np.zeros((1, 1), bool))

        def read(corner: tuple[Mosaic, int, int]) -> _Tile:
            mosaic, x, y = corner
            return _Tile(*corner, mosaic.read(x, y, size, size) if mosaic.is_wanted(x, y, size) else blank)

        tiles = stream_map(read, corners, 8)
        total = sum(len(xs) * len(ys) for xs, ys in starts)
        return tqdm(tiles, total=total, unit="tile", leave=False, delay=2, disable=None)

    def _decoded(self, tiles: Iterable[_Tile]) -> Generator[_Tile, None, None]:
        """Decode one batch ahead of the consumer, and never two at once, because they share the search's buffers."""
        device, decode_batch = self.net.dustbin.device, self._batch_decoder()
        size = self.batch_size or _CPU_BATCH
        if device.type == "cuda" and not self.batch_size:
            size = min(_GPU_BATCH, torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_PER_TILE)
        batches = itertools.batched(tiles, size)
        if not decodes_in_background(device):
            yield from itertools.chain.from_iterable(map(decode_batch, batches))
            return
        # Leaving waits for the batch under way, which must not run on once the network is back in training mode.
        with (
            ThreadPoolExecutor(1, "quintet-polygon") as executor,
            closing(prefetch(lambda batch: executor.submit(decode_batch, batch), batches, 1)) as decoded,
        ):
            yield from itertools.chain.from_iterable(decoded)

    def _batch_decoder(self) -> Callable[[Sequence[_Tile]], list[_Tile]]:
        """A function for any thread. Autocast and gradient mode are per thread, so it takes this thread's along."""
        device, search = self.net.dustbin.device, create_search(self.net)
        dtype, autocast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

        def decode_batch(tiles: Sequence[_Tile]) -> list[_Tile]:
            images = {index: tile.window.image for index, tile in enumerate(tiles) if tile.window.valid.any()}
            if not images:
                return list(tiles)
            with (
                torch.cuda.device(device if device.type == "cuda" else -1),
                torch.autocast(device.type, dtype) if autocast else nullcontext(),
                torch.no_grad(),
            ):
                pixels = upload(torch.from_numpy(np.stack(list(images.values()))), device).permute(0, 3, 1, 2)
                results = dict(zip(images, decode(self.net, pixels, search), strict=True))
            return_freed_memory()
            return [tile._replace(decoded=results.get(index)) for index, tile in enumerate(tiles)]

        return decode_batch

    def _assemble(self, tile: _Tile, successors: Any) -> Detections:
        window, decoded, geometry = tile.window, tile.decoded, self.facts["geometry"]
        if decoded is None:
            return Detections(as_shapes([]), np.empty(0))
        vocabulary = self.net.vocabulary
        if len(vocabulary.vertices(decoded.tokens)) == vocabulary.slots and not self._warned_of_slots:
            self._warned_of_slots = True
            log.warning(
                f"A tile of {tile.mosaic.name} fills all {vocabulary.slots} of the model's vertex slots, so shapes may "
                "be missing there. For imagery this dense, train with more model.slots, or with model.head=dense."
            )
        found = vocabulary.assemble(decoded.tokens, successors, decoded.confidence, geometry)
        if window.valid.all():
            return found
        region = window.region()
        inside = [clipped(as_shapes([shape]), region, geometry) for shape in found.shapes]
        return Detections(as_shapes(itertools.chain(*inside)), np.repeat(found.confidence, list(map(len, inside))))


def decodes_in_background(device: torch.device) -> bool:
    """On a CPU the network already uses every core, so there is nothing to overlap."""
    return device.type == "cuda"


def detections(
    tiles: Iterable[Decoded], vocabulary: Vocabulary, geometry: Geometry, min_area: float
) -> list[Detections]:
    return list(stream_map(lambda tile: large_enough(tile.found(vocabulary, geometry), min_area), tiles, 4))


def large_enough(found: Detections, min_area: float) -> Detections:
    kept = (shapely.get_dimensions(found.shapes) == 1) | (shapely.area(found.shapes) > min_area)
    return Detections(found.shapes[kept], found.confidence[kept])
