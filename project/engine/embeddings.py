"""Embeddings of images, and each one's nearest neighbours among them."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from project.data.formats.tables import write_table
from project.files import PathLike, write_arrays

NEAR_DUPLICATE = 0.95  # a cosine similarity
_SIMILARITIES_AT_ONCE = 2**24


class Embeddings(NamedTuple):
    """One row per image or video frame, in the order given."""

    paths: np.ndarray  # str (N,)
    times: np.ndarray  # seconds into the video, or NaN for an image (N,)
    embeddings: np.ndarray  # the backbone's pooled features, float32 (N, D)

    def save(self, path: PathLike) -> None:
        write_arrays(path, self._asdict())

    def neighbours(self, count: int = 5) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the `count` most similar other rows and their cosine similarities, both (N, count)."""
        count = min(count, len(self.paths) - 1)
        nearest = [similarities.topk(count) for similarities in self._similarities()]
        return torch.cat([n.indices for n in nearest]).numpy(), torch.cat([n.values for n in nearest]).numpy()

    def duplicates(self, min_similarity: float = NEAR_DUPLICATE) -> list[list[int]]:
        """Groups of rows that are at least this similar to another row of the group."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        # A few links for each row are enough to join a group, and keep the memory linear.
        rows, similarities = self.neighbours(10)
        first, rank = np.nonzero(similarities >= min_similarity)
        links = coo_array((np.ones(len(first)), (first, rows[first, rank])), shape=(len(rows),) * 2)
        groups: dict[int, list[int]] = {}
        for row, group in enumerate(connected_components(links, directed=False)[1].tolist()):
            groups.setdefault(group, []).append(row)
        return [members for members in groups.values() if len(members) > 1]

    def write_lists(self, neighbours: Path | None, duplicates: Path | None, count: int, min_similarity: float) -> None:
        """Write the CSV files that are named."""
        if neighbours:
            lines = (
                [*self._origin(row), rank, *self._origin(other), round(float(similarity), 4)]
                for row, found in enumerate(zip(*self.neighbours(count), strict=True))
                for rank, (other, similarity) in enumerate(zip(*found, strict=True), 1)
            )
            write_table(neighbours, ["path", "time", "rank", "neighbour", "neighbour_time", "similarity"], lines)
        if duplicates:
            groups = enumerate(self.duplicates(min_similarity), 1)
            write_table(
                duplicates, ["group", "path", "time"], ([n, *self._origin(r)] for n, rows in groups for r in rows)
            )

    def _origin(self, row: int) -> tuple[str, float | str]:
        return str(self.paths[row]), "" if np.isnan(self.times[row]) else round(float(self.times[row]), 3)

    def _similarities(self) -> Iterator[torch.Tensor]:
        unit = F.normalize(torch.from_numpy(self.embeddings))
        for start in range(0, len(unit), step := max(1, _SIMILARITIES_AT_ONCE // len(unit))):
            similarities = unit[start : start + step] @ unit.T
            similarities.diagonal(start).fill_(-torch.inf)
            yield similarities
