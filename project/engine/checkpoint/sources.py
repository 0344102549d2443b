"""The weights that a run starts from: a checkpoint, an export, a timm file or a model on the Hugging Face Hub.

Each is read into the form of a checkpoint, with a backbone's tensors under `net.backbone.`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
from safetensors import SafetensorError, safe_open

from project.data.formats.pickles import read_tensors
from project.engine.arguments import builtin_items
from project.engine.backbones import BackboneSpec, download_error, published_settings
from project.engine.checkpoint.files import read_checkpoint, weights_of
from project.engine.checkpoint.migrations import ENTRY, migrate
from project.errors import UserError

HUB = ("hf-hub:", "hf_hub:")
_FILE_ENDINGS = (".pth", ".pt", ".bin", ".safetensors", ".ckpt")
_STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")  # where timm's scripts keep the weights


class InputSettings(NamedTuple):
    """How weights expect their images: `size` (height, width), cut from the centre `crop_share` of a resized image.

    `None` leaves a setting open.
    """

    size: tuple[int, int]
    crop_share: float | None
    interpolation: str
    resize: str | None

    def size_within(self, limit: float) -> int | list[int]:
        """As a `data.image_size`, scaled down where its longer side is over `limit`."""
        height, width = (round(side * min(1, limit / max(self.size))) for side in self.size)
        return height if height == width else [height, width]


def names_weights(backbone: object) -> bool:
    """Whether a `backbone` is a file or a hub model, which brings its weights as well as its architecture."""
    return isinstance(backbone, str) and (backbone.startswith(HUB) or backbone.lower().endswith(_FILE_ENDINGS))


def separate(backbone: Any, weights: Any) -> tuple[Any, Any]:
    """`backbone` and `weights` with a file or a hub model, which may be given as either, as the weights."""
    if not names_weights(backbone):
        return backbone, weights
    return None, backbone if weights in (None, "pretrained") else weights


def read_source(weights: Any) -> dict[str, Any] | None:
    if weights in (None, "pretrained"):
        return None
    if str(weights).startswith(HUB):
        return _from_hub(str(weights))
    if (path := Path(weights).expanduser()).is_dir():
        return read_checkpoint(path)
    metadata: dict[str, str] = {}
    if path.suffix.lower() == ".safetensors" and path.is_file():
        try:
            with safe_open(path, "pt") as file:
                content, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        except SafetensorError as error:
            raise UserError(f"{path} is not a safetensors file ({error}). Copy it again.") from error
    else:
        content = read_tensors(path, "a checkpoint")
    if isinstance(content, dict) and ENTRY in content:
        migrate(content, path)
        return content
    tensors = weights_of(content, path, *_STATE_KEYS)
    if "facts" in metadata:
        return _from_export(tensors, metadata)
    beside = path.with_name("config.json")  # as timm saves a model for the hub
    config = json.loads(beside.read_bytes()) if beside.exists() else {}
    return _from_timm(tensors, config.get("architecture"), config.get("model_args"), config.get("pretrained_cfg", {}))


def source_backbone(source: dict[str, Any]) -> BackboneSpec:
    """The architecture that `source` is for, with `None` as its backbone if it does not say."""
    settings = source[ENTRY]["facts"].get("network") or source["hyper_parameters"]
    return BackboneSpec(**{key: settings.get(key) for key in BackboneSpec._fields})


def backbone_settings(given: BackboneSpec, source: dict[str, Any] | None) -> dict[str, Any]:
    """A task's `network` fact: the backbone that was given, or else that of its weights, or else a ResNet-18."""
    if given.backbone is None and source:
        stored = source_backbone(source)
        if stored.backbone is None:
            raise UserError("model.weights does not say which network it is for. Add model.backbone=TIMM_NAME.")
        given = stored._replace(backbone_args=given.backbone_args or stored.backbone_args)
    return dict.fromkeys(given._fields) | builtin_items(given._replace(backbone=given.backbone or "resnet18")._asdict())


def input_settings(backbone: Any, weights: Any) -> InputSettings | None:
    """What the weights expect, if that is known."""
    backbone, weights = separate(backbone, weights)
    source = read_source(weights)
    if source is None:
        named = weights == "pretrained" and isinstance(backbone, str) and timm.is_model(backbone)
        return _published_input(published_settings(backbone).to_dict()) if named else None
    if published := source.get("pretrained_cfg"):
        return _published_input(published)
    facts = source[ENTRY]["facts"]
    size, short_side = facts.get("sizes") or (facts.get("image_size"), None)
    if size is None:
        return input_settings(backbone, "pretrained")
    height, width = (size, size) if isinstance(size, int) else size
    share = short_side and min(height, width) / short_side
    return InputSettings((height, width), share, facts.get("interpolation", "bilinear"), facts.get("resize"))


def _published_input(config: dict[str, Any]) -> InputSettings:
    interpolation = "bicubic" if config.get("interpolation") == "bicubic" else "bilinear"
    resize = {"squash": "squash", "border": "pad"}.get(config.get("crop_mode", ""))
    _, height, width = config.get("input_size", (3, 224, 224))
    return InputSettings((height, width), min(config.get("crop_pct") or 0.875, 1.0), interpolation, resize)


def _from_hub(name: str) -> dict[str, Any]:
    repository = name.partition(":")[2]
    try:
        config, architecture, arguments = timm.models.load_model_config_from_hf(repository)
        tensors = timm.create_model(f"{HUB[0]}{repository}", pretrained=True).state_dict()
    except (OSError, ValueError) as error:
        raise download_error(name, error) from error
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{name} is not a timm model ({error}). Choose one whose page names timm.") from error
    return _from_timm(tensors, architecture, arguments, config)


def _from_timm(tensors: dict[str, Any], architecture: Any, arguments: Any, config: dict[str, Any]) -> dict[str, Any]:
    state = {f"net.backbone.{name}": tensor for name, tensor in tensors.items()} | _statistics(config)
    entry = {"task": "timm", "facts": {"classes": config["label_names"]} if config.get("label_names") else {}}
    network = {"backbone": architecture, "backbone_args": arguments or None}
    return {"state_dict": state, "hyper_parameters": network, ENTRY: entry, "pretrained_cfg": config}


def _from_export(tensors: dict[str, Any], metadata: dict[str, str]) -> dict[str, Any]:
    # Some tasks export their backbone alone.
    prefix = "net." if any(name.startswith(("backbone.", "normalise.")) for name in tensors) else "net.backbone."
    state = _statistics(json.loads(metadata.get("normalise", "{}"))) | {prefix + n: t for n, t in tensors.items()}
    entry = {"task": metadata["task"], "facts": json.loads(metadata["facts"])}
    return {"state_dict": state, "hyper_parameters": json.loads(metadata["model"]), ENTRY: entry}


def _statistics(config: dict[str, Any]) -> dict[str, torch.Tensor]:
    names = (name for name in ("mean", "std") if len(config.get(name, ())) == 3)
    return {f"net.normalise.{name}": torch.tensor(config[name]).view(3, 1, 1) for name in names}
