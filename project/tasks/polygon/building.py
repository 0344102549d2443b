"""Creating either head's network from the task's settings and facts."""

from typing import Any

from torch import nn

from project.engine.arguments import construct
from project.engine.backbones import BackboneSpec, Normalise, UserBackbone, create_backbone, published_settings
from project.errors import UserError
from project.tasks.polygon.dense.network import DenseNet
from project.tasks.polygon.geo.mosaic import ImageryProfile
from project.tasks.polygon.network import Decoder, Pix2Poly, SmallTrunk, SpatialBackbone
from project.tasks.polygon.tokens import Vocabulary

_FINEST, _COARSEST = 4, 16  # strides; a trunk's last stage has half of its weights, and adds little to a crop


def sequence_network(spec: BackboneSpec, settings: Any, facts: dict[str, Any], pretrained: bool) -> Pix2Poly:
    if settings.width % settings.heads:
        raise UserError(f"model.heads={settings.heads} must divide model.width={settings.width}.")
    vocabulary, bands = Vocabulary(facts["image_size"], facts["bins"], facts["slots"]), _bands(facts)
    if isinstance(spec.backbone, nn.Module):
        backbone: nn.Module = SpatialBackbone(spec.backbone)
    else:
        backbone = _named_backbone(spec, pretrained, vocabulary.size, bands, num_classes=0)
    normalise = _normalise(backbone, settings, bands)
    decoder = Decoder(
        vocabulary, settings.width, settings.layers, settings.heads, settings.feedforward, settings.dropout
    )
    return Pix2Poly(normalise, backbone, decoder, vocabulary, settings.score_widths, bands, settings.dense_weight > 0)


def dense_network(spec: BackboneSpec, settings: Any, facts: dict[str, Any], pretrained: bool) -> DenseNet:
    size, bands, fixed_size = facts["crop_size"], _bands(facts), False
    if isinstance(spec.backbone, nn.Module):
        backbone: nn.Module = UserBackbone(spec.backbone)
    elif spec.backbone == "small":
        backbone = _named_backbone(spec, pretrained, size, bands)
    else:
        fixed_size = published_settings(str(spec.backbone)).fixed_input_size
        try:
            stages: Any = _named_backbone(spec, False, size, bands, features_only=True).feature_info
        except RuntimeError as error:
            raise UserError(f"model.backbone={spec.backbone} gives no feature maps. Choose another.") from error
        strides = dict(zip(stages.out_indices, stages.reduction(), strict=True))
        kept = [index for index, stride in strides.items() if _FINEST <= stride <= _COARSEST] or list(strides)
        backbone = _named_backbone(spec, pretrained, size, bands, features_only=True, out_indices=kept)
    if settings.freeze_depthwise:
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
                layer.requires_grad_(False)
    return DenseNet(_normalise(backbone, settings, bands), backbone, bands, settings.dense_width, size, fixed_size)


def _bands(facts: dict[str, Any]) -> int:
    return ImageryProfile(**facts["look"]).channels


def _named_backbone(spec: BackboneSpec, pretrained: bool, size: int, bands: int, **arguments: Any) -> Any:
    given = ({} if bands == 3 else {"in_chans": bands}) | (spec.backbone_args or {})
    if spec.backbone != "small":
        return create_backbone(str(spec.backbone), pretrained, size, False, **arguments | given)
    if pretrained:
        raise UserError("model.backbone=small has no pretrained weights. Add model.weights=null.")
    return construct(SmallTrunk, given, "model.backbone_args")


def _normalise(backbone: nn.Module, settings: Any, bands: int) -> Normalise:
    """Beyond three bands the statistics repeat, as timm repeats the first layer's weights."""
    usual = Normalise.of(
        backbone.model if isinstance(backbone, UserBackbone) else backbone, settings.mean, settings.std
    )
    for name in ("mean", "std"):
        setattr(usual, name, getattr(usual, name).repeat(bands, 1, 1)[:bands].clone())
    return usual
