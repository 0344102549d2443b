"""Scores of a representation: weighted nearest neighbours, the loss on fixed views, and the spread of embeddings."""

from collections.abc import Callable, Iterable

import torch
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from project.tasks.simclr.loss import nt_xent, unit

KNN_TEMPERATURE = 0.1
_QUERIES_AT_ONCE = 4096
_VOTES_AT_ONCE = 2**22


class Neighbours:
    """The `k` most similar bank entries of each query. The bank streams past, so its size costs no memory."""

    def __init__(self, queries: torch.Tensor, k: int) -> None:
        self.queries, self.k = unit(queries), k
        self.similarity = self.queries.new_empty(len(queries), 0)
        self.labels = torch.empty_like(self.similarity, dtype=torch.long)

    def add(self, features: torch.Tensor, labels: torch.Tensor) -> None:
        bank = unit(features)
        nearest = [(part @ bank.T).topk(min(self.k, len(bank))) for part in self.queries.split(_QUERIES_AT_ONCE)]
        self.merge([(torch.cat([n.values for n in nearest]), labels[torch.cat([n.indices for n in nearest])])])

    def merge(self, found: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Take in the (similarity, labels) that were found in other parts of the bank."""
        for similarity, labels in found:
            similarity = torch.cat([self.similarity, similarity.to(self.similarity)], 1)
            self.similarity, kept = similarity.topk(min(self.k, similarity.shape[1]))
            self.labels = torch.cat([self.labels, labels.to(self.labels)], 1).gather(1, kept)

    def vote(self, temperature: float = KNN_TEMPERATURE) -> torch.Tensor:
        """Each query's class, by votes of weight exp(cosine / temperature). A tie goes to the lower class."""
        classes, winners = int(self.labels.max()) + 1, []
        step = max(1, _VOTES_AT_ONCE // classes)
        for similarity, labels in zip(self.similarity.split(step), self.labels.split(step), strict=True):
            votes = similarity.new_zeros(len(labels), classes)
            winners += votes.scatter_add_(1, labels, ((similarity - 1) / temperature).exp()).argmax(1).tolist()
        return self.labels.new_tensor(winners)


class KNNAccuracy(Metric):
    """The share of embeddings (N, D) whose `k` nearest neighbours vote for their label (N,).

    `search` finds the neighbours of all embeddings in a bank. Without it, they are looked for among each other.
    """

    higher_is_better, full_state_update = True, False

    embeddings: list[torch.Tensor]
    labels: list[torch.Tensor]

    def __init__(self, k: int = 200, search: Callable[[torch.Tensor], Neighbours] | None = None) -> None:
        super().__init__()
        self.k, self.search = k, search
        self.add_state("embeddings", [], "cat")
        self.add_state("labels", [], "cat")

    def update(self, preds: torch.Tensor, target: torch.Tensor) -> None:
        self.embeddings.append(preds)
        self.labels.append(target)

    def compute(self) -> torch.Tensor:
        embeddings, labels = dim_zero_cat(self.embeddings), dim_zero_cat(self.labels)
        if self.search:
            neighbours = self.search(embeddings)
        elif len(labels) < 2:
            return torch.tensor(torch.nan)
        else:
            neighbours = Neighbours(embeddings, self.k + 1)
            for part in zip(embeddings.split(_QUERIES_AT_ONCE), labels.split(_QUERIES_AT_ONCE), strict=True):
                neighbours.add(*part)
            # Each embedding's nearest is itself.
            neighbours.similarity, neighbours.labels = neighbours.similarity[:, 1:], neighbours.labels[:, 1:]
        return (neighbours.vote().cpu() == labels.cpu()).double().mean()


def held_out_loss(projections: torch.Tensor, batch_size: int, temperature: float) -> float:
    """NT-Xent over pairs (N, 2, D), in fixed, shuffled groups of about `batch_size`, whatever computed them."""
    order = torch.randperm(len(projections), generator=torch.Generator().manual_seed(0))
    total = 0.0
    for group in order.tensor_split(max(1, len(order) // batch_size)):
        views = unit(projections[group].transpose(0, 1).flatten(0, 1))
        total += len(group) * nt_xent(views, views, 0, temperature).item()
    return total / len(order)


def spread(features: torch.Tensor) -> float:
    """The RMS distance of unit embeddings from their mean: 0 when all are the same, and at most 1."""
    return unit(features).var(0, correction=0).sum().sqrt().item()
