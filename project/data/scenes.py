"""Generated scenes of layered, textured shapes. They give class labels, phrases, polygons and disparity alike.

Coordinates are (x, y) in pixels from the image's top-left corner, so the first pixel's centre is (0.5, 0.5).
"""

import colorsys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from project.data import seeding
from project.data.store.cache import cached

_VERSION = 1  # raised when the pictures change, so that cached demos are written again

COLOURS = {
    "red": (220, 45, 40),
    "green": (50, 180, 70),
    "blue": (50, 90, 230),
    "yellow": (240, 220, 50),
    "purple": (165, 65, 205),
    "white": (240, 240, 240),
}


def _regular(corners: int, radii: Sequence[float] = (0.5,)) -> np.ndarray:
    angles = 2 * np.pi * np.arange(corners) / corners
    return np.stack([np.sin(angles), -np.cos(angles)], axis=1) * np.resize(radii, corners)[:, None]


OUTLINES = {
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) / 2,
    "triangle": np.array([(0, -1), (1, 1), (-1, 1)]) / 2,
    "circle": _regular(24),
    "diamond": _regular(4),
    "star": _regular(10, (0.5, 0.23)),
    "corner": np.array([(-1, -1), (0, -1), (0, 0), (1, 0), (1, 1), (-1, 1)]) / 2,
}

# Whether a point, in units of the pattern's period, is shaded.
PATTERNS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "plain": lambda x, y: np.zeros_like(x, bool),
    "striped": lambda x, y: y % 1 < 0.5,
    "barred": lambda x, y: x % 1 < 0.5,
    "checked": lambda x, y: (x % 1.5 < 0.75) ^ (y % 1.5 < 0.75),
    "dotted": lambda x, y: np.hypot(x % 1 - 0.5, y % 1 - 0.5) < 0.3,
    "ringed": lambda x, y: np.hypot(x, y) % 1 < 0.5,
}


@dataclass
class Shape:
    kind: str
    colour: str
    pattern: str
    outline: np.ndarray  # (corners, 2), clockwise on screen, not closed
    disparity: float

    @property
    def box(self) -> np.ndarray:
        """x1, y1, x2, y2."""
        return np.concatenate([self.outline.min(0), self.outline.max(0)])


@dataclass
class Scene:
    image: np.ndarray  # uint8 (H, W, 3)
    disparity: np.ndarray  # float32 (H, W) in 0..1, larger is nearer
    shapes: list[Shape]  # farthest first

    def phrases(self, shape: Shape) -> list[str]:
        """Descriptions that fit `shape` and nothing else in the scene."""
        others = [other for other in self.shapes if other is not shape]
        same_kind = [other for other in others if other.kind == shape.kind]
        found = []
        if not same_kind:
            found.append(f"the {shape.kind}")
        if all(other.colour != shape.colour for other in others):
            found.append(f"the {shape.colour} shape")
        if all(other.colour != shape.colour for other in same_kind):
            found.append(f"the {shape.colour} {shape.kind}")
        if same_kind and all(other.box[0] >= shape.box[2] for other in same_kind):
            found.append(f"the {shape.kind} on the left")
        if same_kind and all(other.box[2] <= shape.box[0] for other in same_kind):
            found.append(f"the {shape.kind} on the right")
        return found


def make_scene(
    rng: np.random.Generator,
    height: int,
    width: int,
    count: tuple[int, int] = (1, 3),
    extent: tuple[float, float] = (14, 28),
    kinds: Sequence[str] = tuple(OUTLINES),
    patterns: Sequence[str] = tuple(PATTERNS),
    stretch: float = 1.0,
    turn: float = 0.0,
    overlap: bool = False,
) -> Scene:
    """Draw `count` shapes (both ends included) of `extent` pixels, all inside the image, on a mottled ground.

    A shape's aspect ratio is up to `stretch` and its rotation up to `turn` degrees either way. Without `overlap`,
    a shape that finds no free place is left out.
    """
    y, x = np.mgrid[:height, :width].astype(np.float32) + 0.5
    ground = 255 * np.array(colorsys.hsv_to_rgb(rng.random(), rng.uniform(0, 0.5), rng.uniform(0.15, 0.45)))
    mottle = Image.fromarray(rng.normal(0, 12, (height // 8 + 2, width // 8 + 2)).astype(np.float32))
    image = ground + np.asarray(mottle.resize((width, height), Image.Resampling.BICUBIC))[..., None]
    disparity = 0.05 + 0.2 * y / height
    shapes: list[Shape] = []
    for nearness in np.sort(rng.uniform(0.35, 1, rng.integers(count[0], count[1] + 1))):
        kind, colour, pattern = (
            str(names[int(rng.integers(len(names)))]) for names in (kinds, list(COLOURS), patterns)
        )
        angle = np.radians(rng.uniform(-turn, turn))
        sides = rng.uniform(*extent) * rng.permutation([1, rng.uniform(1 / stretch, 1)])
        outline = OUTLINES[kind] * sides @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        centre = _free_place(rng, outline, np.array([width, height]), [] if overlap else shapes)
        if centre is None:
            continue
        shape = Shape(kind, colour, pattern, outline + centre, float(nearness))
        left, top, right, bottom = shape.box.astype(int)
        area = np.s_[top : bottom + 1, left : right + 1]
        inside = shapely.contains_xy(shapely.Polygon(shape.outline), x[area], y[area])
        period = rng.uniform(4, 7)
        shaded = PATTERNS[pattern]((x[area] - centre[0]) / period, (y[area] - centre[1]) / period)
        paint = (COLOURS[colour] + rng.normal(0, 8, 3)) * np.where(shaded, 0.55, 1)[..., None]
        image[area][inside], disparity[area][inside] = paint[inside], nearness
        shapes.append(shape)
    return Scene((image + rng.normal(0, 2, image.shape)).clip(0, 255).astype(np.uint8), disparity, shapes)


def _free_place(
    rng: np.random.Generator, outline: np.ndarray, size: np.ndarray, others: list[Shape]
) -> np.ndarray | None:
    low, high = outline.min(0), outline.max(0)
    if (high - low > size - 2).any():
        return None
    centres = rng.uniform(1 - low, size - 1 - high, (40, 2))
    for box in (other.box for other in others):
        centres = centres[((centres + low > box[2:] + 2) | (centres + high < box[:2] - 2)).any(1)]
    return centres[0] if len(centres) else None


def demo_folder(name: str, settings: object, write: Callable[[Path], None]) -> Path:
    """The cached folder that `write` fills with a demo's data, in a layout that users bring."""
    return cached("demos", (name, settings), _VERSION, write)


def pattern_classes(count: int, size: int) -> Path:
    """Class folders in `train/` (`count` scenes) and `val/` (a fifth as many). The class is the shapes' pattern."""

    def write(folder: Path) -> None:
        for split, scenes in (("train", count), ("val", max(count // 5, len(PATTERNS)))):
            for number in range(scenes):
                pattern = list(PATTERNS)[number % len(PATTERNS)]
                rng = seeding.generator("patterns", split, number)
                scene = make_scene(rng, size, size, (2, 3), (0.5 * size, 0.8 * size), patterns=[pattern], overlap=True)
                (folder / split / pattern).mkdir(parents=True, exist_ok=True)
                Image.fromarray(scene.image).save(folder / split / pattern / f"{number:05}.jpg", quality=95)

    return demo_folder("patterns", (count, size), write)
