"""When a run starts from pretrained weights by default, and how much of them its device can afford to tune."""

from pathlib import Path
from typing import Any

from project.data.windows import sides
from project.engine.backbones import DEFAULT_PRETRAINED, has_published_weights
from project.engine.checkpoint.sources import HUB, InputSettings, input_settings, names_weights, separate
from project.engine.recipes import RecipeChoice, Situation

LARGE_SET = 200_000  # images
_SCRATCH_RATE = 0.01  # a learning rate from here on would wreck pretrained weights
_USUAL_SIZE = 224
_LARGEST_SIZE = {"cpu": _USUAL_SIZE, "cuda": 384, "mps": _USUAL_SIZE}
_AFFORDABLE_VIEWS = {"cpu": 600, "cuda": 300_000, "mps": 20_000}  # of the usual size, trained on in a run
_MAX_EPOCHS = 15


def finetune_or_scratch(task: str, situation: Situation, images: int) -> RecipeChoice:
    """The choice between a task's recipes of those names, for about so many `images`."""
    given, finetune, scratch = situation.given, f"{task}/finetune", f"{task}/scratch"
    backbone = given.get("model.backbone")
    if isinstance(rate := given.get("optimizer.lr"), int | float) and rate >= _SCRATCH_RATE:
        return RecipeChoice(scratch, f"optimizer.lr={rate} is too high for fine-tuning", finetune)
    if given.get("model.weights") or names_weights(backbone):
        return RecipeChoice(finetune, "the run starts from weights", scratch)
    if "model.weights" in given:
        return RecipeChoice(scratch, "model.weights is null", finetune)
    arguments = [key for key in given if key.startswith("model.backbone_args")]
    reshaped = given.get("model.small_stem") or any("drop" not in key for key in arguments)  # dropout has no weights
    if reshaped or (backbone and not has_published_weights(backbone)):
        return RecipeChoice(scratch, "this network has no pretrained weights", finetune)
    if images >= LARGE_SET:
        return RecipeChoice(scratch, f"there are {LARGE_SET:,} images or more", finetune)
    return RecipeChoice(finetune, "a set of this size does far better from pretrained weights", scratch)


def is_fine_tuning(situation: Situation) -> bool:
    """A recipe that extends `finetune` is known by the length that it leaves open."""
    settings = situation.settings
    open_ended = settings["model.weights"] is not None and settings["trainer.max_epochs"] is None
    return situation.training and (open_ended or str(settings["recipe"]).endswith("/finetune"))


def weights_settings(situation: Situation, tunes: bool) -> tuple[dict[str, Any], InputSettings | None]:
    """The backbone and image size for the run's weights, and all that they expect of their input."""
    settings = situation.settings
    suggested: dict[str, Any] = {}
    backbone, weights = settings["model.backbone"], settings["model.weights"]
    if tunes and backbone is None and weights == "pretrained":
        backbone = suggested["model.backbone"] = DEFAULT_PRETRAINED
    named = separate(backbone, weights)[1]
    if named not in (None, "pretrained") and not (str(named).startswith(HUB) or Path(str(named)).expanduser().exists()):
        return suggested, None  # building the run reports it
    expected = input_settings(backbone or ("resnet18" if weights == "pretrained" else None), weights)
    if expected:
        published = weights == "pretrained" or names_weights(backbone)
        limit = _LARGEST_SIZE[situation.device] if situation.training and published else float("inf")
        suggested["data.image_size"] = expected.size_within(limit)
    return suggested, expected


def affordable_tuning(situation: Situation, size: Any, views_an_epoch: int) -> dict[str, Any]:
    """The length of a fine-tuning run; and on a CPU, the layers that it leaves alone."""
    height, width = sides(size)
    views = _AFFORDABLE_VIEWS[situation.device] * _USUAL_SIZE**2 // (height * width)
    suggested: dict[str, Any] = {"trainer.max_epochs": min(max(views // max(views_an_epoch, 1), 1), _MAX_EPOCHS)}
    if situation.given.get("trainer.max_steps", -1) != -1:
        suggested["trainer.max_epochs"] = -1
    if situation.device == "cpu":
        # Scoring, in float32, costs about as much as an epoch.
        epochs = situation.given.get("trainer.max_epochs") or suggested["trainer.max_epochs"]
        suggested |= {
            "model.frozen_share": 0.75,
            "trainer.check_val_every_n_epoch": min(epochs, 5) if epochs > 0 else 5,
        }
    return suggested
