"""Whether a map suits its photo: the right way up, the right way round, and of this photo at all."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from scipy.stats import rankdata

from project.data.decode import upright
from project.tasks.view_synthesis.disparity import maps

_SIZE = (128, 128)
_TURNS = {2: "mirrored", 3: "upside down", 4: "flipped top to bottom"}  # by EXIF orientation
_CHANCE, _CLEAR = 0.04, 0.15  # correlations of edges


def aligned(image: np.ndarray, disparity: np.ndarray, orientation: int = 1) -> tuple[np.ndarray, str | None]:
    """The map, turned if its edges show that it must be, and what the user should be told about it.

    `orientation` is the one by which the photo was turned upright. A map of its stored pixels needs that turn too.
    """
    small, photo = maps.normalised(maps.resized(disparity, _SIZE)), _edges(maps.resized(image, _SIZE))
    edges = _edges(255 * small)
    has_edges = np.mean(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((3, 3))) > 0.1) > 0.01
    scores = {turn: _correlation(photo, upright(edges, turn)) * has_edges for turn in (1, *_TURNS)}
    if orientation in _TURNS:
        stored, shown = (scores[turn] + 0.1 * _layout_score(upright(small, turn)) for turn in (orientation, 1))
        if stored > shown + 0.01:
            return upright(disparity, orientation), "lies as the photo is stored, so it was turned upright with it"
    best = max(scores, key=scores.__getitem__)
    if best != 1 and scores[best] > max(_CLEAR, 3 * scores[1]):
        return upright(disparity, best), f"is {_TURNS[best]}, so it was turned to fit"
    if has_edges and photo.any() and scores[1] < _CHANCE:
        return disparity, "has edges where the photo has none, so it may be turned or belong to another photo"
    return disparity, None


def hold_disparity(files: Iterable[Path]) -> bool:
    """Whether these maps are clearly larger where things usually are nearer: low in a picture, and in its middle."""
    scores = []
    for file in files:
        with suppress(maps.MapError, OSError):  # it is reported when its photo needs it
            values = maps.read_values(file)
            known = maps.to_disparity(np.where(values == 0, np.float32("nan"), values))
            scores.append(_layout_score(maps.resized(known, (32, 32))))
    return bool(scores) and np.mean(scores).item() > 0.1


def _layout_score(values: np.ndarray) -> float:
    y, x = np.meshgrid(*(np.linspace(-0.5, 0.5, side) for side in values.shape), indexing="ij")
    return _correlation(rankdata(maps.normalised(values).round(4)), y + np.exp(-(x * x + y * y) / 0.1))


def _edges(picture: np.ndarray) -> np.ndarray:
    """The strength of edges over that of their surroundings."""
    picture = cv2.GaussianBlur(picture.astype(np.float32), (0, 0), 0.8).reshape(*_SIZE, -1)
    strength = np.sqrt(np.hypot(*np.gradient(picture, axis=(0, 1))).max(2))
    return (strength - cv2.GaussianBlur(strength, (0, 0), 4)).round(3)


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.ravel() - first.mean(), second.ravel() - second.mean()
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
