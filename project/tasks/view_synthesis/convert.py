"""Reading the files of AdaMPI's authors into this package's networks."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from project.data.formats.pickles import read_tensors
from project.engine.checkpoint.files import read_state
from project.engine.checkpoint.weights import load_exactly
from project.errors import UserError
from project.tasks.view_synthesis.warpback.inpainter import ConvWeights, Generator, Inpainter

INPAINTER_FILES = {
    "edge": "EdgeModel_gen.pth",
    "colour": "InpaintingModel_gen.pth",
    "disparity": "InpaintingModel_disp.pth",
}

_MASK_LAYERS = ("first", "down.0", "down.1", "down.2", "middle", "up.0", "up.1", "up.2", "last")
_BLOCK_PARTS = {"conv1": "inner", "bn": "norm", "conv2": "outer", "conv3": "shortcut"}
_NECK_LAYERS = ("down1", "down2", "up1", "up2")
# The start of their name, and of ours. Tensors that get one name are joined, in the order of these lines.
_PREDICTOR = [
    (r"encoder\.encoder\.", "backbone."),
    *(
        (rf"fmn\.conv{number}\.layer\.{index}\.", f"masks.{layer}.{part}.")
        for number, layer in enumerate(_MASK_LAYERS, 1)
        for index, part in enumerate(("conv", "norm"))
    ),
    *(
        (rf"dpn\.context_encoder\.res_blocks\.(\d)\.{theirs}\.", rf"adjustment.blocks.\1.{ours}.")
        for theirs, ours in _BLOCK_PARTS.items()
    ),
    *((rf"dpn\.self_attention\.w{role}s\.{head}\.", "adjustment.attention.") for role in "QKV" for head in range(4)),
    (r"dpn\.self_attention\.fusion\.", "adjustment.fusion."),
    (r"dpn\.embed\.0\.", "adjustment.head.0."),
    (r"dpn\.to_disp\.linear\.", "adjustment.head.2."),
    *((rf"decoder\.conv_{layer}\.", f"neck.layers.{number}.") for number, layer in enumerate(_NECK_LAYERS)),
    *(
        (rf"decoder\.convs\.upconv(\d){index}\.{theirs}\.", rf"decoder.{side}.\1.{ours}.")
        for index, side in enumerate(("before", "after"))
        for theirs, ours in (("gated_conv.conv2d", "conv"), ("gated_conv.mask_conv2d", "conv"), ("bn", "norm"))
    ),
    *((rf"decoder\.convs\.dispconv(\d)\.{part}\.", r"decoder.heads.\1.conv.") for part in ("conv2d", "mask_conv2d")),
]
_GENERATOR = [
    (r"encoder\.1\.", "first."),
    (r"encoder\.4\.", "down.0."),
    (r"encoder\.7\.", "down.1."),
    (r"middle\.(\d)\.conv_block\.1\.", r"dilated.\1."),
    (r"middle\.(\d)\.conv_block\.5\.", r"plain.\1."),
    (r"decoder\.0\.", "up.0."),
    (r"decoder\.3\.", "up.1."),
    (r"decoder\.7\.", "last."),
]


def read_predictor(source: Path, planes: int | None) -> tuple[dict[str, Tensor], int]:
    """The tensors under our names, and the plane count, from a published file or one of their trainer's."""
    container = read_tensors(source)
    stored = container.get("num_planes") if isinstance(container, Mapping) else None
    state = read_state(source, "weight", "mpi_predict_network", "generator")
    if not any(name.startswith("fmn.") for name in state):
        raise UserError(f"{source} is not AdaMPI's predictor. For its inpainters, use --task inpainting.")
    if planes is None and stored is None:
        raise UserError(f"{source} does not say how many planes it was trained with. Add --planes, as in --planes 32.")
    if planes is not None and stored is not None and planes != int(stored):
        raise UserError(f"{source} was trained with {int(stored)} planes, not {planes}. Leave out --planes.")
    # The decoder's names spell out a tuple, as in (-'-d-i-s-p-c-o-n-v-'-,- -0-).
    plain = {re.sub(r"[-(),' ]", "", name): tensor for name, tensor in state.items() if ".fc." not in name}
    return _renamed(plain, _PREDICTOR, source), planes or int(stored or 0)


def load_inpainters(inpainter: Inpainter, source: Path) -> None:
    """Read the three files in the folder `source`, or beside the file `source`."""
    folder = source.parent if source.is_file() else source
    for part, name in INPAINTER_FILES.items():
        if not (folder / name).is_file():
            raise UserError(f"{folder} has no {name}. Give the folder with {', '.join(INPAINTER_FILES.values())}.")
        generator: Generator = getattr(inpainter, part)
        tensors = _renamed(read_state(folder / name, "generator"), _GENERATOR, folder / name)
        for layer, kernel in generator.named_modules():
            if isinstance(kernel, ConvWeights) and {f"{layer}.weight_orig", f"{layer}.weight_u"} <= tensors.keys():
                _take_spectral(tensors, layer, kernel.transposed)
        load_exactly(generator, tensors, folder / name)


def _take_spectral(tensors: dict[str, Tensor], layer: str, transposed: bool) -> None:
    raw, u, v = (tensors.pop(f"{layer}.weight_{part}", None) for part in ("orig", "u", "v"))
    assert raw is not None and u is not None
    if v is None:
        # The older form stores the kernel in use. This v makes its divisor 1.
        raw = tensors.get(f"{layer}.weight", raw)
        v = u @ (raw.transpose(0, 1) if transposed else raw).flatten(1)
        v = v / v.dot(v)
    tensors.update({f"{layer}.weight": raw, f"{layer}.u": u, f"{layer}.v": v})


def _renamed(state: Mapping[str, Tensor], rules: list[tuple[str, str]], source: Path) -> dict[str, Tensor]:
    """Names that no rule matches stay, for `load_exactly` to report."""
    left, groups = dict(state), dict[str, list[Tensor]]()
    for theirs, ours in rules:
        for name in list(filter(re.compile(theirs).match, left)):
            groups.setdefault(re.sub(theirs, ours, name, count=1), []).append(left.pop(name))
    for name, parts in groups.items():
        if len({part.shape for part in parts}) > 1:
            raise UserError(f"{source} is not the expected network. The parts of {name} differ in shape.")
    return left | {name: torch.cat(parts) if len(parts) > 1 else parts[0] for name, parts in groups.items()}
