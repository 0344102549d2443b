"""Loading the tensors that fit, and saying which did not."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import nn

from project.errors import UserError, format_list

log = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]


def strip_prefix(tensors: Tensors, prefix: str) -> dict[str, torch.Tensor]:
    """The tensors whose names start with `prefix`, without it."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def load_fitting(module: nn.Module, tensors: Tensors, source: object) -> None:
    """Load each tensor whose name and shape fit, and list the rest. Under half fitting means another network."""
    state = module.state_dict()
    fitting = {name: tensor for name, tensor in tensors.items() if name in state and state[name].shape == tensor.shape}
    fresh = [name for name in state if name not in fitting]
    unused = [name for name in tensors if name not in fitting]
    if 2 * len(fitting) < max(len(state), len(tensors)):
        raise UserError(
            f"Only {len(fitting)} of the {len(tensors)} tensors in {source} fit this network's {len(state)}. "
            "Use the same model.backbone and model settings as the run that made it."
        )
    module.load_state_dict(fitting, strict=False)
    log.info("Loaded %d tensors from %s.", len(fitting), source)
    if fresh:
        log.warning("These keep their initial values: %s", format_list(fresh, 20))
    if unused:
        log.warning("These are in the file but not used: %s", format_list(unused, 20))


def load_backbone(backbone: nn.Module, tensors: Tensors, source: object) -> None:
    """As `load_fitting`. For `features_only`, timm wraps some networks and flattens others (`stages_0`)."""

    def canonical(name: str) -> str:
        return name.removeprefix("model.").replace(".", "_")

    names = {canonical(name): name for name in backbone.state_dict()}
    renamed = {names.get(canonical(name), name): tensor for name, tensor in tensors.items()}
    load_fitting(backbone, with_positions_for(backbone, renamed), source)


def with_positions_for(backbone: nn.Module, tensors: Tensors) -> dict[str, torch.Tensor]:
    """`tensors`, with a vision transformer's position embeddings resampled to `backbone`'s input size."""
    result = dict(tensors)
    for prefix, module in backbone.named_modules():
        name, wanted = f"{prefix}.pos_embed".lstrip("."), getattr(module, "pos_embed", None)
        grid = getattr(getattr(module, "patch_embed", None), "grid_size", None)
        if grid and isinstance(wanted, torch.Tensor) and name in tensors and tensors[name].ndim == wanted.ndim == 3:
            others = wanted.shape[1] - grid[0] * grid[1]
            if math.isqrt(count := tensors[name].shape[1] - others) ** 2 == count:
                result[name] = resample_abs_pos_embed(tensors[name], list(grid), num_prefix_tokens=others)
    return result


def load_exactly(module: nn.Module, tensors: Tensors, source: object) -> None:
    """Load a converted file, which must fit tensor for tensor. Batch-norm counters may be absent."""
    state = module.state_dict()
    tensors = {name: tensor for name, tensor in state.items() if name.endswith("num_batches_tracked")} | dict(tensors)
    shapes = [{name: tuple(tensor.shape) for name, tensor in side.items()} for side in (state, tensors)]
    if misfits := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise UserError(
            f"{source} is not the expected network. Missing, unknown or of another shape: {format_list(misfits)}."
        )
    module.load_state_dict(tensors)


def uncompiled[T](state: Mapping[str, T]) -> dict[str, T]:
    """`state` with the names that it would have if no submodule had been wrapped in `torch.compile`."""
    return {name.replace("_orig_mod.", ""): value for name, value in state.items()}


def match_state_names(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a task loads `state`: let it fit whichever submodules are compiled, and lack the task's extra state."""
    if not hasattr(module, "net"):
        if prefix + "_extra_state" not in state:
            raise UserError("These weights do not say what network they are for. Use load_from_checkpoint.")
        module.set_extra_state(state[prefix + "_extra_state"])
    current = module.state_dict(prefix=prefix)
    names, given = uncompiled(dict(zip(current, current, strict=True))), uncompiled(state)
    state.clear()
    state.update({names.get(name, name): value for name, value in given.items()})
    for name in current:
        if name.endswith("_extra_state"):
            state.setdefault(name, current[name])
