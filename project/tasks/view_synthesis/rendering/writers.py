"""Writing a 3D photo as a video, a stereo picture, an array or a web page."""

import base64
import html
import io
import json
import math
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from project.data.pictures import save_image
from project.errors import UserError, require
from project.files import PathLike, atomic, write_arrays, write_text
from project.tasks.view_synthesis.rendering.camera import FOCAL, Motion, camera_path
from project.tasks.view_synthesis.rendering.photo3d import Photo3D

LARGEST = 4096
# The default long side of each kind of output, the usual kind first.
SIZES = {".html": 1024, ".mp4": 1280, ".gif": 512, ".png": LARGEST, ".npz": 1280}
_EYE = 0.03  # each eye's distance from the photo's camera
_POINTER = 0.08  # how far the page's camera moves along the photo's short side
_GIF_PIXELS = 2**30  # Pillow holds all frames until it writes


def write(
    photo: Photo3D, path: PathLike, motion: Motion = "swing", strength: float = 1.0, frames: int = 90, fps: int = 30
) -> None:
    """Write `photo` in the form that the ending of `path` names."""
    path, (height, width) = Path(path), photo.size
    ending = path.suffix.lower()
    if ending == ".html":
        write_text(path, page(photo, strength))
    elif ending == ".png":
        eyes = photo.views([(_EYE * strength, 0, 0), (-_EYE * strength, 0, 0)])
        save_image(path, np.concatenate(list(eyes), axis=1))
    elif ending == ".npz":
        rgba = photo.planes.permute(0, 2, 3, 1).cpu().numpy()
        camera = np.array([[FOCAL * width, 0, width / 2], [0, FOCAL * height, height / 2], [0, 0, 1]], np.float32)
        arrays = {"rgba": rgba, "disparity": np.array(photo.disparities, np.float32), "intrinsics": camera}
        write_arrays(path, arrays, compressed=True)
    elif ending in (".mp4", ".gif"):
        if ending == ".gif" and frames * height * width > _GIF_PIXELS:
            raise UserError(f"{frames} frames of {width} x {height} are too much for a GIF. Write an .mp4.")
        views = photo.views(camera_path(motion, frames, strength, width / height))
        shown = tqdm(views, "Rendering", frames, leave=False, unit="frame", delay=2, disable=None)
        with atomic(path) as partial:
            (_mp4 if ending == ".mp4" else _gif)(iter(shown), partial, fps)
    else:
        raise UserError(f"{path} should end in {' or '.join(SIZES)}.")


def _mp4(views: Iterable[np.ndarray], path: Path, fps: int) -> None:
    av = require("av", "video")
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, {"crf": "18", "preset": "fast"})
        # Players want 4:2:0, which needs even sides, and have to be told that the colours are BT.601's.
        stream.pix_fmt, stream.codec_context.colorspace = "yuv420p", 6
        for number, view in enumerate(views):
            view = np.pad(view, [(0, len(view) % 2), (0, view.shape[1] % 2), (0, 0)], "edge")
            if not number:
                stream.height, stream.width = view.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(view), "rgb24")))
        container.mux(stream.encode())


def _gif(views: Iterator[np.ndarray], path: Path, fps: int) -> None:
    # One palette for all frames keeps the colours from flickering.
    first = Image.fromarray(next(views))
    palette = first.quantize()
    rest = (Image.fromarray(view).quantize(palette=palette) for view in views)
    duration = 10 * max(2, round(100 / fps))  # GIF counts hundredths of a second, and browsers want two
    first.quantize(palette=palette).save(path, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)


def pointer_reach(photo: Photo3D, strength: float) -> tuple[float, float]:
    """The scene's translation along x and y when the pointer is at the picture's left and top."""
    height, width = photo.size
    reach = _POINTER * strength * min(height, width)
    return reach / width, reach / height


def page(photo: Photo3D, strength: float) -> str:
    """A page that needs no other file. Each plane is a picture that shifts with the pointer, by its disparity."""
    height, width = photo.size
    reach = FOCAL * width * pointer_reach(photo, strength)[0]  # pixels, at a disparity of 1
    layers: list[dict[str, Any]] = []
    for plane, disparity in zip(photo.planes, photo.disparities, strict=True):
        margin = math.ceil(reach * disparity) + 1  # the border repeats, as it does in the renderer
        picture = Image.fromarray(np.pad(plane.permute(1, 2, 0).cpu().numpy(), [(margin,) * 2] * 2 + [(0, 0)], "edge"))
        if box := picture.getbbox():
            # An empty pixel all round, or a browser would not soften the edges when it shifts by a fraction.
            left, top, right, bottom = box
            data = io.BytesIO()
            picture.crop((left - 1, top - 1, right + 1, bottom + 1)).save(data, "WEBP", quality=92, method=2)
            source = "data:image/webp;base64," + base64.b64encode(data.getvalue()).decode()
            position = {"left": left - 1 - margin, "top": top - 1 - margin, "shift": reach * disparity}
            layers.insert(0, position | {"source": source})
    template = Template((files(__package__) / "page.html").read_text(encoding="utf-8"))
    title = html.escape(Path(photo.name).name or "3D photo")
    return template.substitute(title=title, width=width, height=height, layers=json.dumps(layers))
