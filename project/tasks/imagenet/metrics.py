"""Accuracy, from each image's ranked classes (N, k) and its label (N,)."""

import torch


def accuracy(ranked: torch.Tensor, labels: torch.Tensor, k: int) -> float:
    """The share of labels among the first `k`. With fewer classes than that, every label is."""
    return (ranked[:, :k] == labels[:, None]).any(1).double().mean().item()


def per_class(ranked: torch.Tensor, labels: torch.Tensor, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each class's count of images, and its top-1 accuracy: NaN where there are none."""
    counts = labels.bincount(minlength=classes)
    return counts, labels[ranked[:, 0] == labels].bincount(minlength=classes).double() / counts


def confusion(ranked: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The classes that occur, and how often each of them (rows) was taken for each (columns)."""
    present, places = torch.stack([labels, ranked[:, 0]]).unique(return_inverse=True)
    count = len(present)
    return present, (places[0] * count + places[1]).bincount(minlength=count**2).view(count, count)
