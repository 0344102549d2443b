"""Which recipe a run gets that names none."""

from pathlib import Path

from project.data.scan import scan
from project.engine.backbones import published_settings
from project.engine.checkpoint.files import read_checkpoint
from project.engine.checkpoint.migrations import ENTRY
from project.engine.recipes import RecipeChoice, Situation
from project.tasks.polygon.data import AUTO_AREA
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS
from project.tasks.polygon.geo.vectors import VECTOR_ENDINGS

_CITY_IMAGERY, _CITY_LABELS = 2e9, 20e6  # bytes; some 50,000 buildings
_SEQUENCE_KEYS = [
    *(f"model.{key}" for key in ("slots", "bins", "width", "layers", "heads", "feedforward", "dropout")),
    *(f"model.{key}" for key in ("score_widths", "sinkhorn_steps", "link_weight", "dense_weight")),
    "data.order",
    "data.whole_pixels",
]


def choose(situation: Situation) -> RecipeChoice:
    given, weights = situation.given, situation.given.get("model.weights", "pretrained")
    head, reason = given.get("model.head"), "of model.head"
    if head is None and (keys := [key for key in _SEQUENCE_KEYS if key in given]):
        head, reason = "sequence", f"{keys[0]} is a setting of Pix2Poly"
    if weights not in (None, "pretrained") and (entry := read_checkpoint(weights)[ENTRY])["task"] == "polygon":
        if (inherited := entry["facts"].get("head", "sequence")) == "sequence" and head != "dense":
            return RecipeChoice("polygon/full", "model.weights is a Pix2Poly checkpoint", "polygon/pix2poly")
        head, reason = (head, reason) if head else (inherited, "model.weights has a dense head")
    if head is None and situation.device == "cuda" and _is_city(situation):
        head, reason = "sequence", "there is a GPU and a city's worth of labelled imagery"
    backbone = given.get("model.backbone")
    unpublished = backbone == "small" or (backbone and not published_settings(backbone).has_weights)
    scratch = "_scratch" * bool(weights is None or (unpublished and "model.weights" not in given))
    if head == "sequence":
        return RecipeChoice(f"polygon/pix2poly{scratch}", reason, "polygon/small")
    if head is None:
        reason = "Pix2Poly needs a GPU and a city's worth of labels"
    recipe = f"dense{scratch}" if scratch or backbone else "small"
    return RecipeChoice(f"polygon/{recipe}", reason, "polygon/pix2poly")


def _is_city(situation: Situation) -> bool:
    root, given = situation.root, situation.given
    in_part = given.get("data.area") not in (None, AUTO_AREA) or given.get("data.where")
    if in_part or _size(root, RASTER_ENDINGS) < _CITY_IMAGERY:
        return False
    if labels_path := given.get("data.labels_path"):
        return _size(Path(labels_path).expanduser(), VECTOR_ENDINGS) >= _CITY_LABELS
    labels = _size(root if root.is_dir() else root.parent, VECTOR_ENDINGS)
    return labels >= _CITY_LABELS or not labels  # without vector files the labels are masks, which cover all imagery


def _size(path: Path, endings: frozenset[str]) -> int:
    if path.is_dir():
        return scan(path, endings, quiet=True).size
    return path.stat().st_size if path.exists() else 0
