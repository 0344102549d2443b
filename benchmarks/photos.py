"""Class folders of generated photos, for SimCLR and classification."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from project.data import seeding
from project.data.scenes import make_scene

IMAGENET_SIZES = ((375, 500), (500, 375), (333, 500), (500, 500), (375, 500), (480, 640))
_DISTINCT, _CLASSES = 24, 10


def write(root: Path, count: int, sizes: tuple[tuple[int, int], ...] = IMAGENET_SIZES, ending: str = "jpeg") -> None:
    """Grain brings a JPEG to ImageNet's mean of about 110 KB. Within a split, pictures repeat."""
    files, distinct = [], min(count, _DISTINCT if max(sizes)[0] < 1000 else 2)
    for number in range(2 * distinct):
        rng, (height, width) = seeding.generator("photos", number), sizes[number % len(sizes)]
        extent = (min(height, width) / 5, min(height, width) / 2)
        image = make_scene(rng, height, width, (4, 8), extent, turn=45, overlap=True).image
        files.append(file := io.BytesIO())
        grain = rng.normal(0, 10, (height, width, 1))
        Image.fromarray((image + grain).clip(0, 255).astype(np.uint8)).save(file, ending, quality=94)
    for split, total in (("train", count), ("val", max(count // 10, _CLASSES))):
        for number in range(total):
            path = root / split / f"class{number % _CLASSES}" / f"{number:07}.{ending}"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(files[number % distinct + distinct * (split == "val")].getvalue())


def images(root: Path) -> list[Path]:
    return sorted(root.glob("train/*/*"))
