"""From the model's settings and the facts of its data to a network."""

import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from project.engine.backbones import Normalise
from project.engine.task_hooks import Facts
from project.errors import UserError
from project.tasks.grounding.network import anchors
from project.tasks.grounding.network.context import BRANCHES
from project.tasks.grounding.network.encoders import (
    ImageEncoder,
    MapEncoder,
    SiglipImages,
    SiglipWords,
    TransformerWords,
    describe_siglip,
)
from project.tasks.grounding.network.frozen import FrozenNet, round_to_half
from project.tasks.grounding.network.lbyl import LBYLNet, create_feature_backbone
from project.tasks.grounding.network.text import BiLSTM, TextEncoder, Transformer, describe_transformer
from project.tasks.grounding.words import SPECIAL, build_vocabulary

_MAX_SIDE = 32  # cells; the head compares each with every other


def is_hub_name(backbone: object) -> bool:
    """Whether `backbone` names a Hugging Face model or its folder, and not one of timm's."""
    return isinstance(backbone, str) and ("/" in backbone or os.path.isfile(os.path.join(backbone, "config.json")))


def check_settings(settings: Any) -> None:
    """Refuse what the chosen architecture cannot do."""
    if settings.architecture == "lbyl":
        if is_hub_name(settings.backbone):
            raise UserError(f"model.backbone={settings.backbone} is no timm name. For SigLIP: recipe=grounding/small.")
        return
    unfit = {
        "text_encoder": settings.text_encoder == "lstm",
        "backbone": settings.backbone == "yolov3",
        "context": settings.context not in (None, *BRANCHES),
        "bgr": settings.bgr,
        "text_lr": settings.text_lr is not None,
    }
    if key := next((key for key in unfit if unfit[key]), None):
        raise UserError(f"model.{key}={settings[key]} does not fit the frozen model. Use recipe=grounding/lbyl.")
    if settings.width % 16:
        raise UserError(f"model.width={settings.width} does not fit the frozen model. Give a multiple of 16.")


def network_facts(
    settings: Any, image_size: int, phrases: Iterable[str], box_sizes: np.ndarray, inherited: Facts | None
) -> Facts:
    """What follows from the training phrases, and from their boxes' sizes (N, 2) in input pixels."""
    name, frozen = settings.text_encoder, settings.architecture == "frozen"
    if inherited and frozen != ("vision" in inherited):
        recipe = "small" if "vision" in inherited else "lbyl"
        raise UserError(f"model.weights holds another model.architecture. Use recipe=grounding/{recipe}.")
    text = inherited["text"] if inherited and inherited["text"]["name"] == name else None
    if name == "lstm":
        text = {"name": name, "vocabulary": build_vocabulary(phrases, text["vocabulary"] if text else SPECIAL)}
    facts = {
        "text": text or describe_transformer(name),
        "anchors": None if frozen else _anchor_sizes(settings, image_size, box_sizes, inherited),
        "bgr": inherited["bgr"] if inherited else settings.bgr,  # like the normalisation, part of the weights
        "darknet_sha256": inherited and inherited["darknet_sha256"],
    }
    if frozen and is_hub_name(settings.backbone):
        known = inherited and inherited["vision"]
        return facts | {
            "vision": known if known and known["name"] == settings.backbone else describe_siglip(settings.backbone)
        }
    return facts | {"vision": None} if frozen else facts


def _anchor_sizes(settings: Any, image_size: int, box_sizes: np.ndarray, inherited: Facts | None) -> Any:
    if not isinstance(settings.anchors, str):
        return settings.anchors
    if settings.anchors != "fit":
        scale = image_size / anchors.PUBLISHED_AT if settings.scale_anchors else 1
        return np.array(anchors.PUBLISHED[settings.anchors]) * scale
    if inherited:  # the heads have learnt these
        return np.array(inherited["anchors"]) * (image_size / inherited["image_size"])
    return anchors.fit_anchors(box_sizes)


def build_lbyl(settings: Any, facts: Facts, pretrained: bool, pretrained_text: bool) -> LBYLNet:
    size, width = facts["image_size"], settings.text_width
    backbone = create_feature_backbone(settings.backbone, pretrained, size, settings.backbone_args or {})
    text: TextEncoder
    if "vocabulary" in facts["text"]:
        text = BiLSTM(len(facts["text"]["vocabulary"]), width, width, width)
    else:
        text = Transformer(facts["text"], pretrained_text)
    text.requires_grad_(not settings.freeze_text)
    grid, normalise = anchors.Anchors(facts["anchors"], size), _normalisation(settings, backbone)
    return LBYLNet(normalise, backbone, text, grid, width=settings.width, context=settings.context, bgr=facts["bgr"])


def build_frozen(settings: Any, facts: Facts, pretrained: bool, pretrained_text: bool) -> FrozenNet:
    size, vision = facts["image_size"], facts["vision"]
    backbone: ImageEncoder
    if vision:
        backbone = SiglipImages(vision, size, pretrained)
    else:
        model = create_feature_backbone(settings.backbone, pretrained, size, settings.backbone_args or {})
        backbone = MapEncoder(model, size)
    if backbone.side > _MAX_SIDE:
        raise UserError(
            f"At data.image_size={size} the trunk has {backbone.side} cells a side, and the frozen model takes up to "
            f"{_MAX_SIDE}. Lower data.image_size."
        )
    text = (SiglipWords if "filler" in facts["text"] else TransformerWords)(facts["text"], pretrained_text)
    for encoder in itertools.compress((backbone, text), (pretrained, pretrained_text)):
        round_to_half(encoder)
    return FrozenNet(
        _normalisation(settings, backbone),
        backbone,
        text,
        size,
        width=settings.width,
        word_fusion=settings.word_fusion,
        alignment=bool(settings.alignment and vision and vision["name"] == facts["text"]["name"]),
        context=settings.context,
    )


def _normalisation(settings: Any, backbone: nn.Module) -> Normalise:
    source = settings.backbone if isinstance(settings.backbone, nn.Module) else backbone
    return Normalise.of(source, settings.mean, settings.std)
