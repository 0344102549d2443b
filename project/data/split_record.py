"""What a model's weights were trained on, and what was held out from them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from project.data.fingerprints import Fingerprints


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """It covers the run that made the weights, and every run that they started from.

    validates_on_test: that run began by validating on its test split, and goes on doing so.
    positional: for weights of format 1, which recorded no images: the settings that its split was drawn with.
    """

    trained: Fingerprints = field(default_factory=Fingerprints.empty)
    held_out: Fingerprints = field(default_factory=Fingerprints.empty)
    validates_on_test: bool = False
    positional: dict[str, Any] | None = None

    def __bool__(self) -> bool:
        return bool(self.trained.size or self.positional)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if not data:
            return cls()
        head, _, rest = data.partition(b"\0")
        settings, images = json.loads(head), Fingerprints.from_bytes(rest)
        trained = np.arange(images.size) < settings.pop("trained")
        return cls(images.only(trained), images.only(~trained), **settings)

    @cached_property
    def as_bytes(self) -> bytes:
        head = {
            "trained": self.trained.size,
            "validates_on_test": self.validates_on_test,
            "positional": self.positional,
        }
        return json.dumps(head).encode() + b"\0" + self.trained.to_bytes() + self.held_out.to_bytes()

    def extended(self, trained: Fingerprints, held_out: Fingerprints, validates_on_test: bool) -> Self:
        """The record after a further run."""
        trained, held_out = self.trained.union(trained), self.held_out.union(held_out)
        return type(self)(trained, held_out.only(~held_out.among(trained)), validates_on_test)

    def sides(self, images: Fingerprints, resaved: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Which of `images` were trained on, and which were held out.

        With `resaved`, an unknown image that looks like a recorded one that is gone counts as that one.
        """
        trained, held_out = images.among(self.trained), images.among(self.held_out)
        if resaved and self and len(unknown := np.flatnonzero(~trained & ~held_out)):
            for side, recorded in ((trained, self.trained), (held_out, self.held_out)):
                side[unknown] = images.only(unknown).resembling(recorded.only(~recorded.among(images)))
        return trained, held_out & ~trained
