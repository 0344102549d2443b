"""What was found for each expression of a split: as records and as a picture."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from project.data import pictures
from project.engine.scoring import Rows
from project.tasks.grounding.drawing import GREEN, RED, outlined
from project.tasks.grounding.metrics import paired_iou
from project.tasks.grounding.predict import Match
from project.tasks.grounding.samples import ValidationSamples

_TILES, _COLUMNS, _SIDE = 12, 4, 256


class Results:
    """From the rows that `Grounding.measure` gives: the box for each true phrase."""

    def __init__(self, samples: ValidationSamples, rows: Rows) -> None:
        self.fill = samples.fill
        self.split = samples.split.only(
            np.concatenate([samples.expressions[index] for index in rows["index"].tolist()])
        )
        self.found = np.concatenate(rows["found"])  # (N, 5): xyxy in image pixels, and the score
        self.ious = paired_iou(self.found[:, :4], self.split.boxes)

    def records(self) -> Iterator[dict[str, Any]]:
        split = self.split
        for index, row in enumerate(split.rows):
            match = Match.of(split.images.pack.path(row), split.phrases[index], self.found[index, None])
            yield match.record() | {"truth": split.boxes[index].round(2).tolist(), "iou": self.ious[index].round(6)}

    def panel(self) -> np.ndarray:
        """Expressions from the highest IoU to the lowest, with the true box in green and the predicted one in red."""
        split, tiles = self.split, []
        for index in np.argsort(-self.ious)[np.linspace(0, len(split) - 1, min(_TILES, len(split))).astype(int)]:
            letterbox = split.images.letterbox(split.rows[index])
            image = pictures.fitted(letterbox.pad(split.images.image(split.rows[index]), self.fill), _SIDE)
            truth, box = (
                letterbox.to_input(np.stack([split.boxes[index], self.found[index, :4]])) * _SIDE / letterbox.size
            )
            drawn = outlined(image, [(truth, GREEN, ""), (box, RED, "")])
            tiles.append(pictures.captioned(drawn, split.phrases[index], f"IoU {self.ious[index]:.2f}"))
        return pictures.grid([tiles[start : start + _COLUMNS] for start in range(0, len(tiles), _COLUMNS)])
