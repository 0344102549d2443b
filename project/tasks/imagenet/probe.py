"""Fitting a classifier's last layer to the frozen features of its training images, by logistic regression."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from project.data import seeding
from project.engine.distributed import from_all_ranks
from project.engine.features import cached_features, images_key
from project.tasks.imagenet.loss import classification_loss, targets
from project.tasks.imagenet.network import Classifier, head_layers
from project.tasks.imagenet.samples import Views

log = logging.getLogger(__name__)

_PENALTY = 20.0  # on half the squared weights, against the loss summed over the images
_MAX_IMAGES, _MAX_LOGITS = 50_000, 10**8  # beyond either, a sample of the images is used
_FOLDS, _ENOUGH_HELD_OUT = 5, 500
_LEAST_LR_SCALE = 0.05


def fit_head(
    net: Classifier, samples: Views, binary: bool, class_weights: torch.Tensor | None, full_lr_error: float | None
) -> float:
    """Fit `net`'s last layers, and return the factor on the learning rate of the fine-tuning that follows."""
    layers = list(head_layers(net.backbone).values())
    for parameter in (parameter for layer in layers for parameter in layer.parameters()):
        nn.init.zeros_(parameter)  # so that the cache's key does not depend on a random head
    classes = len(layers[0].weight)
    kept = np.sort(seeding.generator(0, "probe").permutation(len(samples))[: min(_MAX_IMAGES, _MAX_LOGITS // classes)])
    samples = replace(samples, rows=samples.rows[kept], labels=samples.labels[kept])
    pack, device = samples.crops.pack, net.normalise.mean.device
    key = images_key(pack.fingerprints(samples.rows).digest), samples.framing.facts, int(pack.starts[-1])
    (features,) = cached_features(
        nn.ModuleList([net.normalise, net.backbone]),
        lambda batch: torch.stack(net.head_inputs(net.backbone, batch["image"]), 1),
        samples,
        key,
    )
    soft = targets(torch.from_numpy(samples.labels).to(device), torch.ones((), device=device), classes, 0.0)
    for number, layer in enumerate(layers):
        inputs = torch.from_numpy(features[:, number].astype(np.float32)).to(device)
        fitted = logistic_regression(inputs, soft, binary, class_weights, layer.bias is not None)
        for parameter, values in zip(
            layer.parameters(), from_all_ranks([part.cpu() for part in fitted])[0], strict=False
        ):
            parameter.data.copy_(values.view(parameter.shape))
    net.final.load_state_dict(net.backbone.state_dict())
    if full_lr_error is None:
        return 1.0
    error = cross_validated_error(inputs, soft, binary, class_weights, samples.labels.ndim == 2)
    return _lr_scale(from_all_ranks(error)[0], full_lr_error)


def cross_validated_error(
    features: torch.Tensor, soft: torch.Tensor, binary: bool, class_weights: torch.Tensor | None, multi_label: bool
) -> float:
    """The share of each class's images that a head fitted to the other folds gets wrong, as a mean over classes."""
    classes = soft.argmax(1)
    folds, wrong = classes.argsort(stable=True).argsort() % _FOLDS, torch.full_like(soft[:, 0], torch.nan)
    for fold in range(min(_FOLDS, len(soft)) if len(soft) > 1 else 0):
        held = folds == fold
        weight, bias = logistic_regression(features[~held], soft[~held], binary, class_weights)
        logits, wanted = features[held] @ weight.T + bias, soft[held]
        wrong[held] = (((logits > 0) != wanted).any(1) if multi_label else logits.argmax(1) != classes[held]).float()
        if (folds <= fold).sum() >= _ENOUGH_HELD_OUT:
            break
    by_class = torch.stack([wrong[classes == number].nanmean() for number in classes.unique()])
    return by_class.nanmean().nan_to_num(1.0).item()


def _lr_scale(error: float, full_lr_error: float) -> float:
    """Adam moves weights at full speed even when little is left to learn, which wears down a good fitted head."""
    scale = min(max(error / full_lr_error, _LEAST_LR_SCALE), 1.0)
    if scale < 1:
        log.info(
            f"The fitted head gets {error:.1%} wrong in cross-validation, so fine-tuning uses {scale:.0%} of "
            "the learning rate. To use all of it, set model.full_lr_error=null."
        )
    return scale


def logistic_regression(
    features: torch.Tensor, soft: torch.Tensor, binary: bool, class_weights: torch.Tensor | None, has_bias: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """The weight (classes, D) and bias (classes,). The penalty applies to features of unit spread."""
    mean = features.mean(0) * has_bias
    scale = (features - mean).square().mean().sqrt().clamp(min=1e-12)
    inputs, (count, classes) = (features - mean) / scale, soft.shape
    weight, bias = inputs.new_zeros(classes, inputs.shape[1]).requires_grad_(), inputs.new_zeros(classes)
    parameters = [weight, bias.requires_grad_()] if has_bias else [weight]
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = classification_loss(inputs @ weight.T + bias, soft, binary, class_weights) * (classes if binary else 1)
        loss = loss + _PENALTY / count * weight.square().sum() / 2
        loss.backward()
        return loss

    optimizer.step(objective)
    weight = weight.detach() / scale
    return weight, bias.detach() - weight @ mean
