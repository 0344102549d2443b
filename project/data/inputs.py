"""What `predict` is given: files, folders, arrays and Pillow images."""

import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from project.data.decode import read_image, to_rgb
from project.data.scan import IMAGE_ENDINGS, no_files, scan
from project.data.threads import stream_map
from project.errors import MissingExtra, UserError

log = logging.getLogger(__name__)


class Input(NamedTuple):
    """A file, or an image in memory, whose `name` is then its number among the inputs."""

    name: str
    source: Any
    in_folder: bool = False

    def image(self, exif: bool = True) -> np.ndarray:
        if isinstance(self.source, Path):
            return read_image(self.source, exif)
        if isinstance(self.source, Image.Image):
            return to_rgb(ImageOps.exif_transpose(self.source) if exif else self.source)
        pixels = np.asarray(self.source)
        if pixels.dtype != np.uint8 or not pixels.size or not (pixels.ndim == 2 or pixels.shape[2:] in ((3,), (4,))):
            raise UserError(
                f"Input {self.name} is {pixels.dtype} of shape {pixels.shape}. "
                "Give a path, a Pillow image or a uint8 array of shape (height, width, 3)."
            )
        return to_rgb(Image.fromarray(pixels))


def find_inputs(inputs: Any, endings: Collection[str] = IMAGE_ENDINGS) -> list[Input]:
    """Expand one input or several. A folder stands for the files with one of `endings` in and below it."""
    single = isinstance(inputs, str | os.PathLike | Image.Image) or getattr(inputs, "ndim", 4) < 4
    found = []
    for number, source in enumerate([inputs] if single else inputs):
        if not isinstance(source, str | os.PathLike):
            found.append(Input(str(number), source))
        elif (path := Path(source).expanduser()).is_dir():
            listing = scan(path, endings)
            if not len(listing):
                raise no_files(listing, "files to predict on")
            found += [Input(str(path / name), path / name, True) for name in listing]
        elif path.exists():
            found.append(Input(str(path), path))
        else:
            raise UserError(f"The input {path} does not exist.")
    if not found:
        raise UserError("There are no inputs to predict on.")
    return found


def read_inputs[R](
    inputs: Iterable[Input], prepare: Callable[[np.ndarray], R], exif: bool = True
) -> Iterator[tuple[Input, R]]:
    """Decode and `prepare` images, as `open_inputs` goes about it."""
    return open_inputs(inputs, lambda entry: prepare(entry.image(exif)))


def open_inputs[R](inputs: Iterable[Input], opener: Callable[[Input], R]) -> Iterator[tuple[Input, R]]:
    """Apply `opener` on all cores, in order.

    An unreadable file is an error if it was asked for by name. One that was found in a folder is skipped with a
    warning, unless nothing else can be read either.
    """

    def read(entry: Input) -> tuple[Input, R | UserError]:
        try:
            return entry, opener(entry)
        except MissingExtra:
            raise
        except UserError as error:
            return entry, error

    failure, succeeded = None, False
    for entry, result in stream_map(read, inputs):
        if not isinstance(result, UserError):
            succeeded = True
            yield entry, result
        elif entry.in_folder:
            log.warning("%s Skipping it.", failure := result)
        else:
            raise result
    if failure and not succeeded:
        raise UserError(f"None of the inputs can be read. {failure}")


def in_batches[R](
    views: Iterable[tuple[R, np.ndarray]], size: int, device: torch.device
) -> Iterator[tuple[Sequence[R], torch.Tensor]]:
    """Group (tag, uint8 image) pairs into tags and tensors (N, 3, H, W) on `device`, with a progress bar."""
    for chunk in itertools.batched(tqdm(views, unit="image", leave=False, delay=2, disable=None), size):
        tags, images = zip(*chunk, strict=True)
        yield tags, torch.from_numpy(np.stack(images)).to(device).permute(0, 3, 1, 2)
