"""Batch norm over the batches of all ranks, in a form that compiles into one graph and also runs on CPUs."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from project.engine.distributed import all_reduce_sum, world_size


class SyncBatchNorm(_BatchNorm):
    """Stands in for `original` during distributed training, and shares its parameters and statistics.

    torch's own exchanges batch sizes and reads them on the host in every layer. Here all ranks have equal batches.
    """

    def __init__(self, original: _BatchNorm) -> None:
        super().__init__(original.num_features, original.eps, original.momentum, False, False)
        self.affine, self.track_running_stats = original.affine, original.track_running_stats
        self.activation = [original.drop, original.act] if isinstance(original, BatchNormAct2d) else []
        self._original = [original]  # in a list, so that it is not a child
        _share(original, self)

    def revert(self) -> _BatchNorm:
        _share(self, self._original[0])
        return self._original[0]

    def forward(self, inputs: Tensor) -> Tensor:
        if self.training and world_size() > 1:
            outputs = self._normalise_across_ranks(inputs)
        else:
            outputs = super().forward(inputs)
        for layer in self.activation:
            outputs = layer(outputs)
        return outputs

    def _check_input_dim(self, inputs: Tensor) -> None:
        """Any number of axes may follow the channels."""

    def _normalise_across_ranks(self, inputs: Tensor) -> Tensor:
        ranks, exact = world_size(), _at_least_float32(inputs.detach())
        variance, mean = torch.var_mean(exact, _other_axes(inputs), correction=0)
        # In float64, because the variance is a difference of squares, which cancel where the mean is large.
        moments = all_reduce_sum(torch.stack([mean.double(), variance + mean.double() ** 2])) / ranks
        mean, variance = moments[0].to(exact.dtype), (moments[1] - moments[0] ** 2).clamp(min=0).to(exact.dtype)
        count = ranks * inputs.numel() // self.num_features
        if self.running_mean is not None and self.running_var is not None and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            momentum: Any = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean.add_(momentum * (mean - self.running_mean))
            self.running_var.add_(momentum * (variance * count / (count - 1) - self.running_var))
        weight, bias = (self.weight, self.bias) if self.affine else (torch.ones_like(mean), torch.zeros_like(mean))
        return _Normalise.apply(inputs, weight, bias, mean, variance, self.eps, count)


class _Normalise(torch.autograd.Function):
    """Batch norm by statistics of `count` values on all ranks. Only the input is kept for the backward pass."""

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        count: int,
    ) -> Tensor:
        context.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt())
        context.count = count
        return F.batch_norm(inputs, mean, variance, weight.to(mean.dtype), bias.to(mean.dtype), eps=eps)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inputs, weight, mean, inverse_std = context.saved_tensors
        axes, shape = _other_axes(inputs), (-1, *[1] * (inputs.ndim - 2))
        gradient, normalised = _at_least_float32(gradient), (inputs - mean.view(shape)) * inverse_std.view(shape)
        weight_gradient, bias_gradient = (gradient * normalised).sum(axes), gradient.sum(axes)
        means = all_reduce_sum(torch.stack([weight_gradient, bias_gradient])) / context.count
        centred = gradient - normalised * means[0].view(shape) - means[1].view(shape)
        input_gradient = (centred * (weight * inverse_std).view(shape)).to(inputs.dtype)
        return input_gradient, weight_gradient, bias_gradient, None, None, None, None


def synchronise_norms(module: nn.Module) -> nn.Module:
    """Replace the batch norm layers in `module`."""
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, _BatchNorm) and not isinstance(child, SyncBatchNorm):
                setattr(parent, name, SyncBatchNorm(child))
    return module


def revert_norms(module: nn.Module) -> nn.Module:
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, SyncBatchNorm):
                setattr(parent, name, child.revert())
    return module


def _share(source: nn.Module, target: nn.Module) -> None:
    for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
        setattr(target, name, getattr(source, name))
    for name, child in source.named_children():
        target.add_module(name, child)
    target.training = source.training


def _other_axes(inputs: Tensor) -> list[int]:
    return [0, *range(2, inputs.ndim)]


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))
