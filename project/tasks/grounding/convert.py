"""Reading the checkpoints that LBYL-Net's authors published."""

import re
from pathlib import Path
from typing import Any

import torch

from project.data.formats.pickles import read_pickle
from project.engine.checkpoint.weights import Tensors, strip_prefix
from project.errors import UserError
from project.tasks.grounding.network.anchors import PUBLISHED
from project.tasks.grounding.network.darknet import YOLOv3
from project.tasks.grounding.network.text import describe_transformer
from project.tasks.grounding.words import SPECIAL

# What every published run used, and none of the files records.
PUBLISHED_SETTINGS: dict[str, Any] = {
    "backbone": "yolov3",
    "anchors": "coco",
    "scale_anchors": False,
    "mean": (0.47026115, 0.44719302, 0.40789654),
    "std": (0.27809835, 0.27408164, 0.28863828),
    "bgr": True,
}
PUBLISHED_FACTS: dict[str, Any] = {
    "image_size": 256,
    "fill": (120, 114, 104),
    "whole_pixels": True,
    "exif": False,
    "anchors": PUBLISHED["coco"],
    "bgr": True,
    "darknet_sha256": None,
}
_BERT = "google-bert/bert-base-uncased"

_TRUNK = re.compile(r"visu_encoder\.module_list\.(\d+)\.(conv|batch_norm)_\d+\.(.+)")
_BRANCH = re.compile(r"context_block\.p\d_conv1\.(conv|bn)\.(.+)")
_RENAMED = {
    r"lang_encoder\.mlp\.0": "text.mapping.1",
    r"lang_encoder\.rnn\.(\w+)_reverse": r"text.backwards.\1",
    r"lang_encoder\.rnn": "text.forwards",
    r"lang_encoder": "text",
    r"mapping_lang": "mapping",
    r"mapping_visu": "fusion.projections",
    r"gamma": "fusion.scales",
    r"beta": "fusion.shifts",
    r"joint_fusion": "fusion.joins",
    r"refine": "fusion.refine",
    r"context_block\.p_conv1": "fusion.context.merge.0",
    r"context_block\.p_bn1": "fusion.context.merge.1",
    r"context_block\.conv1": "fusion.context.skip.0",
    r"context_block\.bn1": "fusion.context.skip.1",
    r"context_block\.conv2\.conv": "fusion.context.close.0",
    r"context_block\.conv2\.bn": "fusion.context.close.1",
    r"out_funcs\.(\d)\.0\.conv": r"heads.\1.0",
    r"out_funcs\.(\d)\.1": r"heads.\1.2",
}


def renamed(tensors: Tensors, trunk: YOLOv3) -> dict[str, torch.Tensor]:
    """The tensors by `LBYLNet`'s names, without YOLO's detection layers and BERT's pooler, which feed no output."""
    names = {module: name for name, module in trunk.named_modules()}
    numbers = sorted({int(match[1]) for match in map(_TRUNK.match, tensors) if match})
    units = dict(zip(numbers, trunk.layers(), strict=False))  # a file of another length is refused when it is loaded
    result: dict[str, torch.Tensor] = {}
    for name, tensor in sorted(tensors.items()):
        if match := _TRUNK.match(name):
            if not isinstance(unit := units.get(int(match[1]), 0), int):
                result[f"backbone.{names[unit]}.{int(match[2] != 'conv')}.{match[3]}"] = tensor
        elif match := _BRANCH.match(name):
            fused = f"fusion.context.branches.{int(match[1] != 'conv')}.{match[2]}"
            result[fused] = torch.cat([result[fused], tensor]) if fused in result and tensor.ndim else tensor
        elif not name.startswith("lang_encoder.model.pooler."):
            pattern = next((pattern for pattern in _RENAMED if re.match(pattern, name)), None)
            result[re.sub(pattern, _RENAMED[pattern], name, count=1) if pattern else name] = tensor
    return result


def published_text(source: Path, tensors: Tensors, vocabulary: Path | None) -> dict[str, Any]:
    """The facts of a checkpoint's text encoder."""
    if (table := tensors.get("lang_encoder.embedding.weight")) is not None:
        return {"name": "lstm", "vocabulary": read_corpus(vocabulary, len(table))}
    if strip_prefix(tensors, "lang_encoder.model."):
        return describe_transformer(str(vocabulary or _BERT)) | {"name": _BERT}
    raise UserError(f"{source} is not a checkpoint of LBYL-Net. Check the file and the task.")


def read_corpus(path: Path | None, size: int) -> list[str]:
    """The words of a `corpus.pth`, which must be the one that a table of `size` words was trained with."""
    if path is None:
        raise UserError("An LSTM checkpoint holds no words. Add --vocabulary with the corpus.pth of its data set.")
    words = getattr(getattr(read_pickle(path, ("Corpus", "Dictionary")), "dictionary", None), "idx2word", None)
    if not isinstance(words, list) or tuple(words[: len(SPECIAL)]) != SPECIAL:
        raise UserError(f"--vocabulary: {path} is not a corpus.pth. Give the one beside the data set's index files.")
    if len(words) != size:
        raise UserError(
            f"--vocabulary: {path} has {len(words):,} words, and the checkpoint {size:,}. Give the corpus.pth of the "
            "data set that it was trained on."
        )
    return words
