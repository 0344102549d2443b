"""View synthesis in phase 2, with its pairs made by learned inpainters, and the training of those."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import project
from benchmarks.case import Case
from project.data import seeding
from project.data.scenes import make_scene
from project.engine.devices import synchronise
from project.tasks.view_synthesis import Inpainting, InpaintingData
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering.camera import camera_path


def write(root: Path, count: int, inpainter: bool = False) -> None:
    """Photos of COCO's size. A random inpainter takes as long as a trained one."""
    for part in ("images", "disparity"):
        (root / part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        scene = make_scene(seeding.generator("bench", number), 480, 640, (4, 8), (80, 300), turn=45, overlap=True)
        Image.fromarray(scene.image).save(root / f"images/{number:06}.jpg", quality=92)
        (root / f"disparity/{number:06}.png").write_bytes(maps.encode(scene.disparity))
    if inpainter:
        Inpainting().create(InpaintingData().facts()).save(root / "inpainter.ckpt")


def photos(root: Path) -> list[Path]:
    return sorted((root / "images").iterdir())


def rendering(checkpoint: Path, root: Path) -> dict[str, float]:
    """The time from a photo and its map in memory to an MPI at the training size, and the rate of its views."""
    model = project.load(checkpoint)
    height, width = model.facts["image_size"]
    image = np.array(Image.open(photos(root)[0]).resize((width, height)))
    predict = partial(model.predict, image, disparity=maps.read_values(root / "disparity/000000.png"))
    photo, path = predict()[0], camera_path("swing", 90)

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            work()
            synchronise(torch.device(model.device))
            times.append(time.perf_counter() - start)
        return min(times)

    return {"seconds per MPI": seconds(predict), "frames per second": 90 / seconds(lambda: list(photo.views(path)))}


def cases(cuda: bool) -> list[Case]:
    shared = ["data.batch_size=2", "model.vgg_weights=null", *([] if cuda else ["data.image_size=[64,96]"])]
    synthesis = ["recipe=view_synthesis/adampi", *shared, "model.phases=[0,1]", *([] if cuda else ["model.planes=16"])]
    synthesis.append('data.inpainter_checkpoint="${data.root}/inpainter.ckpt"')
    inpainting = ["task=inpainting", *shared[1:], f"data.batch_size={8 if cuda else 2}"]
    count, options = 200 if cuda else 20, {"disparity": Path("disparity")}
    folder: dict[str, Any] = {"many": 2, "ending": ""}
    return [
        Case(
            "view_synthesis",
            synthesis,
            partial(write, inpainter=True),
            count,
            photos,
            options,
            target=23 if cuda else None,
            extras=rendering,
            **folder,
        ),
        Case("inpainting", inpainting, write, count, photos, options, **folder),
    ]
