"""Fitting a disparity map to its photo's edges, and matting them. Photos are uint8 (H, W, 3) and maps in 0..1."""

from typing import NamedTuple

import cv2
import numpy as np

from project.tasks.view_synthesis.disparity import maps

TEAR = 0.03  # a step in disparity from which two surfaces count as apart
_STEEP = 8.0  # a slope, in disparity for the long side, that no surface has
_SOFT = 0.25  # pixels in ramps for each pixel beside a step, from which a map counts as soft
_SEARCH_SIDE = 720  # pixels; the far search runs at this size at most
_FAR, _NEAR = 0.035, 0.008  # how far an edge may move in each search, as shares of the long side
_CLEARER = 2.5  # the factor by which the photo's edge must be stronger where a depth edge moves to
_NOISE = 20.0  # grey levels
_GAIN = 1.2  # on alpha, since a thing's pixel left behind shows more than the background's taken along
_FAINT = 0.3  # the alpha below which the back keeps some of the pixel's own colour
_MATTE_PRIOR = 40.0**2  # the squared contrast at which the colours and the map have an equal say in alpha


class Matte(NamedTuple):
    """The pixels along depth edges, which mix two surfaces: photo = alpha * front + (1 - alpha) * back."""

    rows: np.ndarray
    columns: np.ndarray
    alpha: np.ndarray  # (M,) uint8
    front: np.ndarray  # (M, 3) uint8
    back: np.ndarray
    near: np.ndarray  # (M,) the two disparities
    far: np.ndarray


def disc(radius: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)


def rim_width(shape: tuple[int, ...]) -> int:
    """How many pixels on each side of a depth edge may mix its two surfaces."""
    return max(1, round(max(shape[:2]) / 400))


def fitted(image: np.ndarray, disparity: np.ndarray) -> np.ndarray:
    """The map at the photo's size, with steps in place of ramps, which lie on the photo's edges where it has any."""
    size = (len(image), image.shape[1])
    small = maps.shrunk_size(size, _SEARCH_SIDE / max(size))
    given = maps.subsampled(disparity, small)
    stepped = _stepped(given)
    coarse = _snapped(maps.resized(image, small), stepped, _FAR)
    fine = _snapped(image, coarse if small == size else _stepped(maps.resized(coarse, size)), _NEAR)
    # A map of ramps is an estimate, whose edges stay a little off. So near things take a rim along, and not leave one.
    is_soft = np.count_nonzero(np.abs(given - stepped) > TEAR) > _SOFT * np.count_nonzero(_torn(stepped))
    if not is_soft:
        return fine
    wider = cv2.dilate(fine, disc(rim_width(size) + 1))
    return np.where(wider - fine > TEAR, wider, fine)


def _stepped(disparity: np.ndarray) -> np.ndarray:
    # A ramp is steep on both sides of a pixel, and a step on one.
    slopes = [np.abs(np.diff(disparity, axis=axis, prepend=np.take(disparity, [0], axis))) for axis in (0, 1)]
    down, across = (np.minimum(slope, np.roll(slope, -1, axis)) for axis, slope in enumerate(slopes))
    flat = np.hypot(down, across) <= _STEEP / max(disparity.shape)
    # A crest or a trough is too narrow to be flat, but it is a thing or a gap, and no ramp.
    high, low = cv2.dilate(disparity, disc(2)), cv2.erode(disparity, disc(2))
    flat |= np.minimum(high - disparity, disparity - low) <= 0.05 * (high - low)
    return disparity[maps.nearest(flat)] if flat.any() and not flat.all() else disparity


def _snapped(image: np.ndarray, disparity: np.ndarray, reach: float) -> np.ndarray:
    """Let the surfaces on both sides of each depth edge flood towards it, until the photo's edges stop them.

    A patch changes sides only if its new outline is much clearer in the photo than its old one. So a measured map
    stays as it is, and so does an edge between things of one colour.
    """
    from skimage.segmentation import watershed

    torn = _torn(disparity)
    radius = max(2, round(reach * max(disparity.shape)))
    if not torn.any() or min(disparity.shape) < 3:
        return disparity
    distance = cv2.distanceTransform((~torn).view(np.uint8), cv2.DIST_L2, 5)
    # A thing that is narrower than the search floods from its middle.
    widest = cv2.dilate(distance, np.ones((radius // 2 * 2 + 1,) * 2, np.uint8))
    middle = (distance >= cv2.dilate(distance, disc(1))) & (distance >= 0.5 * widest) & (distance > 0)
    seeds = (distance > radius) | middle
    numbers = np.arange(1, disparity.size + 1, dtype=np.int32).reshape(disparity.shape)
    origin = watershed(_contrast(image), numbers * seeds, mask=distance <= radius + 1.5)
    proposed = np.where(origin > 0, disparity.ravel()[origin - 1], disparity)
    steps, result = [_colour_steps(image, one) for one in (disparity, proposed)], disparity.copy()
    for moved in (proposed - disparity > TEAR, disparity - proposed > TEAR):
        count, patches = cv2.connectedComponents(moved.view(np.uint8), connectivity=4)
        old, new = (
            np.bincount(patches[at], step, count) / np.bincount(patches[at], minlength=count).clip(1)
            for at, step in steps
        )
        taken = moved & ((new > _CLEARER * old + _NOISE) & (old > 0))[patches]
        result[taken] = proposed[taken]
    return result


def _torn(disparity: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(disparity, cv2.MORPH_GRADIENT, disc(1)) > TEAR


def _across(smooth: np.ndarray, at: tuple[np.ndarray, ...], length: float) -> list[tuple[np.ndarray, ...]]:
    """The pixels `length` away from those `at`: up the slope of a blurred map, and down it."""
    normal = np.stack([cv2.Sobel(smooth, -1, *axis)[at] for axis in ((0, 1), (1, 0))])
    normal *= length / np.hypot(*normal).clip(1e-9)
    last = np.array(smooth.shape)[:, None] - 1
    return [tuple(np.rint(at + side * normal).astype(int).clip(0, last)) for side in (1, -1)]


def _colour_steps(image: np.ndarray, disparity: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The pixels along the depth edges, and by how much the colour changes across the edge there; always above 0."""
    at = np.nonzero(_torn(disparity))
    inside, outside = _across(cv2.GaussianBlur(disparity, (0, 0), 1), at, 1.5)
    return at, np.abs(image[inside].astype(np.float32) - image[outside]).max(1, initial=1e-3)


def _contrast(image: np.ndarray) -> np.ndarray:
    """The slope of the channel that changes most, in grey levels a pixel."""
    gx, gy = (cv2.Sobel(image, cv2.CV_32F, *axis, scale=1 / 8) for axis in ((1, 0), (0, 1)))
    red, green, blue = cv2.split(gx * gx + gy * gy)
    return np.sqrt(np.maximum(np.maximum(red, green), blue)) + np.float32(1e-3)


def matte(image: np.ndarray, disparity: np.ndarray) -> Matte:
    """Unmix each edge pixel by the colours just inside and just outside, so that neither takes a halo of the other."""
    rim = rim_width(image.shape)
    near, far = cv2.dilate(disparity, disc(rim)), cv2.erode(disparity, disc(rim))
    along_tears = cv2.dilate(_torn(disparity).view(np.uint8), disc(rim)).view(bool)
    rows, columns = at = np.nonzero((near - far > TEAR) & along_tears)
    smooth = cv2.GaussianBlur(disparity, (0, 0), rim)
    inside, outside = _across(smooth, at, rim + 1.5)
    near, far, photo = near[at], far[at], image[at].astype(np.float32)
    half = (near + far) / 2
    # Across a thing or a gap that is thinner than the step, the pixel itself stands for it.
    is_near, sees_back = disparity[at] > half, disparity[outside] < half
    front = np.where((disparity[inside] > half)[:, None], image[inside], photo)
    back = np.where(sees_back[:, None], image[outside], photo)
    difference = front - back
    prior = np.clip((smooth[at] - far) / (near - far), is_near, 1)
    alpha = (((photo - back) * difference).sum(1) + _MATTE_PRIOR * prior) / ((difference**2).sum(1) + _MATTE_PRIOR)
    alpha = np.where(is_near & ~sees_back, 1, np.clip(_GAIN * alpha, 0, 1))[:, None]
    # What the two colours do not explain goes with the front. Left behind, it would draw the thing's outline there.
    back += (photo - back) * (1 - alpha / _FAINT).clip(0)
    needed = np.maximum((back - photo) / back.clip(1), (photo - back) / (255 - back).clip(1)).max(1, keepdims=True)
    alpha, back = np.ceil(255 * np.maximum(alpha, needed).clip(0, 1)) / 255, np.rint(back)
    front = np.rint(back + (photo - back) / alpha.clip(1e-3)).clip(0, 255)
    alpha, front, back = (part.astype(np.uint8) for part in (np.rint(255 * alpha[:, 0]), front, back))
    return Matte(rows, columns, alpha, front, back, near, far)
