"""The settings that follow from a run's weights, data and device."""

from typing import Any

from project.data.windows import sides
from project.engine.pretrained import LARGE_SET, affordable_tuning, is_fine_tuning, weights_settings
from project.engine.recipes import Situation


def suggest_settings(situation: Situation) -> dict[str, Any]:
    given, tunes = situation.given, is_fine_tuning(situation)
    suggested, expected = weights_settings(situation, tunes)
    size = given.get("data.image_size") or suggested.get("data.image_size") or situation.settings["data.image_size"]
    if tunes:
        suggested |= affordable_tuning(situation, size, situation.count_images(LARGE_SET))
    if expected:
        suggested["data.interpolation"] = expected.interpolation
        if "data.val_resize" not in given:  # which asks for a crop
            # The subject of a user's photo may be anywhere in it.
            suggested["data.resize"] = expected.resize or (
                "squash" if tunes else None if situation.training else "crop"
            )
        if expected.crop_share:
            suggested["data.val_resize"] = int(
                min(sides(given.get("data.val_size") or size)) / expected.crop_share + 1e-6
            )
    return suggested
