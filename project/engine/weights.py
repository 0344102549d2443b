"""Loading the tensors that fit, and saying which did not."""

import logging
from collections.abc import Mapping

import torch
from torch import nn

from project.errors import UserError, some

log = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]


def under(tensors: Tensors, prefix: str) -> dict[str, torch.Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_fitting(module: nn.Module, tensors: Tensors, source: object) -> None:
    """Load each tensor whose name and shape fit, and list the rest. Under half fitting means another network."""
    own = module.state_dict()
    fitting = {name: tensor for name, tensor in tensors.items() if name in own and own[name].shape == tensor.shape}
    fresh = [name for name in own if name not in fitting]
    unused = [name for name in tensors if name not in fitting]
    if 2 * len(fitting) < max(len(own), len(tensors)):
        raise UserError(
            f"Only {len(fitting)} of the {len(tensors)} tensors in {source} fit this network's {len(own)}. "
            "Use the same model.backbone and model settings as the run that made it."
        )
    module.load_state_dict(fitting, strict=False)
    log.info("Loaded %d tensors from %s.", len(fitting), source)
    if fresh:
        log.warning("These keep their initial values: %s", some(fresh, 20))
    if unused:
        log.warning("These are in the file but not used: %s", some(unused, 20))


def load_exactly(module: nn.Module, tensors: Tensors, source: object) -> None:
    """Load a converted file, which must fit tensor for tensor. Batch-norm counters may be absent."""
    own = module.state_dict()
    counters = {name: tensor for name, tensor in own.items() if name.endswith("num_batches_tracked")}
    tensors = counters | dict(tensors)
    shapes = [{name: tuple(tensor.shape) for name, tensor in side.items()} for side in (own, tensors)]
    if misfits := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise UserError(f"{source} is not the expected network. Missing, unknown or of another shape: {some(misfits)}.")
    module.load_state_dict(tensors)
