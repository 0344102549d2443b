"""Fine-tuning a pretrained backbone gently: its first layers frozen, and the rest at falling learning rates."""

from collections.abc import Collection
from dataclasses import dataclass

from timm.models import group_parameters
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from project.engine.optim.optimizer import ParameterGroup


@dataclass
class FineTuning:
    """A task's arguments of these names.

    backbone_lr: the learning rate of the backbone's last layer; by default the optimiser's.
    layer_decay: the factor on it for each layer nearer the input.
    frozen_share: the share of the backbone's layers, from the input on, that are not trained.
    freeze_norms: whether batch norm keeps the statistics that it came with.
    """

    backbone_lr: float | None = None
    layer_decay: float = 1.0
    frozen_share: float = 0.0
    freeze_norms: bool = False

    def freeze(self, backbone: nn.Module, head: Collection[nn.Module] = ()) -> None:
        layers = backbone_layers(backbone, head) if self.frozen_share else []
        for layer in layers[: round(self.frozen_share * len(layers))]:
            for parameter in layer:
                parameter.requires_grad_(False)

    def set_norm_modes(self, backbone: nn.Module) -> None:
        """Call this after `train`. A frozen layer's statistics are frozen too."""
        for module in backbone.modules() if self.freeze_norms or self.frozen_share else ():
            if isinstance(module, _BatchNorm) and (self.freeze_norms or not _is_trained(module)):
                module.eval()

    def groups(
        self, modules: list[nn.Module], backbone: nn.Module, head: Collection[nn.Module], lr: float
    ) -> list[ParameterGroup]:
        """Groups for `modules`, among which `backbone`'s layers, apart from its `head`, have their own rates."""
        if self.backbone_lr is None and self.layer_decay == 1:
            return [ParameterGroup(modules)]
        layers, top = backbone_layers(backbone, head), lr if self.backbone_lr is None else self.backbone_lr
        rest = {p for module in modules for p in module.parameters()}.difference(*layers)
        rates = [(set(layer), top * self.layer_decay**depth) for depth, layer in enumerate(reversed(layers))]
        return [
            ParameterGroup(modules, only=rest),
            *(ParameterGroup(backbone, rate, only=part) for part, rate in rates),
        ]


def backbone_layers(backbone: nn.Module, head: Collection[nn.Module] = ()) -> list[list[nn.Parameter]]:
    """The parameters of each block, from the input on. In a module that is not timm's, each layer is a block."""
    skipped = {parameter for module in head for parameter in module.parameters()}
    if hasattr(backbone, "group_matcher"):
        matcher = backbone.group_matcher(coarse=False)  # type: ignore[operator]
        layers = [layer for _, layer in sorted(group_parameters(backbone, matcher, True).items())]
    else:
        layers = [list(module.parameters(recurse=False)) for module in backbone.modules()]
    return list(filter(None, ([parameter for parameter in layer if parameter not in skipped] for layer in layers)))


def _is_trained(module: nn.Module) -> bool:
    return all(parameter.requires_grad for parameter in module.parameters())
