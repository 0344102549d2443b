"""What the tasks that turn images into embeddings share: `embed`, and the lists that `project.predict` writes."""

import itertools
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt

from project.data.formats import video
from project.data.inputs import Input, find_inputs, in_batches, read_inputs
from project.data.scan import IMAGE_ENDINGS, VIDEO_ENDINGS, is_video
from project.data.threads import stream_map
from project.engine.arguments import Fraction, validated
from project.engine.embeddings import NEAR_DUPLICATE, Embeddings
from project.engine.task import Task
from project.errors import MissingExtra, UserError
from project.files import refuse_existing

log = logging.getLogger(__name__)

Origin = tuple[str, float]  # a path, and a time in it


class EmbeddingTask(Task):
    def plain_view(self, image: np.ndarray) -> np.ndarray:
        """The network's input for one uint8 image (H, W, 3)."""
        raise NotImplementedError

    def features(self, images: torch.Tensor) -> torch.Tensor:
        """The backbone's pooled features (N, D) of images (N, 3, H, W)."""
        raise NotImplementedError

    @validated
    def embed(
        self, inputs: Any, *, frame_interval: NonNegativeFloat | None = None, batch_size: PositiveInt = 64
    ) -> Embeddings:
        """Embed images, videos and folders of them. A video gives a frame every `frame_interval` seconds."""
        origins: list[Origin] = []
        embeddings = []
        with self.predicting():
            interval = self.facts.get("frame_interval", 0.5) if frame_interval is None else frame_interval
            for tags, images in in_batches(self._views(inputs, interval), batch_size, self.device):
                origins += tags
                embeddings.append(self.features(images).float().cpu())
        if not origins:
            raise UserError("None of the inputs can be read.")
        paths, times = zip(*origins, strict=True)
        return Embeddings(np.array(paths), np.array(times), torch.cat(embeddings).numpy())

    def predict_to(
        self,
        inputs: list[str],
        output: Path,
        *,
        neighbours: Path | None = None,
        neighbour_count: PositiveInt = 5,
        duplicates: Path | None = None,
        min_similarity: Fraction = NEAR_DUPLICATE,
        **options: Any,
    ) -> None:
        """neighbours: with an .npz output, also list each image's nearest neighbours in this CSV file
        neighbour_count: how many to list
        duplicates: with an .npz output, also list groups of near-duplicates in this CSV file
        min_similarity: the cosine similarity from which two images are near-duplicates
        """
        if output.suffix.lower() != ".npz":
            if neighbours or duplicates:
                raise UserError("--neighbours and --duplicates go with embeddings. Let --output end in .npz.")
            self.write_predictions(inputs, output, **options)
            return
        for path in filter(None, (neighbours, duplicates)):
            refuse_existing(path)
        options.pop("top", None)
        found = self.embed(inputs, **options)
        found.save(output)
        found.write_lists(neighbours, duplicates, neighbour_count, min_similarity)

    def write_predictions(self, inputs: list[str], output: Path, **options: Any) -> None:
        """Serve the endings other than `.npz`."""
        raise UserError(f"{output} should end in .npz.")

    def _views(self, inputs: Any, interval: float) -> Iterator[tuple[Origin, np.ndarray]]:
        found = find_inputs(inputs, IMAGE_ENDINGS | VIDEO_ENDINGS)
        for videos, entries in itertools.groupby(found, lambda e: isinstance(e.source, Path) and is_video(e.name)):
            if videos:
                for entry in entries:
                    yield from self._frames(entry, interval)
            else:
                images = read_inputs(entries, self.plain_view, self.facts["exif"])
                yield from (((entry.name, math.nan), image) for entry, image in images)

    def _frames(self, entry: Input, interval: float) -> Iterator[tuple[Origin, np.ndarray]]:
        picks = video.Ticks(interval)
        picked = (frame for frame in video.frames(entry.source) if picks(frame[0]))
        try:
            yield from stream_map(lambda frame: ((entry.name, frame[0]), self.plain_view(frame[1]())), picked)
        except UserError as error:
            if not entry.in_folder or isinstance(error, MissingExtra):
                raise
            log.warning("%s Skipping it, or what is left of it.", error)
