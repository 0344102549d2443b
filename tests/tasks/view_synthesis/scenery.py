"""Small inputs with known geometry."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from project.tasks.view_synthesis.rendering.camera import make_pose
from tests import support

RED = (250, 10, 10)


def box_scene(height=64, width=96, seed=0):
    """A red box at disparity 1 in the middle of a greenish wall at 0."""
    image, disparity = support.photo(height, width, seed), np.zeros((height, width), np.float32)
    image[..., 0] //= 4
    box = np.s_[height // 4 : 3 * height // 4, width // 3 : 2 * width // 3]
    image[box], disparity[box] = RED, 1
    return image, disparity


def red_centre(image):
    """The column and row of the box."""
    rows, columns = np.nonzero(image[..., 0] > 160)
    return np.array([columns.mean(), rows.mean()])


def write_scenes(folder, count, height=64, width=96, first=0):
    for part in ("images", "disparity"):
        (Path(folder) / part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        image, disparity = box_scene(height, width, first + number)
        Image.fromarray(image).save(Path(folder) / f"images/p{number}.png")
        Image.fromarray((disparity * 65535).astype(np.uint16)).save(Path(folder) / f"disparity/p{number}.png")
    return Path(folder)


def write_stereo(folder, height=64, width=96, shift=6, seed=0):
    """The box scene, whose wall is `shift` pixels apart in the two views and whose box twice that."""
    Path(folder).mkdir(parents=True)
    left, near = box_scene(height, width, seed)
    right = np.roll(left, -shift, 1)
    right[np.roll(near, -shift, 1) > 0] = 40
    right[np.roll(near, -2 * shift, 1) > 0] = RED
    shifts = (256 * shift * (1 + near)).astype(np.uint16)
    shifts[:3, :3] = 0
    for name, pixels in (("left", left), ("right", right), ("disparity_left", shifts)):
        Image.fromarray(pixels).save(Path(folder) / f"{name}.png")


def moved(*translation, rotation=(0.0, 0.0, 0.0)):
    return make_pose(torch.tensor([rotation]), torch.tensor([translation], dtype=torch.float32))


def decibels(first, second):
    return 10 * np.log10(255**2 / max(np.mean((first.astype(float) - second) ** 2), 1e-9))
