"""What an evaluation leaves for people: tables per class and per image, and a picture."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from project.data import pictures
from project.data.formats.tables import write_table
from project.engine.datamodule import DataModule
from project.engine.scoring import Rows
from project.tasks.imagenet.metrics import confusion, per_class
from project.tasks.imagenet.multi_label import average_precisions, f1_scores
from project.tasks.imagenet.predict import predictions, thresholds, write_predictions
from project.tasks.imagenet.wordnet import readable

_MAX_CONFUSION_CLASSES = 2000  # classes in confusion.csv, which grows with their square
_SHOWN_CLASSES, _CELL = 12, 44


def write_reports(rows: Rows, data: DataModule, classes: list[str], folder: Path) -> None:
    ranked, labels = rows["ranked"], rows["label"]
    counts, shares = per_class(ranked[:, 0], labels, len(classes))
    lines = zip(classes, map(readable, classes), counts.tolist(), shares.tolist(), strict=True)
    write_table(folder / "per_class.csv", ["label", "name", "images", "top1"], (line for line in lines if line[2]))
    if len(torch.cat([labels, ranked[:, 0]]).unique()) <= _MAX_CONFUSION_CLASSES:
        present, matrix = confusion(ranked[:, 0], labels)
        names = [classes[index] for index in present.tolist()]
        lines = ([name, *line] for name, line in zip(names, matrix.tolist(), strict=True))  # type: ignore[assignment]
        write_table(folder / "confusion.csv", ["truth \\ predicted", *names], lines)
    found = predictions(map(data.validation.path, rows["index"].tolist()), ranked, rows["probability"], classes)
    truths = ({"truth": classes[label]} for label in labels.tolist())
    write_predictions(folder / "predictions.csv", [entry | truth for entry, truth in zip(found, truths, strict=True)])


def write_multi_label_reports(rows: Rows, data: DataModule, facts: dict[str, Any], folder: Path) -> None:
    classes, labels = facts["classes"], rows["label"]
    columns = labels.sum(0), average_precisions(rows["probabilities"], labels), f1_scores(rows["present"], labels)
    lines = zip(
        classes, map(readable, classes), *(part.tolist() for part in (*columns, thresholds(facts))), strict=True
    )
    header = ["label", "name", "images", "average_precision", "f1", "threshold"]
    write_table(folder / "per_class.csv", header, (line for line in lines if line[2]))
    paths = map(data.validation.path, rows["index"].tolist())
    found = predictions(paths, rows["ranked"], rows["probability"], classes, rows["present"])
    truths = ({"truth": list(compress(classes, flags))} for flags in labels.tolist())
    write_predictions(folder / "predictions.csv", [entry | truth for entry, truth in zip(found, truths, strict=True)])


def panel(rows: Rows, data: DataModule, classes: list[str]) -> np.ndarray:
    """The confusion among the classes with most errors, and the images with the highest loss."""
    ranked, labels = rows["ranked"], rows["label"]
    worst = rows["loss"].argsort(descending=True)[:12]
    images = pictures.from_tensor(data.fetch(data.validation, rows["index"][worst].numpy())["image"])

    def captions(index: int) -> tuple[str, str]:
        if labels.ndim == 2:
            truth, taken = (", ".join(compress(classes, flags[index].tolist())) for flags in (labels, rows["present"]))
            return f"is {truth}", f"found {taken}"
        taken = f"{rows['probability'][index, 0]:.0%} {readable(classes[ranked[index, 0]])}"
        return f"is {readable(classes[labels[index]])}", taken

    shown = zip(images, worst.tolist(), strict=True)
    tiles = [pictures.captioned(pictures.fitted(image), *captions(index)) for image, index in shown]
    errors = pictures.grid([tiles[start : start + 4] for start in range(0, len(tiles), 4)])
    errors = pictures.captioned(errors, "The highest losses")
    return errors if labels.ndim == 2 else pictures.grid([[_matrix(ranked, labels, classes), errors]])


def _matrix(ranked: torch.Tensor, labels: torch.Tensor, classes: list[str]) -> np.ndarray:
    counts, shares = per_class(ranked[:, 0], labels, len(classes))
    missed = torch.where(counts > 0, counts * (1 - shares), -1)
    shown = missed.topk(min(_SHOWN_CLASSES, int((counts > 0).sum()))).indices.sort().values.tolist()

    def cell(text: str, share: float = 0, width: int = _CELL) -> np.ndarray:
        return pictures.label(text, (width, _CELL * 2 // 3), (round(255 - 190 * share), round(255 - 110 * share), 255))

    lines = [[cell("truth \\ predicted", width=130), *(cell(f"#{number}") for number in range(1, len(shown) + 1))]]
    for number, truth in enumerate(shown, 1):
        taken = ranked[labels == truth, 0].bincount(minlength=len(classes))[shown].tolist()
        name = cell(f"#{number} {readable(classes[truth])}", width=130)
        lines.append([name, *(cell(str(count or ""), count / int(counts[truth])) for count in taken)])
    return pictures.grid(lines)
