"""Writing a 3D photo as a video, a stereo picture, a mesh, a map, an array or a web page."""

import base64
import html
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from project.data.pictures import save_image
from project.errors import UserError, require
from project.files import PathLike, atomic, write_arrays, write_text
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering.camera import FOCAL, Cameras, Motion, camera_path
from project.tasks.view_synthesis.rendering.framing import cropped_size, find_subject, framed
from project.tasks.view_synthesis.rendering.gltf import glb
from project.tasks.view_synthesis.rendering.photo3d import Photo3D

log = logging.getLogger(__name__)

Format = Literal["html", "mp4", "gif", "png", "npz", "glb", "anaglyph", "disparity"]
LARGEST = 4096
# The default long side of each kind of output, the usual kind first.
SIZES = {".html": 1024, ".mp4": 1280, ".gif": 512, ".png": LARGEST, ".npz": 1280, ".glb": 1280}
_EYE = 0.03  # each eye's distance from the photo's camera
_POINTER = 0.08  # how far the page's camera moves along the photo's short side
_SWING = 0.55  # of AdaMPI's swing, whose whole width would crop a fifth of the photo away
_GIF_PIXELS = 2**30  # Pillow holds all frames until it writes
_MAX_ASPECT = 8
# Dubois's least-squares projection for red and cyan glasses: from the left and the right view's RGB to the picture's.
_ANAGLYPH = (
    (0.437, 0.449, 0.164, -0.011, -0.032, -0.007),
    (-0.062, -0.062, -0.024, 0.377, 0.761, 0.009),
    (-0.048, -0.050, -0.017, -0.026, -0.093, 1.234),
)


def ending_of(path: Path, format: Format | None) -> str:
    """The ending of the file `path`, or of the files in the folder `path`."""
    if format not in ("anaglyph", "disparity"):
        return path.suffix.lower() or f".{format or 'html'}"
    if path.suffix.lower() not in ("", ".png"):
        raise UserError(f"--format {format} is a picture, so {path} should end in .png.")
    return ".png"


def parse_aspect(aspect: str | float | None) -> float | None:
    """Width over height, from such as `9:16` or 1.5."""
    if aspect is None:
        return None
    found = re.fullmatch(r"(\d*\.?\d+)(?:[:x/](\d*\.?\d+))?", str(aspect).strip())
    width, height = (float(found[1]), float(found[2] or 1)) if found else (0, 0)
    if not 0 < height / _MAX_ASPECT <= width <= height * _MAX_ASPECT:
        raise UserError(
            f"--aspect {aspect} should be width:height, such as 9:16, from 1:{_MAX_ASPECT} to {_MAX_ASPECT}:1."
        )
    return width / height


def write(
    photo: Photo3D,
    path: PathLike,
    motion: Motion = "swing",
    strength: float = 1.0,
    frames: int = 90,
    fps: int = 30,
    *,
    focus: float | None = None,
    aspect: str | float | None = None,
    format: Format | None = None,
) -> None:
    """Write `photo` in the form that the ending of `path` names. The options are those of `project.predict`."""
    path, aspect = Path(path), parse_aspect(aspect)
    ending, size = path.suffix and ending_of(path, format), cropped_size(photo.size, aspect)
    if ending == ".html":
        write_text(path, page(photo, strength, focus, aspect))
    elif ending == ".glb" or (ending and format == "disparity"):
        with atomic(path) as partial:
            partial.write_bytes(
                glb(photo) if ending == ".glb" else maps.encode(maps.resized(photo.surface, photo.size))
            )
    elif ending == ".png":
        moves = torch.tensor([(_EYE * strength, 0, 0), (-_EYE * strength, 0, 0)])
        eyes = list(photo.views(framed(photo, moves, focus, aspect), size))
        save_image(path, _anaglyph(eyes) if format == "anaglyph" else np.concatenate(eyes, axis=1))
    elif ending == ".npz":
        write_arrays(path, _arrays(photo), compressed=True)
    elif ending in (".mp4", ".gif"):
        if ending == ".gif" and frames * size[0] * size[1] > _GIF_PIXELS:
            raise UserError(f"{frames} frames of {size[1]} x {size[0]} are too much for a GIF. Write an .mp4.")
        log.info(f"Rendering {frames:,} frames of {size[1]} x {size[0]} to {path}.")
        views = photo.views(video_cameras(photo, motion, frames, strength, focus, aspect), size)
        shown = tqdm(views, "Rendering", frames, leave=False, unit="frame", disable=None)
        with atomic(path) as partial:
            (_mp4 if ending == ".mp4" else _gif)(iter(shown), partial, fps)
    else:
        raise UserError(f"{path} should end in {' or '.join(SIZES)}.")


def video_cameras(
    photo: Photo3D, motion: Motion, frames: int, strength: float, focus: float | None, aspect: float | None
) -> Cameras:
    (height, width), shown = photo.size, cropped_size(photo.size, aspect)
    # A loop's end is its start, which would show twice.
    path = camera_path(motion, frames + 1, strength * (_SWING if motion == "swing" else 1), width / height)[:-1]
    path[:, :2] *= max(shown) / max(photo.size)  # so that a crop does not magnify the move
    return framed(photo, path, focus, aspect, motion)


def _anaglyph(eyes: list[np.ndarray]) -> np.ndarray:
    light = (np.concatenate(eyes, axis=2) / np.float32(255)) ** 2.2
    return np.rint(255 * (light @ np.array(_ANAGLYPH, np.float32).T).clip(0, 1) ** (1 / 2.2)).astype(np.uint8)


def _arrays(photo: Photo3D) -> dict[str, np.ndarray]:
    height, width = photo.size
    camera = np.array([[FOCAL * width, 0, width / 2], [0, FOCAL * height, height / 2], [0, 0, 1]], np.float32)
    rgba, disparities = photo.planes.permute(0, 2, 3, 1).cpu().numpy(), np.array(photo.disparities, np.float32)
    arrays = {"rgba": rgba, "disparity": disparities, "intrinsics": camera}
    return arrays if photo.relief is None else arrays | {"relief": photo.relief.cpu().numpy()}


def _mp4(views: Iterable[np.ndarray], path: Path, fps: int) -> None:
    av = require("av", "video")
    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", fps, {"crf": "18", "preset": "veryfast"})
        codec = stream.codec_context
        # Players want 4:2:0, which needs even sides, and have to be told that the colours are BT.601's.
        codec.pix_fmt, codec.colorspace = "yuv420p", 6
        for number, view in enumerate(views):
            view = np.pad(view, [(0, len(view) % 2), (0, view.shape[1] % 2), (0, 0)], "edge")
            if not number:
                codec.height, codec.width = view.shape[:2]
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


def pointer_cameras(photo: Photo3D, strength: float, focus: float | None, aspect: float | None) -> Cameras:
    """The page's cameras with the pointer in the middle, and then at the top left, top right and bottom corners."""
    corners = torch.tensor([(0, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)]) * torch.tensor(pointer_reach(photo, strength))
    return framed(photo, torch.cat([corners, torch.zeros(5, 1)], 1), focus, aspect)


def page(photo: Photo3D, strength: float, focus: float | None = None, aspect: float | None = None) -> str:
    """A page that needs no other file, and renders the planes with WebGL as `composite` does."""
    focus = find_subject(photo.surface).disparity if focus is None else focus
    cameras, sides = pointer_cameras(photo, strength, focus, aspect), np.array(photo.size[::-1] * 2)
    layers: list[dict[str, Any]] = []
    for picture, disparity, left, top in reversed(photo.cutouts()):
        relief = Image.fromarray(np.rint(255 * maps.normalised(disparity)).astype(np.uint8)).reduce(2)
        layer = {"colour": _data_url(picture), "relief": _data_url(relief)}
        box, span = np.array([left, top, *picture.size]) / sides, [float(disparity.min()), float(disparity.max())]
        layers.append(layer | {"box": box.tolist(), "span": span})
    crop = cameras.rays[0]
    view = {"centre": crop[:2, 2].tolist(), "extent": crop.diag()[:2].tolist(), "focus": focus}
    scene = json.dumps(view | {"reach": cameras.origins[4, :2].tolist(), "layers": layers})
    template = Template((files(__package__) / "page.html").read_text(encoding="utf-8"))
    title, (height, width) = html.escape(Path(photo.name).name or "3D photo"), cropped_size(photo.size, aspect)
    return template.substitute(title=title, width=width, height=height, scene=scene)


def _data_url(picture: Image.Image) -> str:
    picture.save(data := io.BytesIO(), "WEBP", quality=92, method=2)
    return "data:image/webp;base64," + base64.b64encode(data.getvalue()).decode()
