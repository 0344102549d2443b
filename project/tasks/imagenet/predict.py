"""Classifying images, and writing the answers."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from project.data.formats.tables import write_table
from project.data.inputs import find_inputs, in_batches, read_inputs
from project.data.windows import centre_view
from project.files import write_json_lines
from project.tasks.imagenet.network import Classifier
from project.tasks.imagenet.wordnet import readable

# `path`, the best class's `label`, `name` and `probability`, and `top`: those three for each of the best classes.
Prediction = dict[str, Any]


def ranking(logits: torch.Tensor, top: int, binary: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The best classes (N, top), and their probabilities."""
    ranked = logits.topk(min(top, logits.shape[1])).indices
    return ranked, (logits.sigmoid() if binary else logits.softmax(1)).gather(1, ranked)


def predictions(
    paths: Iterable[str], ranked: torch.Tensor, probabilities: torch.Tensor, classes: list[str]
) -> list[Prediction]:
    results = []
    for path, indices, shares in zip(paths, ranked.tolist(), probabilities.tolist(), strict=True):
        top = [
            {"label": classes[index], "name": readable(classes[index]), "probability": round(share, 6)}
            for index, share in zip(indices, shares, strict=True)
        ]
        results.append({"path": path, **top[0], "top": top})
    return results


def classify(
    net: Classifier, facts: dict[str, Any], inputs: Any, top: int, binary: bool, batch_size: int
) -> list[Prediction]:
    views = read_inputs(find_inputs(inputs), lambda image: centre_view(image, *facts["sizes"]), facts["exif"])
    results = []
    for entries, images in in_batches(views, batch_size, net.normalise.mean.device):
        results += predictions((entry.name for entry in entries), *ranking(net(images), top, binary), facts["classes"])
    return results


def write_predictions(path: Path, results: list[Prediction]) -> None:
    if path.suffix.lower() == ".jsonl":
        write_json_lines(path, results)
        return

    def flat(result: Prediction) -> dict[str, Any]:
        rest = {
            f"{key}_{rank}": value for rank, entry in enumerate(result["top"][1:], 2) for key, value in entry.items()
        }
        return {key: value for key, value in result.items() if key != "top"} | rest

    write_table(path, list(flat(results[0])), (list(flat(result).values()) for result in results))
