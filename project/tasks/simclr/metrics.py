"""Scores of a representation: weighted nearest neighbours, the loss on fixed views, and the spread of embeddings."""

from collections.abc import Iterable

import torch

from project.tasks.simclr.loss import nt_xent, unit

KNN_TEMPERATURE = 0.1
_QUERIES_AT_ONCE = 4096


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

    def vote(self, classes: int, temperature: float = KNN_TEMPERATURE) -> torch.Tensor:
        """Each query's class, by votes of weight exp(cosine / temperature)."""
        votes = self.similarity.new_zeros(len(self.queries), classes)
        return votes.scatter_add_(1, self.labels, ((self.similarity - 1) / temperature).exp()).argmax(1)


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
