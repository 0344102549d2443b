"""ImageNet's classes: WordNet ids such as n01440764, and the words for them, both from timm."""

import functools
import re
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from project.engine.backbones import published_settings


@functools.cache
def _info(subset: str = "imagenet-1k") -> Any:
    return ImageNetInfo(subset)


def imagenet_ids() -> list[str]:
    return list(_info().label_names())


def published_ids(backbone: str) -> list[str]:
    """The classes of a timm model's published head, if they are ImageNet's."""
    subset = infer_imagenet_subset(published_settings(backbone).to_dict())
    return list(_info(subset).label_names()) if subset else []


@functools.cache
def readable(label: str) -> str:
    """The first word for a WordNet id. Any other label is its own name."""
    if not re.fullmatch(r"n\d{8}", label):
        return label
    return _info().label_descriptions(as_dict=True).get(label, label).partition(",")[0]
