"""Scores of a classifier."""

import torch
from torchmetrics.classification import MulticlassStatScores
from torchmetrics.functional.classification import binary_auroc, multiclass_confusion_matrix


class Accuracy(MulticlassStatScores):
    """Top-k accuracy. torchmetrics' own divides in float32, where 9 of 10 is not 0.9."""

    higher_is_better = True

    def __init__(self, classes: int, top_k: int = 1) -> None:
        super().__init__(classes, min(top_k, classes), "micro", validate_args=False)

    def compute(self) -> torch.Tensor:
        hits, _, _, _, count = super().compute().cpu().double()
        return hits / count


def per_class(predicted: torch.Tensor, labels: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's count of images, and its top-1 accuracy: NaN where there are none.

    torchmetrics would count these in a matrix of classes x classes.
    """
    counts = labels.bincount(minlength=classes)
    return counts, labels[predicted == labels].bincount(minlength=classes).double() / counts


def macro_f1(predicted: torch.Tensor, labels: torch.Tensor, classes: int) -> float:
    """The mean over the classes that are true or predicted somewhere."""
    hits = labels[predicted == labels].bincount(minlength=classes).double()
    return (2 * hits / (labels.bincount(minlength=classes) + predicted.bincount(minlength=classes))).nanmean().item()


def macro_auc(probabilities: torch.Tensor, hot: torch.Tensor) -> dict[str, float]:
    """The mean area under the ROC curve of each class against the rest, unless no class has both sides."""
    columns = zip(probabilities.T, hot.T.long(), strict=True)
    areas = [binary_auroc(p, y, validate_args=False).item() for p, y in columns if y.any() and not y.all()]
    return {"auc": sum(areas) / len(areas)} if areas else {}


def confusion(predicted: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The classes that occur, and how often each of them (rows) was taken for each (columns)."""
    present, (truth, guess) = torch.stack([labels, predicted]).unique(return_inverse=True)
    count = len(present)
    return present, multiclass_confusion_matrix(guess, truth, max(count, 2))[:count, :count]
