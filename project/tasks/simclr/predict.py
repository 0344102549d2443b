"""Embedding images and videos."""

import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from project.data.formats import video
from project.data.inputs import Input, find_inputs, in_batches, read_inputs
from project.data.scan import IMAGE_ENDINGS, VIDEO_ENDINGS
from project.data.threads import stream_map
from project.data.windows import centre_view
from project.errors import MissingExtra, UserError
from project.files import PathLike, write_arrays
from project.tasks.simclr.network import Encoder
from project.tasks.simclr.recordings import is_video

log = logging.getLogger(__name__)

Origin = tuple[str, float]  # a path, and a time in it


class Embeddings(NamedTuple):
    """One row per image or video frame, in the order given."""

    paths: np.ndarray  # str (N,)
    times: np.ndarray  # seconds into the video, or NaN for an image (N,)
    embeddings: np.ndarray  # the backbone's pooled features, float32 (N, D)

    def save(self, path: PathLike) -> None:
        write_arrays(path, self._asdict())


def embed(
    net: Encoder, facts: dict[str, Any], inputs: Any, frame_interval: float | None, batch_size: int
) -> Embeddings:
    interval = facts["frame_interval"] if frame_interval is None else frame_interval

    def view(image: np.ndarray) -> np.ndarray:
        return centre_view(image, facts["image_size"], frame=facts["frame"])

    def frames(entry: Input) -> Iterator[tuple[Origin, np.ndarray]]:
        picks = video.Ticks(interval)
        picked = (frame for frame in video.frames(entry.source) if picks(frame[0]))
        try:
            yield from stream_map(lambda frame: ((entry.name, frame[0]), view(frame[1]())), picked)
        except UserError as error:
            if not entry.in_folder or isinstance(error, MissingExtra):
                raise
            log.warning("%s Skipping it, or what is left of it.", error)

    def samples() -> Iterator[tuple[Origin, np.ndarray]]:
        found = find_inputs(inputs, IMAGE_ENDINGS | VIDEO_ENDINGS)
        for videos, entries in itertools.groupby(found, lambda e: isinstance(e.source, Path) and is_video(e.name)):
            if videos:
                yield from itertools.chain.from_iterable(map(frames, entries))
            else:
                yield from (((e.name, math.nan), image) for e, image in read_inputs(entries, view, facts["exif"]))

    origins: list[Origin] = []
    embeddings = []
    for tags, images in in_batches(samples(), batch_size, net.normalise.mean.device):
        origins += tags
        embeddings.append(net(images).float().cpu())
    if not origins:
        raise UserError("None of the inputs can be read.")
    paths, times = zip(*origins, strict=True)
    return Embeddings(np.array(paths), np.array(times), torch.cat(embeddings).numpy())
