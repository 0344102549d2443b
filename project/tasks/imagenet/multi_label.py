"""Scores and thresholds for images that have any number of classes. Arrays are (N, classes)."""

import torch
from torchmetrics.functional.classification import binary_average_precision

from project.engine.intervals import Interval

_FEWEST_POSITIVES = 5  # with fewer, a class's best threshold is noise, and it keeps 0.5
_RESAMPLES, _MAX_RESAMPLED = 200, 200_000


def average_precisions(probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each class's average precision, or NaN where it has no positives."""
    columns = zip(probabilities.T, labels.T.long(), strict=True)
    return torch.tensor(
        [binary_average_precision(p, y, validate_args=False).item() if y.any() else torch.nan for p, y in columns]
    ).double()


def f1_scores(predicted: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each class's F1, or NaN where it is neither true nor predicted."""
    return 2 * (predicted & labels).sum(0).double() / (predicted.sum(0) + labels.sum(0))


def best_thresholds(probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Each class's threshold of highest F1, halfway between two of its probabilities."""
    if not len(labels):
        return torch.full(labels.shape[1:], 0.5)
    ordered, order = probabilities.sort(0, descending=True)
    following = torch.cat([ordered[1:], torch.zeros_like(ordered[:1])])
    f1 = 2 * labels.gather(0, order).cumsum(0) / (torch.arange(1, len(labels) + 1)[:, None] + labels.sum(0))
    best = f1.masked_fill(ordered == following, -1).argmax(0, keepdim=True)
    return torch.where(labels.sum(0) < _FEWEST_POSITIVES, 0.5, ((ordered + following) / 2).gather(0, best)[0])


def cross_fitted(probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Predictions for the images that chose the thresholds: each fifth is judged by those that the rest choose."""
    predicted, folds = torch.zeros_like(labels), torch.arange(len(labels)) % 5
    for held in (folds == fold for fold in range(5)):
        predicted[held] = probabilities[held] > best_thresholds(probabilities[~held], labels[~held])
    return predicted


def scores(probabilities: torch.Tensor, predicted: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    shares = labels.double().mean(0)
    return {
        "map": average_precisions(probabilities, labels).nanmean().item(),
        "chance_map": shares[shares > 0].mean().item(),
        "macro_f1": f1_scores(predicted, labels).nanmean().item(),
        "micro_f1": f1_scores(predicted.flatten(), labels.flatten()).item(),
    }


def map_interval(probabilities: torch.Tensor, labels: torch.Tensor) -> Interval | None:
    """By resampling the images, for a set that is small enough to need it."""
    if labels.numel() > _MAX_RESAMPLED or labels.shape[1] > 100:
        return None
    draws = torch.randint(len(labels), (_RESAMPLES, len(labels)), generator=torch.Generator().manual_seed(0))
    means = torch.stack([average_precisions(probabilities[rows], labels[rows]).nanmean() for rows in draws])
    low, high = means.nanquantile(means.new_tensor([0.025, 0.975])).tolist()
    return low, high
