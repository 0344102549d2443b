"""Which recipe suits a user's data and settings."""

from pathlib import Path
from typing import Any

from project.engine.backbones import published_settings
from project.engine.checkpoint.files import read_checkpoint
from project.engine.recipes import RecipeChoice, Situation
from project.errors import UserError
from project.tasks.grounding.annotations.layouts import read_layout
from project.tasks.grounding.annotations.tables import Columns
from project.tasks.grounding.building import is_hub_name
from project.tasks.grounding.network.context import BRANCHES

MAX_FROZEN_IMAGES = 5000  # their features take 9 GB
_ENOUGH_WITHOUT_FLIPS = 500  # images, held-out ones included

_SMALL, _LIGHT, _LBYL = "grounding/small", "grounding/light", "grounding/lbyl"
_LBYL_KEYS = (
    *("model.text_width", "model.text_lr", "model.anchors", "model.scale_anchors", "model.box_weight", "model.bgr"),
    *("model.lagged_schedule", "data.warp", "data.jitter", "data.lighting", "data.fill", "data.train_fill"),
    "data.whole_pixels",
)
_LBYL_VALUES: dict[str, tuple[Any, ...]] = {
    "model.architecture": ("lbyl",),
    "model.backbone": ("yolov3",),
    "model.text_encoder": ("lstm",),
    "model.freeze_text": (False,),
    "model.weights": (None,),
}


def choose_recipe(situation: Situation) -> RecipeChoice:
    given = situation.given
    backbone, weights = given.get("model.backbone"), given.get("model.weights", "pretrained")
    keys = [key for key in given if key in _LBYL_KEYS or given[key] in _LBYL_VALUES.get(key, ())]
    if given.get("model.context") not in (None, *BRANCHES):
        keys.append("model.context")
    from_timm = backbone not in (None, "yolov3") and not is_hub_name(backbone)
    if from_timm and "model.weights" not in given and not published_settings(str(backbone)).has_weights:
        return RecipeChoice("grounding/scratch", f"{backbone} has no published weights", _SMALL)
    if keys:
        return RecipeChoice(_LBYL, f"{keys[0]}={given[keys[0]]} is a setting of LBYL-Net", _SMALL)
    if weights != "pretrained":
        stored = {} if Path(weights).suffix == ".weights" else read_checkpoint(weights)["hyper_parameters"]
        if stored.get("architecture") != "frozen":
            return RecipeChoice(_LBYL, "model.weights names weights to be trained further", _SMALL)
        recipe = _SMALL if is_hub_name(stored.get("backbone")) else _LIGHT
        return RecipeChoice(recipe, "model.weights was trained that way", _LBYL)
    if given.get("model.architecture") != "frozen" and not is_hub_name(backbone):
        if given.get("data.dataset"):
            return RecipeChoice(_LBYL, "a published set is large enough to train a whole network", "grounding/original")
        if (count := _count_images(situation)) > MAX_FROZEN_IMAGES:
            return RecipeChoice(_LBYL, f"{count:,} images are enough to train a whole network", _SMALL)
    if from_timm:
        return RecipeChoice(_LIGHT, f"{backbone} has no text encoder of its own", _LBYL)
    return RecipeChoice(_SMALL, "frozen, pretrained encoders learn the most from a small set", _LIGHT)


def suggest_settings(situation: Situation) -> dict[str, Any]:
    """Flips double the features to compute, which is most of a CPU run's time, and they help only the smallest sets."""
    settings = situation.settings
    caches_on_cpu = situation.training and situation.device == "cpu" and settings.get("data.cache_features")
    if caches_on_cpu and settings["data.root"] and _count_images(situation) >= _ENOUGH_WITHOUT_FLIPS:
        return {"data.flip": 0.0}
    return {}


def _count_images(situation: Situation) -> int:
    """The labelled images, which may be few of those in the folder."""
    names = {name: situation.given.get(f"data.{name}_column", name) for name in ("image", "phrase", "split")}
    columns = Columns(**names, box=situation.given.get("data.box_columns"))
    try:
        tables = read_layout(situation.root, situation.given.get("data.file"), columns).tables
    except (UserError, OSError):  # the run reports it
        return 0
    return sum(len({expression.image for expression in table.expressions}) for table in tables)
