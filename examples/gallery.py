"""Draw the README's picture from the five demos' predictions on their held-out scenes.

Train each demo with `run.dir=runs/<task>`, then run: python examples/gallery.py runs docs/gallery.png
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

import project
from project.data import pictures
from project.data.decode import read_image
from project.engine.arguments import locate
from project.engine.datamodule import DataModule
from project.tasks.grounding.drawing import GREEN, outlined
from project.tasks.polygon.shapes import draw, moved, zoom

SIDE, COUNT = 150, 6


def tile(image: np.ndarray, caption: str) -> np.ndarray:
    return pictures.captioned(pictures.fitted(image, SIDE), caption)


def demo_data(model: Any) -> Path:
    data = locate(model.trained_on["class"], DataModule)(**model.trained_on["arguments"])
    return data.demo_root(data.demo)


def simclr(model: Any) -> list[np.ndarray]:
    result = model.predict(demo_data(model) / "val")
    unit = result.embeddings / np.linalg.norm(result.embeddings, axis=1, keepdims=True)
    nearest = (-unit[[110, 310]] @ unit.T).argsort(1)[:, : COUNT // 2]
    return [
        tile(read_image(result.paths[place]), f"neighbour {rank}" if rank else "query")
        for row in nearest
        for rank, place in enumerate(row)
    ]


def imagenet(model: Any) -> list[np.ndarray]:
    files = sorted(demo_data(model).glob("val/*/*"))[::100]
    return [tile(read_image(f["path"]), f"{f['name']}, {f['probability']:.0%}") for f in model.predict(files)]


def grounding(model: Any) -> list[np.ndarray]:
    root, tiles = demo_data(model), []
    rows = [row for row in map(json.loads, (root / "annotations.jsonl").open()) if row["split"] == "val"]
    for row in rows[: 20 * COUNT : 20]:
        image = read_image(root / row["image"])
        box = np.array(model.predict(image, row["phrase"])[0].box) * SIDE / len(image)
        tiles.append(pictures.captioned(outlined(pictures.fitted(image, SIDE), [(box, GREEN, "")]), row["phrase"]))
    return tiles


def polygon(model: Any) -> list[np.ndarray]:
    tiles = []
    for file in sorted(demo_data(model).glob("val/*.png"))[:COUNT]:
        image = read_image(file)[:112, :112]
        shapes = moved(model.predict(image)[0].shapes, zoom(SIDE / 112, SIDE / 112))
        tiles.append(tile(draw(pictures.fitted(image, SIDE).copy(), shapes, (0, 255, 255), 1), "outlines"))
    return tiles


def view_synthesis(model: Any) -> list[np.ndarray]:
    root, tiles = demo_data(model) / "val", []
    for file in sorted(root.glob("images/*"))[: COUNT // 3]:
        (photo,) = model.predict(file, disparity=root / "disparity")
        views = {"seen from the left": 0.2, "from the front": 0.0, "from the right": -0.2}
        tiles += [tile(photo.view((shift, 0, 0)), caption) for caption, shift in views.items()]
    return tiles


if __name__ == "__main__":
    runs, output = map(Path, sys.argv[1:])
    tasks = (simclr, imagenet, grounding, polygon, view_synthesis)
    rows = [[pictures.label(task.__name__, (92, SIDE)), *task(project.load(runs / task.__name__))] for task in tasks]
    pictures.save_image(output, pictures.grid(rows))
