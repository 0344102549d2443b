"""The expressions of one split, with their images."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from project.data import seeding
from project.data.splits import Identities, label_codes
from project.data.store.decoded import DecodedCache
from project.data.store.pack import MOST_UNREADABLE, Pack
from project.errors import UserError, format_list
from project.tasks.grounding.annotations.boxes import faults
from project.tasks.grounding.transforms.letterbox import Letterbox

log = logging.getLogger(__name__)


class ResizedImages:
    """A pack's images at the network's size. If all fit `memory` bytes, each is decoded and resized only once."""

    def __init__(self, pack: Pack, size: int, whole_pixels: bool, memory: float, stretch: bool = False) -> None:
        self.pack, self.size, self.whole_pixels, self.stretch = pack, size, whole_pixels, stretch
        starts = np.arange(len(pack) + 1) * 3 * size**2
        self.bytes = int(starts[-1]) if starts[-1] <= memory else 0
        self._cache = DecodedCache(starts) if self.bytes else None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.pack, self.size, self.whole_pixels, self.bytes, self.stretch)

    def letterbox(self, row: int) -> Letterbox:
        return Letterbox(
            int(self.pack.height[row]), int(self.pack.width[row]), self.size, self.whole_pixels, self.stretch
        )

    def image(self, row: int) -> np.ndarray:
        """The pixels without padding. They may be the kept ones: do not write to them."""
        if self._cache is None:
            return self._resize(row)
        width, height = self.letterbox(row).inner
        return self._cache.get(row, height, width, self._resize)

    def _resize(self, row: int) -> np.ndarray:
        return self.letterbox(row).resize(self.pack.image(row))


@dataclass
class Split:
    """Per expression: its image's row in the pack, its phrase, its xyxy box in image pixels and its file and line.

    by_rule: whether the phrase was made from a detection label.
    published: a scored box is kept even if it is faulty, so that scores compare with published ones.
    listed_rows: the images of the whole split as its file lists them, damaged ones too.
    """

    images: ResizedImages
    rows: np.ndarray
    phrases: np.ndarray
    boxes: np.ndarray
    locations: np.ndarray
    by_rule: np.ndarray
    published: bool = False
    listed_rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def only(self, kept: np.ndarray) -> Self:
        columns = ("rows", "phrases", "boxes", "locations", "by_rule")
        return replace(self, **{name: getattr(self, name)[kept] for name in columns})

    def names(self) -> set[str]:
        return set(map(self.images.pack.name, np.unique(self.rows)))

    def sides(self) -> np.ndarray:
        """The width and height (N, 2) of each expression's image, or zeros where it cannot be read."""
        return np.column_stack(self.images.pack.sizes(self.rows)[::-1])

    def input_sizes(self) -> np.ndarray:
        """Each box's width and height in the network's pixels."""
        sides = self.sides() if self.images.stretch else self.sides().max(1, keepdims=True)
        return (self.boxes[:, 2:] - self.boxes[:, :2]) * (self.images.size / sides)

    def identities(self) -> Identities:
        pack, labels = self.images.pack, label_codes(zip(self.phrases, self.boxes.tolist(), strict=True))
        return Identities(pack.fingerprints(self.rows), lambda index: pack.name(self.rows[index]), labels)

    def usable(self, training: bool, problems: dict[str, str]) -> Self:
        """Training does without a few faulty boxes. In a scored split one is an error, unless it is published."""
        split = self.only(self.images.pack.usable(self.rows, training, problems))
        sides = split.sides()
        found = faults(split.boxes, sides)
        wrong = {}
        for row in np.flatnonzero(found):
            image = "" if found[row] == "empty" else " of {} x {}".format(*sides[row])
            wrong[split.locations[row]] = f"the box {split.boxes[row].round(1).tolist()} is {found[row]}{image}"
        split.boxes = split.boxes.clip(0, np.tile(sides, 2))
        if not wrong:
            return split
        named = format_list((f"{location} ({fault})" for location, fault in wrong.items()), 3)
        if len(wrong) > MOST_UNREADABLE * len(split) or not (training or self.published):
            raise UserError(f"{len(wrong):,} boxes cannot be right, shown as xyxy: {named}. Correct or remove them.")
        fate = "skipped" if training else "scored as it is"
        problems.update({location: f"{fate}: {fault}" for location, fault in wrong.items()})
        log.warning("%d boxes cannot be right, and each is %s: %s", len(wrong), fate, named)
        return split.only(found == "") if training else split

    def positional_hold_out(self, settings: dict[str, Any]) -> np.ndarray | None:
        if (listed := self.listed_rows) is None:
            return None
        held = np.isin(self.rows, listed[seeding.hold_out(len(listed), settings["val_fraction"], settings["seed"])])
        trained = ~held & (faults(self.boxes, self.sides()) == "")
        return held if trained.sum() == settings["size"] else None
