"""The losses of the four methods. Each is computed in float32, whatever the precision of the step."""

import torch
import torch.nn.functional as F


def unit(projections: torch.Tensor) -> torch.Tensor:
    """Unit vectors, in at least float32."""
    return F.normalize(projections.to(torch.promote_types(projections.dtype, torch.float32)), dim=-1)


def nt_xent(anchors: torch.Tensor, candidates: torch.Tensor, start: int, temperature: float) -> torch.Tensor:
    """The mean loss of the unit vectors `anchors` (2N, D), which hold N first views and then their N second views.

    They are scored against `candidates` (M, D), in which they stand from row `start` on. All others are negatives.
    """
    count = len(anchors)
    with torch.autocast(anchors.device.type, enabled=False):
        logits = anchors @ candidates.T / temperature  # (2N, M)
        rows = torch.arange(count, device=anchors.device)
        itself = torch.arange(len(candidates), device=anchors.device) == (start + rows)[:, None]
        return F.cross_entropy(logits.masked_fill(itself, -torch.inf), start + (rows + count // 2) % count)


def byol_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The mean squared distance of each view's unit prediction from the other view's unit target. Both are (2N, D)."""
    return (unit(predictions) - unit(targets).roll(len(targets) // 2, 0)).square().sum(1).mean()


def balanced_assignments(logits: torch.Tensor, iterations: int = 3) -> torch.Tensor:
    """Log-probabilities (N, K) under which a batch uses all K prototypes about equally, by Sinkhorn-Knopp."""
    for _ in range(iterations):
        logits = logits.log_softmax(0).log_softmax(1)
    return logits


def dino_loss(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """The mean cross-entropy of each of the teacher's views (2, N, K) with the student's other views (V, N, K).

    Both are logits, already balanced and divided by their temperatures.
    """
    wanted, given = teacher.softmax(-1), student.log_softmax(-1)
    all_pairs, same_view = (wanted.sum(0) * given.sum(0)).sum(-1), (wanted * given[:2]).sum((0, -1))
    return (same_view - all_pairs).mean() / (2 * len(student) - 2)


def distillation_loss(
    student: torch.Tensor, teacher: torch.Tensor, queue: torch.Tensor, temperature: float
) -> torch.Tensor:
    """The KL divergence of the student's softmax over `queue` from the teacher's. All are unit vectors."""
    with torch.autocast(student.device.type, enabled=False):
        given, wanted = ((side @ queue.T / temperature).log_softmax(1) for side in (student, teacher))
        return F.kl_div(given, wanted, reduction="batchmean", log_target=True)
