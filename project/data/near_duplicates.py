"""Grouping images that show the same thing, such as re-saved copies, burst photos and a video's frames."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from project.data.fingerprints import Fingerprints, look_alike

_LOOK_AHEAD = 4  # places in a sorted list
_MAX_SHARE, _PIECES = 1 / 3, 10


def near_duplicate_groups(images: Fingerprints, classes: np.ndarray) -> np.ndarray:
    """A number for each image, which it shares with its copies and with the look-alikes in its class.

    A group that is over a third of its class, as a fixed camera's photos are, would leave little for the other split.
    It is cut into ten runs of consecutive files.
    """
    first, copies = np.unique(images.digest, return_index=True, return_inverse=True)[1:]
    order = first.argsort()
    hashes, classes = images.perceptual[first[order]], classes[first[order]]
    pairs = _similar_pairs(hashes)
    pairs = pairs[:, classes[pairs[0]] == classes[pairs[1]]]
    count, groups = connected_components(coo_array((np.ones(pairs.shape[1]), pairs), (len(hashes),) * 2), False)
    sizes = np.bincount(groups)
    too_large = sizes[groups] > np.maximum(_MAX_SHARE * np.bincount(classes)[classes], _PIECES)
    by_group = groups.argsort(kind="stable")
    position = np.empty_like(by_group)
    position[by_group] = np.arange(len(groups)) - (sizes.cumsum() - sizes)[groups[by_group]]
    pieces = groups + count * too_large * (position * _PIECES // sizes[groups])
    return pieces[order.argsort()][copies]


def _similar_pairs(hashes: np.ndarray) -> np.ndarray:
    """Indices (2, pairs) of look-alikes, without comparing all pairs.

    They are looked for among neighbouring files, and among the neighbours when sorted from each byte of the hash on.
    """
    turned = ((hashes << np.uint64(bits)) | (hashes >> np.uint64(64 - bits)) for bits in range(8, 64, 8))
    found = []
    for order in (np.arange(len(hashes)), hashes.argsort(), *map(np.argsort, turned)):
        listed = hashes[order]
        for step in range(1, _LOOK_AHEAD + 1):
            near = np.flatnonzero(look_alike(listed[:-step], listed[step:]))
            found.append([order[near], order[near + step]])
    return np.hstack(found)
