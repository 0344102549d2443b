"""Cutting a photo into planes. Each continues behind nearer things, and its relief holds the exact disparity."""

from typing import NamedTuple

import cv2
import numpy as np

from project.tasks.view_synthesis.slicing.edges import TEAR, disc, matte, rim_width

CLUES = 14  # the channels of `Slices.clues`
_REACH = 0.3  # the parallax, in long sides for a disparity of 1, up to which planes continue
_OVERLAP = 3  # pixels, which close the seams where a surface passes from one plane to the next
_SAME_SURFACE = 0.06
_GRAIN = 96  # detail that is finer than this fraction of the long side counts as texture
_TEXTURE = 0.6


class Slices(NamedTuple):
    """S planes, nearest first. Of the surfaces that a pixel hides, its backdrop is the one that shows soonest."""

    rgba: np.ndarray  # uint8 (S, H, W, 4)
    disparities: np.ndarray  # (S,)
    relief: np.ndarray  # float16 (S, H, W): what each pixel's disparity has over its plane's
    backdrop: np.ndarray  # (H, W): the backdrop's plane, or -1
    # (H, W, CLUES), if asked for: the backdrop's colour; how three other guesses differ from it; how far it is from
    # what the photo shows of it; and how far it lies behind.
    clues: np.ndarray | None


def slice_photo(image: np.ndarray, disparity: np.ndarray, count: int, with_clues: bool = False) -> Slices:
    """Cut a uint8 photo (H, W, 3) into up to `count` planes by its map in 0..1."""
    side, rim, edge = max(disparity.shape), rim_width(image.shape), matte(image, disparity)

    def level(values: np.ndarray) -> np.ndarray:
        return ((1 - values) * count).astype(np.int16).clip(0, count - 1)

    # Planes are cut from the back of the mixed pixels, whose front is then laid on its own plane.
    image, disparity, at = image.copy(), disparity.copy(), (edge.rows, edge.columns)
    mixed = (edge.alpha < 255) & (level(edge.near) != level(edge.far))
    image[at], disparity[at] = np.where(mixed[:, None], edge.back, image[at]), np.where(mixed, edge.far, edge.near)
    levels, fringe = level(disparity), np.where(mixed & (edge.alpha > 0), level(edge.near), -1)
    used = np.flatnonzero(np.bincount(np.concatenate([levels.ravel(), fringe[fringe >= 0]])))
    # Next to a nearer thing, a surface may have some of its colour, or its shadow.
    trust = np.where(cv2.dilate(disparity, disc(rim + 1)) - disparity > TEAR, 4, 255).astype(np.uint8)
    weighted = np.dstack([image, np.ones_like(trust)]) * (trust[..., None] / np.float32(255))

    rgba, relief = np.zeros((len(used), *levels.shape, 4), np.uint8), np.zeros((len(used), *levels.shape), np.float16)
    centres, backdrop = np.zeros(len(used), np.float32), np.full(levels.shape, -1, np.int16)
    clues = np.zeros((*levels.shape, CLUES), np.float32) if with_clues else None
    closest, soonest = np.full((2, *levels.shape), np.inf, np.float32)
    for number in reversed(range(len(used))):
        own, soft = levels == used[number], fringe == used[number]
        centre = centres[number] = disparity[own].mean() if own.any() else edge.near[soft].mean()
        if own.any():
            last = number == len(used) - 1
            box = _around(own, side if last else _OVERLAP + int(_REACH * side * (1 - centre)))
            distance, labels = cv2.distanceTransformWithLabels(
                (~own[box]).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
            )
            relief[number][box] = np.pad(disparity[own] - centre, (1, 0)).astype(np.float16).take(labels)
            gap = disparity[box] - centre
            # Of the surfaces that go behind a thing, the one that does so closest to a pixel continues there.
            opaque = (distance <= closest[box]) & (last | (distance <= _OVERLAP + _REACH * side * gap.clip(0)))
            np.minimum(closest[box], distance, out=closest[box])
            plane = rgba[number][box]
            plane[:] = cv2.copyTo(cv2.cvtColor(image[box], cv2.COLOR_RGB2RGBA), opaque.view(np.uint8))
            hidden = np.nonzero(opaque & (distance > 0) & (gap - relief[number][box] > TEAR))
            if len(hidden[0]):
                anchors = tuple(axis[labels[hidden] - 1] for axis in np.nonzero(own[box]))
                surface = (gap < TEAR) & (gap > -_SAME_SURFACE) | own[box]
                colour, *guesses = _fill(image[box], weighted[box], surface, hidden, anchors, side)
                plane[(*hidden, slice(3))] = colour
                move = distance[hidden] / gap[hidden].clip(TEAR)
                first = move < soonest[box][hidden]
                chosen = (hidden[0][first], hidden[1][first])
                soonest[box][chosen], backdrop[box][chosen] = move[first], number
                if clues is not None:
                    colours = np.hstack([colour, *(guess - colour for guess in guesses)]) / 255
                    clues[box][chosen] = np.column_stack([colours, distance[hidden] / side, gap[hidden]])[first]
        at = (edge.rows[soft], edge.columns[soft])
        rgba[number][at] = np.column_stack([edge.front[soft], edge.alpha[soft]])
        relief[number][at] = edge.near[soft] - centre
    return Slices(rgba, centres, relief, backdrop, clues)


def _around(mask: np.ndarray, margin: int) -> tuple[slice, slice]:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return np.s_[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]


def _fill(
    image: np.ndarray,
    weighted: np.ndarray,
    surface: np.ndarray,
    hidden: tuple[np.ndarray, ...],
    anchors: tuple[np.ndarray, ...],
    side: int,
) -> list[np.ndarray]:
    """The colours (M, 3) of a surface's `hidden` pixels, and three other guesses at them.

    The surface's tone spreads into the hole, and its texture is mirrored there about the closest visible pixels,
    the `anchors`. Mirroring the tone too would repeat whole things.
    """
    tone, broad = _spread(cv2.copyTo(weighted, surface.view(np.uint8)), max(2, round(np.log2(side / _GRAIN))))
    outward = np.subtract(anchors, hidden)
    clear = np.rint(anchors + outward * (rim_width((side,)) + 1) / np.hypot(*outward)).astype(int)
    limits = np.array(surface.shape)[:, None] - 1
    mirrored = limits - np.abs(limits - np.abs(clear + outward))
    mirrored, clear = (tuple(points.clip(0, limits)) for points in (mirrored, clear))
    texture = (image[mirrored] - _sample(broad, mirrored, surface.shape)) * (surface * weighted[..., 3])[mirrored][
        :, None
    ]
    smooth = _sample(tone, hidden, surface.shape)
    nearest = np.where(surface[clear][:, None], image[clear], image[anchors])
    return [np.rint(smooth + _TEXTURE * texture).clip(0, 255), smooth, _sample(broad, hidden, surface.shape), nearest]


def _spread(weighted: np.ndarray, broad_level: int) -> tuple[np.ndarray, np.ndarray]:
    """Fill in between weighted colours (H, W, 4) from a pyramid. Returns half the size, and `broad_level` halvings."""
    pyramid = [weighted]
    while max(pyramid[-1].shape[:2]) > 1 or len(pyramid) <= broad_level:
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    filled = [pyramid[-1] / pyramid[-1][..., 3:].clip(1e-20)]
    for known in reversed(pyramid[1:-1]):
        # The coarser level counts only where this one knows next to nothing.
        both = cv2.scaleAdd(cv2.resize(filled[0], known.shape[1::-1]), 0.02, known)
        filled.insert(0, both / both[..., 3:])
    return filled[0], filled[broad_level - 1]


def _sample(colours: np.ndarray, points: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> np.ndarray:
    """The colours (M, 3) of a shrunk picture at the pixels `points` of one of `shape`."""
    count, width = len(points[0]), 1024  # OpenCV takes no long lists, but it takes them in rows
    y, x = (
        np.resize((axis.astype(np.float32) + 0.5) * (small / full) - 0.5, (count // width + 1, width))
        for axis, small, full in zip(points, colours.shape, shape, strict=False)
    )
    return cv2.remap(colours, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).reshape(-1, 4)[:count, :3]
