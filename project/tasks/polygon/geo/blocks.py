"""The blocks into which each raster is divided for the split, and by which checkpoints recognise it.

A file's size alone decides its blocks, and its stored pixels their fingerprints. So neither follows from the tile size,
the resolution, the value stretch or the other files.
"""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cv2
import numpy as np
import shapely
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from project.data import seeding
from project.data.fingerprints import Fingerprints, fingerprint
from project.data.split_record import SplitRecord
from project.data.splits import Identities
from project.data.store.pack import check_unreadable
from project.tasks.polygon.geo.rasters import Raster, Reader
from project.tasks.polygon.shapes import Shapes

ENOUGH_SCENES, _ENOUGH_FILES = 10, 20
_WHOLE_SIDE, _SAMPLED_SIDE, _SAMPLES = 2048, 128, 8  # a longer side is sampled in so many pieces
_SAME_GROUND = 0.5  # IoU


def block_boxes(raster: Raster) -> Shapes:
    """In the file's pixels: four to eight along a side, but none under 64 pixels or over 1,024."""

    def edges(side: int) -> list[tuple[int, int]]:
        count = max(min(side // 64, 4), min(side // 320, 8), math.ceil(side / 1024))
        return list(itertools.pairwise(side * index // count for index in range(count + 1)))

    rows = itertools.product(edges(raster.height), edges(raster.width))
    return np.array([shapely.box(left, top, right, bottom) for (top, bottom), (left, right) in rows])


def file_fingerprint(raster: Raster) -> tuple[int, int]:
    def pieces(side: int) -> list[tuple[int, int]]:
        starts = np.linspace(0, side - _SAMPLED_SIDE, _SAMPLES).astype(int).tolist()
        return [(0, side)] if side <= _WHOLE_SIDE else [(start, start + _SAMPLED_SIDE) for start in starts]

    reader = Reader(raster)
    rows = [[reader.stored(rows, columns) for columns in pieces(raster.width)] for rows in pieces(raster.height)]
    pixels = np.vstack([np.hstack(row) for row in rows])
    grey = np.nan_to_num(pixels[..., :3].astype(np.float32)).clip(-1e6, 1e6).mean(2)
    return fingerprint(pixels, cv2.normalize(grey, grey, 0, 255, cv2.NORM_MINMAX) if raster.deep else grey)


def block_fingerprint(file: tuple[int, int], *place: int | str) -> tuple[int, int]:
    """A block is known by its file and its place there, so blank blocks of two files are not taken for one."""
    return seeding.mix(file[0], *place) % 2**48, file[1] and file[1] ^ seeding.mix(*place)


@dataclass(eq=False)
class Blocks:
    """Some of a root's blocks, as a `Part` of its split.

    columns: for every block of the root, its `scene`, `raster`, `number` in that, `corners` in the scene's pixels,
        whether it is `labelled`, a code of its scene's `labels`, its `digest` and `perceptual` hash, and its `group`.
    unreadable: the problem of each damaged file of this split, by path.
    """

    columns: dict[str, np.ndarray]
    rows: np.ndarray
    scenes: list[dict[str, Any]]
    file_names: list[str]
    unreadable: dict[str, str] = field(default_factory=dict)
    held_by_position: np.ndarray | None = None

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name][self.rows]

    @property
    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self["digest"], self["perceptual"])

    def identities(self) -> Identities:
        files, numbers = self["raster"], self["number"]
        divided = np.bincount(self.columns["raster"]) > 1

        def name(index: int) -> str:
            return self.file_names[files[index]] + f", block {numbers[index]}" * bool(divided[files[index]])

        labelled = self["labelled"]
        return Identities(self.fingerprints, name, self["labels"], labelled.astype(int), self["group"], labelled)

    def only(self, kept: np.ndarray) -> Self:
        return self if kept.all() else replace(self, rows=self.rows[kept], unreadable={})

    def usable(self, training: bool, problems: dict[str, str]) -> Self:
        check_unreadable(self.unreadable, len(np.unique(self["raster"])) + len(self.unreadable), training, problems)
        return replace(self, unreadable={})

    def positional_hold_out(self, settings: dict[str, Any]) -> np.ndarray | None:
        return self.held_by_position

    def on_ground(self) -> Shapes:
        """The blocks in the coordinates of their scenes' CRS."""
        matrices = np.array([scene["transform"] for scene in self.scenes])[self["scene"]]
        return shapely.polygons(self["corners"] @ matrices[:, :2, :2].transpose(0, 2, 1) + matrices[:, None, :2, 2])

    def meeting(self, other: "Blocks") -> tuple[np.ndarray, np.ndarray]:
        """The pairs of indices, here and in `other`, of blocks that touch or overlap."""
        crs = np.array([scene["crs"] or f"scene {number}" for number, scene in enumerate(self.scenes)], object)
        ours, theirs = crs[self["scene"]], crs[other["scene"]]
        placed = np.array([scene["crs"] is not None for scene in self.scenes])
        here, there = np.flatnonzero(placed[self["scene"]]), np.flatnonzero(placed[other["scene"]])
        first, second = shapely.STRtree(other.on_ground()[there]).query(self.on_ground()[here], "intersects")
        same = ours[here[first]] == theirs[there[second]]
        return here[first[same]], there[second[same]]

    def grouped(self, hold_out: str, record: SplitRecord) -> Self:
        """With the largest groups of which there are enough to hold some out: scenes, files or single blocks.

        Groups that `record` has on both sides are too large. Two dates of one place are in one group.
        """
        (first, second), ground = self.meeting(self), self.on_ground()
        shared = shapely.area(shapely.intersection(ground[first], ground[second]))
        iou = shared / (shapely.area(ground[first]) + shapely.area(ground[second]) - shared)
        same = (iou > _SAME_GROUND) | ((iou > 0.01) & (self["scene"][first] != self["scene"][second]))
        twins = np.unique(self["digest"], return_index=True, return_inverse=True)
        areas, (trained, held) = shapely.area(shapely.polygons(self["corners"])), record.sides(self.fingerprints)
        levels = [(self["scene"], ENOUGH_SCENES)] * (hold_out != "block") + [(self["raster"], _ENOUGH_FILES)]
        for level, enough in [*levels, (self.rows, 0)]:
            units = np.unique(level, return_inverse=True)[1]
            joined = same if enough else iou > _SAME_GROUND
            links = units[np.hstack([[first[joined], second[joined]], [np.arange(len(units)), twins[1][twins[2]]]])]
            graph = coo_array((np.ones(links.shape[1]), links), (units.max() + 1,) * 2)
            groups = connected_components(graph, directed=False)[1][units]
            sizes = np.bincount(groups, areas)
            suffices = hold_out == "scene" or (len(sizes) >= enough and sizes.max() <= sizes.sum() / 4)
            if suffices and not len(np.intersect1d(groups[trained], groups[held])):
                break
        column = self.columns["group"].copy()
        column[self.rows] = groups
        return replace(self, columns=self.columns | {"group": column})
