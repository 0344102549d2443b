"""The names and shapes of the original program's tensors, as ours."""

import re

import torch

_RENAMES = {
    r"encoder\.model\.": "backbone.",
    r"decoder\.encoder_pos_embed": "positions",
    r"decoder\.decoder_pos_embed": "decoder.positions",
    r"decoder\.decoder\.": "decoder.",
    r"bin_score": "dustbin",
    r"scorenet1\.": "successor.",
    r"scorenet2\.": "predecessor.",
}


def from_original(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    result = {}
    for name, tensor in tensors.items():
        if name.startswith("scorenet"):
            name = re.sub(r"conv(\d)", lambda layer: f"layers.{int(layer[1]) - 1}", name)
            name = re.sub(r"bn(\d)", lambda norm: f"norms.{int(norm[1]) - 1}", name)
            tensor = tensor.flatten(1) if tensor.ndim == 4 else tensor
        for old, new in _RENAMES.items():
            name = re.sub(f"^{old}", new, name)
        result[name] = tensor
    return result
