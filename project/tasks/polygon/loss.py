"""The losses: cross-entropy on tokens, and binary cross-entropy on links after Sinkhorn's normalisation."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# A step moves a potential by at most log 2N, so this many keep every scaling factor well within float32.
_STEPS_PER_KERNEL = 5
_LOWEST_LOG = -100.0


def sinkhorn(scores: Tensor, dustbin: Tensor, steps: int) -> Tensor:
    """The log transport plan (B, N + 1, N + 1) of scores (B, N, N) bordered by `dustbin`.

    After the first step, which is in the log domain, steps only scale a kernel's rows and columns. The scales are
    absorbed into a new kernel before they can overflow, so scores of any size are safe.
    """
    batch, count, _ = scores.shape
    costs = torch.cat([scores, dustbin.expand(batch, count, 1)], 2)
    costs = torch.cat([costs, dustbin.expand(batch, 1, count + 1)], 1)
    marginal = torch.cat([scores.new_full((count,), 0.5 / count), scores.new_full((1,), 0.5)])
    rows, columns = marginal[:, None], marginal[None]
    plan = costs.log_softmax(2) + rows.log()
    plan = plan.log_softmax(1) + columns.log()
    for done in range(1, steps, _STEPS_PER_KERNEL):
        kernel, v = plan.exp(), torch.ones_like(columns)
        for _ in range(min(_STEPS_PER_KERNEL, steps - done)):
            # Products and sums, because a GPU may run a float32 matrix product at lower precision.
            u = rows / (kernel * v).sum(2, keepdim=True)
            v = columns / (kernel * u).sum(1, keepdim=True)
        plan = plan + u.log() + v.log()
    return plan + math.log(2 * count)


def link_loss(plan: Tensor, successors: Tensor) -> Tensor:
    """Binary cross-entropy between the row softmax of the plan's N x N block and the true successors (B, N)."""
    linked = plan[:, :-1, :-1].log_softmax(2)
    rest = -linked.expm1()
    unlinked = torch.where(rest <= 0, _LOWEST_LOG, rest.clamp(min=1e-12).log())
    true = successors[..., None] == torch.arange(successors.shape[1], device=successors.device)
    return -torch.where(true, linked.clamp(min=_LOWEST_LOG), unlinked).mean()


def token_loss(logits: Tensor, targets: Tensor, pad: int) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), ignore_index=pad)
