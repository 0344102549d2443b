"""How an image of any shape becomes a network's input, alike in training, scoring and predicting."""

from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from project.data import windows
from project.data.windows import Interpolation, Size

Resize = Literal["crop", "squash", "pad"]


@dataclass(frozen=True)
class Framing:
    """`crop` cuts `size` from the centre once the short side is `short_side`, `squash` stretches, and `pad` fits."""

    size: Size
    short_side: int | None = None
    resize: Resize = "crop"
    interpolation: Interpolation = "bilinear"

    @classmethod
    def of(cls, facts: dict[str, Any]) -> Self:
        size, short_side = facts["sizes"]
        return cls(
            size if isinstance(size, int) else tuple(size),
            short_side,
            facts.get("resize", "crop"),
            facts.get("interpolation", "bilinear"),
        )

    @property
    def facts(self) -> dict[str, Any]:
        return {"sizes": (self.size, self.short_side), "resize": self.resize, "interpolation": self.interpolation}

    def plain_windows(self, height: np.ndarray, width: np.ndarray) -> np.ndarray:
        if self.resize == "crop":
            return windows.centre_windows(height, width, self.size, self.short_side)
        whole = windows.centre_windows(height, width, self.size, frame=windows.sides(self.size))
        return windows.letterboxed(whole, self.size) if self.resize == "pad" else whole

    def random_windows(
        self, height: np.ndarray, width: np.ndarray, draws: np.ndarray, min_area: float, flip: float
    ) -> np.ndarray:
        """Unless images are cropped, a random box has about the shape of its image, as the plain view does."""
        if self.resize == "crop":
            return windows.random_windows(height, width, self.size, draws, min_area, flip)
        chosen = windows.random_windows(height, width, self.size, draws, min_area, flip, windows.sides(self.size))
        return windows.letterboxed(chosen, self.size) if self.resize == "pad" else chosen

    def view(self, image: np.ndarray) -> np.ndarray:
        """The plain view of one uint8 image (H, W, 3)."""
        (window,) = self.plain_windows(*np.array(image.shape[:2])[:, None])
        return np.ascontiguousarray(windows.cut(image, window, self.size, self.interpolation))
