"""Recognising an image by its pixels, whatever it is called and however it was saved."""

import hashlib
from typing import NamedTuple, Self

import cv2
import numpy as np

_DIGEST_BYTES = 6  # with the perceptual hash, 14 bytes an image in a checkpoint
_SAME_IMAGE = 6  # differing bits of 64, up to which an image counts as a re-saved copy
_MAX_COMPARISONS = 10**9
_HASH_PARTS = 4


def fingerprint(stored: np.ndarray, upright: np.ndarray) -> tuple[int, int]:
    """A digest of the `stored` pixels, and a perceptual hash of the `upright` ones, which is 0 for a blank image.

    The digest stays when a file loses its EXIF block, and the hash when it is turned upright, resized or compressed.
    """
    digest = hashlib.sha256(np.ascontiguousarray(stored).data)
    digest.update(repr(stored.shape).encode())
    thumbnail = cv2.resize(upright, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32).reshape(32, 32, -1)
    # Without the first row and column, which images of one kind (scans, say) have in common.
    frequencies = cv2.dct(thumbnail.mean(2))[1:9, 1:9]
    bits = np.packbits((frequencies > 0) & (np.abs(frequencies).mean() > 0.5))
    return int.from_bytes(digest.digest()[:_DIGEST_BYTES], "little"), int.from_bytes(bits.tobytes(), "little")


def look_alike(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether perceptual hashes, in arrays that broadcast, are of the same picture."""
    return (np.bitwise_count(first ^ second) <= _SAME_IMAGE) & (first > 0) & (second > 0)


class Fingerprints(NamedTuple):
    """What `fingerprint` gives for each of N samples, as two uint64 arrays."""

    digest: np.ndarray
    perceptual: np.ndarray

    @classmethod
    def empty(cls) -> Self:
        return cls(np.zeros(0, np.uint64), np.zeros(0, np.uint64))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        rows = np.frombuffer(data, np.uint8).reshape(-1, _DIGEST_BYTES + 8)
        digest = np.pad(rows[:, :_DIGEST_BYTES], ((0, 0), (0, 8 - _DIGEST_BYTES)))
        return cls(digest.view("<u8")[:, 0], rows[:, _DIGEST_BYTES:].copy().view("<u8")[:, 0])

    def to_bytes(self) -> bytes:
        digest, perceptual = (column.astype("<u8").view(np.uint8).reshape(-1, 8) for column in self)
        return np.concatenate([digest[:, :_DIGEST_BYTES], perceptual], axis=1).tobytes()

    @property
    def size(self) -> int:
        return len(self.digest)

    def only(self, kept: np.ndarray) -> Self:
        return type(self)(self.digest[kept], self.perceptual[kept])

    def union(self, other: "Fingerprints") -> Self:
        """Each image of either once, ordered by digest."""
        both = type(self)(*map(np.concatenate, zip(self, other, strict=True)))
        return both.only(np.unique(both.digest, return_index=True)[1])

    def among(self, other: "Fingerprints") -> np.ndarray:
        """Which of these are in `other`, pixel for pixel."""
        if not other.size:
            return np.zeros(self.size, bool)
        known, order = np.sort(other.digest), self.digest.argsort()
        found = np.empty(self.size, bool)
        wanted = self.digest[order]
        found[order] = known[np.searchsorted(known, wanted).clip(max=len(known) - 1)] == wanted
        return found

    def resembling(self, other: "Fingerprints") -> np.ndarray:
        """Which of these look like a re-saved copy of one in `other`."""
        known, wanted = np.unique(other.perceptual[other.perceptual > 0]), self.perceptual
        found = np.zeros(self.size, bool)
        if not len(known):
            return found
        if self.size * len(known) <= _MAX_COMPARISONS:
            step = max(1, 2**22 // len(known))
            for start in range(0, self.size, step):
                found[start : start + step] = look_alike(wanted[start : start + step, None], known).any(1)
            return found
        # Too many pairs, so only those are compared that agree in a quarter of their bits. That finds every pair
        # that differs in up to three bits, and most of the others.
        for part in range(_HASH_PARTS):
            keys, wanted_keys = (hashes.view(np.uint16)[part::_HASH_PARTS] for hashes in (known, wanted.copy()))
            order, counts = keys.argsort(), np.bincount(keys, minlength=2**16)
            starts, candidates = counts.cumsum() - counts, known[order]
            pending, offset = np.flatnonzero(~found), 0
            while len(pending := pending[counts[wanted_keys[pending]] > offset]):
                near = look_alike(wanted[pending], candidates[starts[wanted_keys[pending]] + offset])
                found[pending[near]] = True
                pending, offset = pending[~near], offset + 1
        return found
