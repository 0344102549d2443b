"""Which recipe a run gets that names none."""

from project.engine.checkpoint.files import read_checkpoint
from project.engine.recipes import RecipeChoice, Situation

_REFINE, _ADAMPI = "view_synthesis/refine", "view_synthesis/adampi"
_ADAMPI_KEYS = ("model.backbone", "model.phases")


def choose(situation: Situation) -> RecipeChoice:
    given = situation.given
    refines = RecipeChoice(_REFINE, "it starts from the planes that need no training, and improves them", _ADAMPI)
    if "model.refine" in given:
        return refines if given["model.refine"] else RecipeChoice(_ADAMPI, "model.refine is false", _REFINE)
    for key in given:
        if key.startswith(_ADAMPI_KEYS) or (key.startswith("model.") and key.endswith("_weight")):
            return RecipeChoice(_ADAMPI, f"{key} is a setting of AdaMPI's network", _REFINE)
    weights = given.get("model.weights")
    if weights and (weights == "pretrained" or not read_checkpoint(weights)["hyper_parameters"].get("refine")):
        return RecipeChoice(_ADAMPI, "model.weights are for AdaMPI's network", _REFINE)
    return refines
