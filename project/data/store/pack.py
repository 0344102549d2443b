"""Reading a pack: a memory-mapped index and image bytes, shared by all ranks and workers of a machine."""

import logging
import mmap
import os
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from project.data.decode import Kind, decode
from project.data.fingerprints import Fingerprints
from project.data.scan import Listing
from project.data.store.decoded import DecodedCache
from project.data.store.packing import BLOB, INDEX, Place, Source, build_pack
from project.data.threads import start_map
from project.errors import UserError, format_list

log = logging.getLogger(__name__)

MOST_UNREADABLE = 0.01

# Encoded bytes come straight from the read-only map, and decoders do not write to them.
warnings.filterwarnings("ignore", "The given NumPy array is not writable", module=__name__)


class Pack:
    """The images of one source, by row. `height` and `width` are those of the image that `image` returns.

    If all images fit `memory` bytes, each is decoded once and kept.
    """

    def __init__(self, folder: Path, root: Path, exif: bool = True, memory: float = 0) -> None:
        self.folder, self.root, self.exif, self.memory = folder, root, exif, memory
        self._index = pa.ipc.open_file(pa.memory_map(str(folder / INDEX))).read_all()
        with (folder / BLOB).open("rb") as blob:
            self._blob = mmap.mmap(blob.fileno(), 0, access=mmap.ACCESS_READ)
        self.kind, self.time = self._column("kind"), self._column("time")
        self._offset, self._length = self._column("offset"), self._column("length")
        self._in_place = len(self._blob) == 1
        self.orientation = self._column("orientation") if exif else np.ones(len(self), np.uint8)
        turned = self.orientation >= 5
        self.height = np.where(turned, self._column("width"), self._column("height"))
        self.width = np.where(turned, self._column("height"), self._column("width"))
        self.starts = np.concatenate([[0], np.cumsum(3 * self.height.astype(np.int64) * self.width)])
        self._decoded = DecodedCache(self.starts) if 0 < self.starts[-1] <= memory else None

    @classmethod
    def of(
        cls, source: Source | Listing, short_side: int | None = None, exif: bool = True, memory: float = 0
    ) -> "Pack":
        """Open the pack of `source`, building it on first use and whenever the source has changed."""
        if isinstance(source, Listing):
            source = Source.of_files(source)
        return cls(build_pack(source, short_side), source.root, exif, memory)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.root, self.exif, self.memory)

    def __len__(self) -> int:
        return self._index.num_rows

    @property
    def kept(self) -> bool:
        """Whether decoded images stay in memory."""
        return self._decoded is not None

    def sizes(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.height[rows], self.width[rows]

    def name(self, row: int) -> str:
        return os.fsdecode(self._index["name"][int(row)].as_py())

    def path(self, row: int) -> str:
        return os.path.join(self.root, self.name(row))

    def groups(self) -> tuple[list[str], np.ndarray]:
        """The distinct groups (for files, their folders) in order of appearance, and each row's place among them."""
        encoded = self._index["group"].combine_chunks().dictionary_encode()
        return [os.fsdecode(group) for group in encoded.dictionary.to_pylist()], encoded.indices.to_numpy()

    def fingerprints(self, rows: np.ndarray) -> Fingerprints:
        return Fingerprints(self._column("digest")[rows], self._column("perceptual")[rows])

    def keys(self) -> np.ndarray:
        """A number per row that follows its name and length, by which checkpoints of format 1 list images."""
        names = (name.as_py() for name in self._index["name"])
        return np.fromiter(map(zlib.crc32, names), np.int64, len(self)) << 31 | self._length % 2**31

    def encoded(self, row: int) -> np.ndarray:
        """The file's bytes, as a read-only array."""
        offset, length = int(self._offset[row]), int(self._length[row])
        if self._in_place:
            return np.frombuffer(self._read_in_place(int(row), offset, length), np.uint8)
        return np.frombuffer(self._blob, np.uint8, length, offset)

    def encoded_tensors(self, rows: np.ndarray, threads: int) -> Sequence[torch.Tensor]:
        """`encoded` for distinct `rows` in ascending order, as tensors that must not be written to."""
        if self._in_place:
            return start_map(lambda row: torch.from_numpy(self.encoded(row)), rows.tolist(), threads)()
        # One call cuts the map into the files and the gaps between them.
        starts = self._offset[rows]
        edges = np.stack([starts, starts + self._length[rows]], axis=1).ravel()
        return torch.from_numpy(np.frombuffer(self._blob, np.uint8)).tensor_split(edges.tolist())[1::2]

    def image(self, row: int) -> np.ndarray:
        """Upright uint8 RGB pixels, (H, W, 3). They may be the kept ones: do not write to them."""
        if self._decoded is None:
            return self._decode(row)
        return self._decoded.get(row, self.height[row], self.width[row], self._decode)

    def decode_all(self, threads: int) -> np.ndarray:
        """The pixels of a `kept` pack, flat, with row `i` from `starts[i]` on."""
        assert self._decoded is not None
        start_map(self.image, np.flatnonzero(self.kind != Kind.UNREADABLE).tolist(), threads)()
        return self._decoded.pixels

    def usable(self, rows: np.ndarray, training: bool, problems: dict[str, str]) -> np.ndarray:
        """Return which of `rows` can be read, and record the damaged ones in `problems`, by path.

        Training does without a few unreadable files. Scores must cover their whole split, so there one is an error.
        """
        distinct = np.flatnonzero(np.bincount(rows))
        truncated = [self.path(row) for row in distinct[self.kind[distinct] == Kind.TRUNCATED_JPEG]]
        if not problems.keys() >= set(truncated):
            problems.update(dict.fromkeys(truncated, "truncated; decoded as far as it goes"))
            log.warning(
                "%d truncated JPEG files are decoded as far as they go: %s", len(truncated), format_list(truncated, 3)
            )
        unreadable = {
            self.path(row): self._index["problem"][int(row)].as_py()
            for row in distinct[self.kind[distinct] == Kind.UNREADABLE]
        }
        check_unreadable(unreadable, len(distinct), training, problems)
        return self.kind[rows] != Kind.UNREADABLE

    def _decode(self, row: int) -> np.ndarray:
        return decode(self.encoded(row), self.kind[row], int(self.orientation[row]))

    def _read_in_place(self, row: int, offset: int, length: int) -> bytes:
        file = os.fsdecode(self._index["file"][row].as_py())
        try:
            data = Place(file, offset, length)()
        except OSError as error:
            raise UserError(f"Cannot read {file} any more: {error.strerror}. Put it back, and run again.") from error
        if zlib.crc32(data) != self._index["checksum"][row].as_py():
            raise UserError(f"{file} has changed since this run began. Run the command again to read it anew.")
        return data

    def _column(self, name: str) -> np.ndarray:
        return self._index[name].to_numpy()


def check_unreadable(unreadable: dict[str, str], count: int, training: bool, problems: dict[str, str]) -> None:
    """Apply the rule of `Pack.usable` to the problems, by path, of some of `count` files."""
    if unreadable:
        named = format_list((f"{path} ({problem})" for path, problem in unreadable.items()), 3)
        if not training:
            raise UserError(f"Cannot read these validation files: {named}. Repair or remove them.")
        if len(unreadable) > MOST_UNREADABLE * count:
            raise UserError(
                f"{len(unreadable):,} of {count:,} training files cannot be read, which is over "
                f"{MOST_UNREADABLE:.0%}: {named}. Repair or remove them."
            )
        problems.update({path: f"skipped: {problem}" for path, problem in unreadable.items()})
        log.warning("Skipping %d unreadable training files: %s", len(unreadable), named)
