"""Applying the dense head: to one image, and to a scene of any size."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from project.data.threads import stream_map
from project.engine.devices import return_freed_memory
from project.tasks.polygon.dense.buildings import buildings
from project.tasks.polygon.dense.network import MAPS, DenseNet
from project.tasks.polygon.dense.roads import roads
from project.tasks.polygon.geo.mosaic import Mosaic, origins
from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.shapes import Geometry, as_shapes
from project.tasks.polygon.tokens import Detections

CELL, _CONTEXT = 640, 64  # the network maps a cell at a time, and sees so much more on each side
_WINDOW, _OVERLAP = 1024, 256  # in which shapes are traced
_STRIDE = 32
_WINDOWS_PER_TRIM = 8  # memory that is returned to the system is slow to get back
_FLIPS, _ZOOMS = ((), (2, 3), (2,), (3,)), (1.0, 1.0, 0.8, 1.25)

MapSink = Callable[[int, int, np.ndarray], None]  # takes x, y and a cell's maps


@dataclass
class DenseDetector:
    """The settings are the task's."""

    net: DenseNet
    geometry: Geometry
    views: int
    min_area: float
    square: bool

    def maps(self, image: Tensor, valid: np.ndarray | None = None) -> np.ndarray:
        """The probabilities of an image (bands, H, W), as uint8 (3, H, W). They are 0 where it is not `valid`."""
        image, (height, width) = image[None].to(self.net.narrow.weight.device), image.shape[1:]
        # Trunks halve the image several times, and drop what is left over.
        padded = [
            max(side, self.net.size) if self.net.fixed_size else side + -side % _STRIDE for side in (height, width)
        ]
        image = F.pad(image, (0, padded[1] - width, 0, padded[0] - height))
        total = sum(self._view(image, number) for number in range(self.views))
        maps = torch.as_tensor(total * (255 / self.views))[0, :, :height, :width].round().byte().cpu().numpy()
        return maps if valid is None else maps * _without_specks(valid)

    def shapes(self, maps: np.ndarray) -> Detections:
        if maps[0].max() < 64:
            return Detections(as_shapes([]), np.empty(0))
        probabilities = np.multiply(maps, 1 / 255, dtype=np.float32)
        return (
            roads(probabilities) if self.geometry == "lines" else buildings(probabilities, self.min_area, self.square)
        )

    def in_tiles(self, images: Tensor, valid: list[np.ndarray] | None) -> list[Detections]:
        """`valid` may cover only the top-left part of its tile. Nothing lies beyond it."""
        valid = valid or [np.ones(images.shape[2:], bool)] * len(images)
        maps = (self.maps(image[:, : len(v), : v.shape[1]], v) for image, v in zip(images, valid, strict=True))
        return list(stream_map(self.shapes, maps))

    def in_scene(self, mosaic: Mosaic, sink: MapSink | None = None) -> Iterator[tuple[object, float]]:
        """Each shape with its confidence.

        Every pixel is mapped once. So overlapping windows trace the same maps, and agree on what lies on their seam.
        """
        xs, ys = origins(mosaic.width, _WINDOW, _OVERLAP), origins(mosaic.height, _WINDOW, _OVERLAP)
        traced = stream_map(lambda window: (*window[:2], self.shapes(window[2])), self._windows(mosaic, xs, ys, sink))
        return Stitcher(xs, ys, _WINDOW, 1.0, self.geometry, self.min_area, reach=8).stitch(traced)

    def _windows(
        self, mosaic: Mosaic, xs: list[int], ys: list[int], sink: MapSink | None
    ) -> Iterator[tuple[int, int, np.ndarray]]:
        cells: dict[tuple[int, int], np.ndarray] = {}
        corners = itertools.product(itertools.pairwise([*ys, mosaic.height + CELL]), xs)
        progress = tqdm(corners, total=len(xs) * len(ys), unit="window", leave=False, delay=2, disable=None)
        for count, ((y, next_y), x) in enumerate(progress, 1):
            # Only the cells that a later window will need are kept.
            cells = {(u, v): maps for (u, v), maps in cells.items() if v + CELL > (next_y if u + CELL <= x else y)}
            width, height = min(_WINDOW, mosaic.width), min(_WINDOW, mosaic.height)
            window = np.empty((len(MAPS), height, width), np.uint8)
            for u, v in itertools.product(range(x - x % CELL, x + width, CELL), range(y - y % CELL, y + height, CELL)):
                if (u, v) not in cells:
                    cells[u, v] = self._cell(mosaic, u, v)
                    if sink:
                        sink(u, v, cells[u, v])
                part = cells[u, v][:, max(y - v, 0) : y + height - v, max(x - u, 0) : x + width - u]
                window[:, max(v - y, 0) :, max(u - x, 0) :][:, : part.shape[1], : part.shape[2]] = part
            yield x, y, window
            if count % _WINDOWS_PER_TRIM == 0:
                return_freed_memory()

    def _cell(self, mosaic: Mosaic, x: int, y: int) -> np.ndarray:
        left, top = max(x - _CONTEXT, 0), max(y - _CONTEXT, 0)
        right, bottom = min(x + CELL + _CONTEXT, mosaic.width), min(y + CELL + _CONTEXT, mosaic.height)
        nothing = np.broadcast_to(np.uint8(0), (len(MAPS), min(CELL, bottom - y), min(CELL, right - x)))
        if not mosaic.is_wanted(x, y, CELL):
            return nothing
        image, valid = mosaic.read(left, top, right - left, bottom - top)
        cell = np.s_[..., y - top : y - top + CELL, x - left : x - left + CELL]
        if not valid[cell].any():
            return nothing
        return self.maps(torch.from_numpy(image).permute(2, 0, 1), valid)[cell].copy()

    def _view(self, image: Tensor, number: int) -> Tensor:
        """The probabilities as seen in one of the eight mirrored and turned views, of which half are also zoomed."""
        flips, zoom, transposed = _FLIPS[number % 4], _ZOOMS[number % 4], bin(number).count("1") % 2
        image = image.flip(flips)
        if transposed:
            return self._zoomed(image.transpose(2, 3), zoom).transpose(2, 3).flip(flips)
        return self._zoomed(image, zoom).flip(flips)

    def _zoomed(self, image: Tensor, zoom: float) -> Tensor:
        if zoom == 1 or self.net.fixed_size:
            return self._probabilities(image)
        size = [round(zoom * side / _STRIDE) * _STRIDE for side in image.shape[2:]]
        values = image if image.is_floating_point() else image / 255
        maps = self._probabilities(F.interpolate(values, size, mode="bilinear", antialias=zoom < 1))
        return F.interpolate(maps, image.shape[2:], mode="bilinear")

    def _probabilities(self, image: Tensor) -> Tensor:
        if not self.net.fixed_size:
            return self.net(image).sigmoid()
        size = self.net.size
        ramp = torch.arange(1, size + 1, device=image.device)
        ramp = torch.minimum(ramp, ramp.flip(0))
        weight = ramp[:, None] * ramp
        total = torch.zeros(1, len(MAPS) + 1, *image.shape[2:], device=image.device)
        for y in origins(image.shape[2], size, size // 4):
            xs = origins(image.shape[3], size, size // 4)
            row = self.net(torch.cat([image[..., y : y + size, x : x + size] for x in xs])).sigmoid()
            for x, maps in zip(xs, F.pad(row, (0, 0, 0, 0, 0, 1), value=1), strict=True):
                total[..., y : y + size, x : x + size] += maps * weight
        return total[:, :-1] / total[:, -1:]


def _without_specks(valid: np.ndarray) -> np.ndarray:
    """Specks of nodata, as in deep shadows, make no holes in a roof."""
    return cv2.morphologyEx(valid.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))
