"""The recipe and settings that follow from a run's weights, data and device."""

import math
from typing import Any

from project.data.scan import VIDEO_ENDINGS
from project.data.windows import sides
from project.engine.pretrained import (
    LARGE_SET,
    affordable_tuning,
    finetune_or_scratch,
    is_fine_tuning,
    weights_settings,
)
from project.engine.recipes import RecipeChoice, Situation

_FRAMES_A_VIDEO = 200  # a guess, since counting them would take decoding
_LARS_RATE = 0.075  # times the root of the batch


def choose_recipe(situation: Situation) -> RecipeChoice:
    if situation.given.get("model.method") == "distill":
        return RecipeChoice("simclr/distill", "model.method is distill", "simclr/scratch")
    return finetune_or_scratch("simclr", situation, _count(situation))


def suggest_settings(situation: Situation) -> dict[str, Any]:
    settings, tunes = situation.settings, is_fine_tuning(situation)
    suggested, expected = weights_settings(situation, tunes)
    if expected:
        suggested |= {
            "data.image_size": min(sides(suggested["data.image_size"])),
            "data.interpolation": expected.interpolation,
        }
    if not situation.training:
        return suggested
    if tunes:
        size = situation.given.get("data.image_size") or suggested.get("data.image_size") or settings["data.image_size"]
        suggested |= affordable_tuning(situation, size, 2 * _count(situation))
    if settings["optimizer.name"] == "lars" and isinstance(batch := settings["data.batch_size"], int) and batch > 0:
        suggested["optimizer.lr"] = round(_LARS_RATE * math.sqrt(_count(situation, batch) or batch), 4)
    if settings["model.method"] == "distill":
        suggested["model.cache_teacher"] = situation.device != "cuda"
    return suggested


def _count(situation: Situation, limit: int = LARGE_SET) -> int:
    images = situation.count_images(limit)
    videos = situation.count_images(limit, VIDEO_ENDINGS) if images < limit and situation.settings["data.root"] else 0
    return min(images + _FRAMES_A_VIDEO * videos, limit)
