"""What was found for each expression of a split: as scores, as records and as a picture."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from project.data import pictures
from project.engine.scoring import Rows
from project.tasks.grounding.drawing import GREEN, RED, outlined
from project.tasks.grounding.metrics import breakdown, detections, fixed_box_precision, paired_iou, precisions
from project.tasks.grounding.predict import Match
from project.tasks.grounding.samples import ValidationSamples
from project.tasks.grounding.transforms.letterbox import Letterbox

_TILES, _COLUMNS, _SIDE = 12, 4, 256


def result_rows(
    found: list[np.ndarray],
    truth: list[np.ndarray],
    phrases: list[list[str]],
    letterboxes: list[Letterbox],
    with_shuffled: bool = False,
) -> Rows:
    """What scoring needs, from each image's found boxes (P, 5), true boxes (P, 4) and phrases.

    `with_shuffled`, each found box is followed by that of a random phrase.
    """
    rows: Rows = {}
    if with_shuffled:
        rows["shuffled_iou"] = [paired_iou(boxes[1::2, :4], true) for boxes, true in zip(found, truth, strict=True)]
        found = [boxes[::2] for boxes in found]
    return rows | {
        "found": found,
        "iou": [paired_iou(boxes[:, :4], true) for boxes, true in zip(found, truth, strict=True)],
        "shares": [true / (2 * (fit.width, fit.height)) for true, fit in zip(truth, letterboxes, strict=True)],
        "words": [np.array([len(phrase.split()) for phrase in texts]) for texts in phrases],
        "preds": list(map(detections, found)),
        "target": list(map(detections, truth)),
    }


def baselines_and_groups(rows: Rows) -> tuple[dict[str, float], dict[str, float]]:
    """Pr@0.5 of the trivial methods, and of the model by box size and phrase length."""
    ious, boxes, words = (np.concatenate(rows[name]) for name in ("iou", "shares", "words"))
    baselines = (
        {"shuffled_pr50": precisions(np.concatenate(rows["shuffled_iou"]))["pr50"]} if "shuffled_iou" in rows else {}
    )
    return baselines | {"fixed_box_pr50": fixed_box_precision(boxes)}, breakdown(ious > 0.5, boxes, words)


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
            truth = {"truth": split.boxes[index].round(2).tolist(), "iou": self.ious[index].round(6)}
            yield match.record() | truth | ({"phrase_by_rule": True} if split.by_rule[index] else {})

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
