"""timm networks by name, and the input normalisation that goes with them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import timm
import torch
from timm.models import PretrainedCfg
from torch import nn

from project.errors import UserError, require, suggest

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEFAULT_PRETRAINED = "convnext_tiny.fb_in22k"


class BackboneSpec(NamedTuple):
    """A task's `backbone` arguments. Kept in a tuple, the user's module does not become a second child of the task."""

    backbone: str | nn.Module | None
    backbone_args: dict[str, Any] | None = None
    small_stem: bool | None = False

    @property
    def is_module(self) -> bool:
        return isinstance(self.backbone, nn.Module)


class Normalise(nn.Module):
    """Takes RGB images (N, 3, H, W), uint8 or in 0..1. The statistics are buffers, so checkpoints carry them.

    Those that are `fixed`, because the user gave them, are not replaced by a checkpoint's.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, mean: Sequence[float] = IMAGENET_MEAN, std: Sequence[float] = IMAGENET_STD, fixed: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.fixed = fixed
        self.register_load_state_dict_pre_hook(_keep_fixed_statistics)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(3, 1, 1))

    @classmethod
    def of(cls, backbone: nn.Module, mean: Any = None, std: Any = None) -> "Normalise":
        """The statistics that the backbone's published weights expect, unless others are given."""
        published = getattr(backbone, "pretrained_cfg", {})
        given = {name: value for name, value in (("mean", mean), ("std", std)) if value is not None}
        usual = {"mean": published.get("mean", IMAGENET_MEAN), "std": published.get("std", IMAGENET_STD)}
        return cls(**usual | given, fixed=list(given))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = images if images.is_floating_point() else images / 255
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)


def _keep_fixed_statistics(normalise: Normalise, state: dict[str, torch.Tensor], prefix: str, *_: Any) -> None:
    state.update({prefix + name: getattr(normalise, name) for name in normalise.fixed})


class UserBackbone(nn.Module):
    """The user's own module, which gets its input in the usual memory layout, since its `view` calls may need that."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> Any:
        return self.model(images.contiguous())

    def example_output(self, size: int | Sequence[int], channels: int = 3) -> Any:
        """What it gives for two images of `size`, from which the layers after it are sized."""
        modes = {module: module.training for module in self.modules()}
        like = next(self.parameters(), torch.empty(0))
        try:
            with torch.no_grad():
                return self.model.eval()(like.new_zeros(2, channels, *([size] * 2 if isinstance(size, int) else size)))
        except RuntimeError as error:
            raise UserError(f"The backbone does not take {channels}-channel images of size {size}: {error}") from error
        finally:
            for module, mode in modes.items():
                module.training = mode


class PooledBackbone(UserBackbone):
    """The user's module as a source of features (N, `num_features`). Maps and tokens are averaged."""

    def __init__(self, model: nn.Module, size: int | Sequence[int]) -> None:
        super().__init__(model)
        self.num_features = self._pooled(self.example_output(size)).shape[1]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self._pooled(super().forward(images))

    @staticmethod
    def _pooled(features: Any) -> torch.Tensor:
        if not isinstance(features, torch.Tensor) or not 2 <= features.ndim <= 4:
            raise UserError("The backbone must return one tensor: (N, D), tokens (N, T, D) or maps (N, D, H, W).")
        return features if features.ndim == 2 else features.mean(1 if features.ndim == 3 else (2, 3))


def set_memory_format(net: nn.Module) -> nn.Module:
    """Channels last, in which convolutions are fastest, except in the user's own module."""
    net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for module in net.modules():
        if isinstance(module, UserBackbone):
            module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return net


def published_settings(name: str) -> PretrainedCfg:
    """What timm knows of a network's published weights."""
    if not timm.is_model(name) or ":" in name:
        raise UserError(f"model.backbone: timm has no model {name}.{suggest(name, timm.list_models())}")
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(name.partition(".")[0] + ".*")) or "none"
        raise UserError(f"model.backbone: timm has no weights {name}. For this network it has: {known}.") from error


def create_backbone(
    name: str, pretrained: bool = False, image_size: Any = None, small_stem: bool = False, **arguments: Any
) -> Any:
    """Create a timm model. `image_size` reaches those that are built for one size, and `arguments` all of them."""
    published = published_settings(name)
    if pretrained and not published.has_weights:
        raise UserError(f"timm has no pretrained weights for {name}. Choose another backbone, or model.weights=null.")
    if image_size and published.fixed_input_size:
        arguments = {"img_size": image_size} | arguments
    try:
        backbone = timm.create_model(name, pretrained=pretrained, **arguments)
    except TypeError as error:
        raise UserError(f"model.backbone={name} does not take the arguments {arguments}: {error}.") from error
    except OSError as error:
        raise download_error(name, error) from error
    if small_stem:
        _shrink_stem(backbone, name)
    return backbone


def freeze_unused(backbone: nn.Module, forward: Callable[[], Sequence[torch.Tensor]]) -> None:
    """Freeze the parameters that the results of `forward` do not depend on. DDP would wait for their gradients.

    `forward` runs once, in evaluation mode, so that it changes no statistics and draws no random numbers.
    """
    if torch.is_inference_mode_enabled():  # autograd records nothing, and such parameters cannot be trained
        return
    training, parameters = backbone.training, [p for p in backbone.parameters() if p.requires_grad]
    backbone.eval()
    with torch.enable_grad():
        pending = [result.grad_fn for result in forward()]
    backbone.train(training)
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [source for source, _ in node.next_functions]
    used = {node.variable for node in nodes if hasattr(node, "variable")}
    for parameter in parameters:
        if parameter not in used:
            # It stays in the optimiser, so that a stored optimiser state fits whether or not it was found unused.
            parameter.requires_grad_(False).is_unused = True  # type: ignore[attr-defined]


def has_published_weights(name: object) -> bool:
    return isinstance(name, str) and timm.is_model(name) and published_settings(name).has_weights


def quiet_transformers() -> Any:
    """The `transformers` library, without its reports on published layers that a model does not use."""
    transformers = require("transformers", "text")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def download_error(
    name: str, error: Exception, alternative: str = "To train from scratch instead, add model.weights=null."
) -> UserError:
    return UserError(
        f"Cannot get the weights of {name} ({str(error).strip().partition(chr(10))[0]}). Run once with a network "
        f"connection, or copy that machine's Hugging Face cache and set HF_HOME. {alternative}"
    )


def feature_width(backbone: Any) -> int:
    """The width of a timm model's pooled output."""
    return getattr(backbone, "head_hidden_size", backbone.num_features)


def _shrink_stem(backbone: Any, name: str) -> None:
    """For images of about 32 pixels: a 3x3 stem at stride 1, and no pooling after it."""
    if not isinstance(getattr(backbone, "conv1", None), nn.Conv2d) or not hasattr(backbone, "maxpool"):
        raise UserError(f"model.small_stem needs a ResNet with a plain stem, and {name} is none. Set it to false.")
    backbone.conv1 = nn.Conv2d(3, backbone.conv1.out_channels, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(backbone.conv1.weight, mode="fan_out", nonlinearity="relu")
    backbone.maxpool = nn.Identity()
