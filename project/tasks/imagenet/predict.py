"""Classifying images, and writing the answers."""

from collections.abc import Iterable
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from project.data.formats.tables import write_table
from project.data.framing import Framing
from project.data.inputs import find_inputs, in_batches, read_inputs
from project.files import write_json_lines
from project.tasks.imagenet.network import Classifier
from project.tasks.imagenet.wordnet import readable

# `path`, the best class's `label`, `name` and `probability`, and `top`: those three for each of the best classes.
# A multi-label model adds `labels`: all classes that are above their thresholds.
Prediction = dict[str, Any]


def ranking(logits: torch.Tensor, top: int, binary: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The best classes (N, top), and their probabilities."""
    ranked = logits.topk(min(top, logits.shape[1])).indices
    return ranked, (logits.sigmoid() if binary else logits.softmax(1)).gather(1, ranked)


def predictions(
    paths: Iterable[str],
    ranked: torch.Tensor,
    probabilities: torch.Tensor,
    classes: list[str],
    present: torch.Tensor | None = None,
) -> list[Prediction]:
    results = []
    for path, indices, shares in zip(paths, ranked.tolist(), probabilities.tolist(), strict=True):
        top = [
            {"label": classes[index], "name": readable(classes[index]), "probability": round(share, 6)}
            for index, share in zip(indices, shares, strict=True)
        ]
        results.append({"path": path, **top[0], "top": top})
    for result, flags in zip(results, () if present is None else present.tolist(), strict=False):
        result["labels"] = list(compress(classes, flags))
    return results


def thresholds(facts: dict[str, Any]) -> torch.Tensor:
    return torch.tensor(facts.get("thresholds") or [0.5] * len(facts["classes"]))


def classify(
    net: Classifier, facts: dict[str, Any], inputs: Any, top: int, binary: bool, batch_size: int
) -> list[Prediction]:
    views = read_inputs(find_inputs(inputs), Framing.of(facts).view, facts["exif"])
    results = []
    for entries, images in in_batches(views, batch_size, net.normalise.mean.device):
        logits = net(images)
        present = logits.sigmoid() > thresholds(facts).to(logits.device) if facts.get("multi_label") else None
        paths = (entry.name for entry in entries)
        results += predictions(paths, *ranking(logits, top, binary), facts["classes"], present)
    return results


def write_predictions(path: Path, results: list[Prediction]) -> None:
    if path.suffix.lower() == ".jsonl":
        write_json_lines(path, results)
        return

    def flat(result: Prediction) -> dict[str, Any]:
        rest = {
            f"{key}_{rank}": value for rank, entry in enumerate(result["top"][1:], 2) for key, value in entry.items()
        }
        cells = {
            key: "|".join(value) if isinstance(value, list) else value for key, value in result.items() if key != "top"
        }
        return cells | rest

    write_table(path, list(flat(results[0])), (list(flat(result).values()) for result in results))
