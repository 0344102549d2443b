"""AdaMPI's predictor: from a photo (N, 3, H, W) and its disparity (N, 1, H, W), both in 0..1, to S planes."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.engine.backbones import BackboneSpec, Normalise, UserBackbone, create_backbone
from project.errors import UserError
from project.tasks.view_synthesis.layers import Gated, GatedBlock, Plain, Shrinking, doubled, fold, per_plane
from project.tasks.view_synthesis.rendering.planes import FARTHEST, NEAREST, Planes

STRIDE, SMALLEST = 32, 64  # the sides of a training image are multiples of the one, from the other on
FEATURE_STRIDES = [2, 4, 8, 16, 32]
SCALES = 4
_HEADS = 4
_CHUNK_PIXELS = 2**20  # of all planes that are decoded at once when predicting


class Prediction(NamedTuple):
    scales: list[Planes]  # full size first, then halved each time
    masks: Tensor  # (N, S, H, W), summing to 1 over the planes


def scaled(widths: Sequence[int], factor: float) -> list[int]:
    return [max(4, 4 * round(width * factor / 4)) for width in widths]


class PlaneAdjustment(nn.Module):
    """Moves evenly spaced planes to where the scene needs them."""

    def __init__(self, planes: int, factor: float) -> None:
        super().__init__()
        *widths, hidden = scaled((8, 16, 32, 64, 128, 32), factor)
        self.planes = planes
        self.blocks = nn.Sequential(*(Shrinking(*pair) for pair in itertools.pairwise([5, *widths])))
        self.attention, self.fusion = nn.Linear(widths[-1], 3 * widths[-1]), nn.Linear(widths[-1], widths[-1])
        self.head = nn.Sequential(nn.Linear(widths[-1], hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def initial(self, device: torch.device) -> Tensor:
        return torch.linspace(NEAREST, FARTHEST, self.planes + 2, device=device)[1:-1]

    def forward(self, rgbd: Tensor) -> Tensor:
        """Disparities (N, S), neither sorted nor clamped."""
        initial = self.initial(rgbd.device)
        small = F.interpolate(rgbd, (rgbd.shape[2] // 4, rgbd.shape[3] // 4), mode="bilinear", align_corners=True)
        shared = per_plane(small).expand(-1, self.planes, -1, -1, -1)
        inputs = torch.cat([shared, initial[:, None, None, None].expand_as(shared[..., :1])], -1)
        tokens = self.blocks(fold(inputs)).mean((2, 3)).unflatten(0, (-1, self.planes))
        query, key, value = self.attention(tokens).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1) @ value
        return initial + self.head(self.fusion(mixed.transpose(1, 2).flatten(2))).squeeze(2).float() / self.planes


class FeatureMasks(nn.Module):
    """A U-Net that says how much each pixel belongs to a plane."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        widths = scaled((16, 32, 64, 128), factor)
        pairs = list(itertools.pairwise(widths))
        self.first = Plain(5, widths[0])
        self.down = nn.ModuleList(Plain(narrow, wide, 2) for narrow, wide in pairs)
        self.middle = Plain(widths[-1], widths[-1])
        self.up = nn.ModuleList(Plain(wide + narrow, narrow) for narrow, wide in reversed(pairs))
        self.last = Plain(widths[0], 1)

    def forward(self, rgbd: Tensor, disparities: Tensor) -> Tensor:
        """Logits (N, S, H, W)."""
        skips = [self.first.over_planes(rgbd, disparities)]
        for layer in self.down:
            skips.append(layer(skips[-1]))
        x = self.middle(skips.pop())
        for layer in self.up:
            x = layer(torch.cat([doubled(x), skips.pop()], 1))
        return self.last(x).float().reshape(-1, disparities.shape[1], *rgbd.shape[2:])


class Neck(nn.Module):
    """Widens what the deepest features see, once per image."""

    def __init__(self, width: int) -> None:
        super().__init__()
        shapes = [(width, width, 1), (width, width // 2, 3), (width // 2, width // 2, 3), (width // 2, width, 1)]
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Conv2d(*shape, padding=shape[2] // 2, bias=False), nn.BatchNorm2d(shape[1]))
            for shape in shapes
        )

    def forward(self, x: Tensor) -> Tensor:
        sizes = []
        for number, layer in enumerate(self.layers):
            if number < 2:
                sizes.append(x.shape[2:])
                x = F.max_pool2d(x, 3, 2, 1)
            else:
                height, width = sizes.pop()
                x = F.interpolate(x, scale_factor=2)[..., :height, :width]
            x = F.leaky_relu(layer(x), 0.1)
        return x


class Decoder(nn.Module):
    """Paints each plane from the image's features, masked to what lies at and behind it. Level 0 is full size."""

    def __init__(self, features: Sequence[int], factor: float) -> None:
        super().__init__()
        widths = scaled((12, 24, 48, 96, 192), factor)
        masked = [width + 2 for width in features]
        self.before = nn.ModuleList(map(GatedBlock, [*widths[1:], masked[-1]], widths))
        self.after = nn.ModuleList(GatedBlock(w + skip, w) for w, skip in zip(widths, [0, *masked[:-1]], strict=True))
        self.heads = nn.ModuleList(Gated(width, 4) for width in widths[:SCALES])

    def forward(self, features: list[Tensor], masks: Tensor, through: Tensor, scales: int) -> list[list[Tensor]]:
        """Colour and density at the first `scales`. `through` is the running sum of all `masks`, up to each plane."""
        pyramid = [(masks, through)]
        for _ in features:
            pyramid.append((F.avg_pool2d(pyramid[-1][0], 2), F.avg_pool2d(pyramid[-1][1], 2)))
        x = self._masked(features[-1], *pyramid[-1])
        outputs: list[list[Tensor]] = []
        for level in reversed(range(len(features))):
            x = self.before[level](x)
            x = F.interpolate(x, scale_factor=2).to(x.dtype)
            if level:
                x = torch.cat([x, self._masked(features[level - 1], *pyramid[level]).to(x.dtype)], 1)
            x = self.after[level](x)
            if level < scales:
                raw = self.heads[level](x).float().contiguous().unflatten(0, (-1, masks.shape[1]))
                colour, density = raw.split([3, 1], 2)
                outputs.insert(0, [colour.sigmoid(), (density.squeeze(2) * pyramid[level][1]).relu() + 1e-4])
        return outputs

    @staticmethod
    def _masked(feature: Tensor, mask: Tensor, through: Tensor) -> Tensor:
        context, mask = (1 - through + mask)[..., None].to(feature.dtype), mask[..., None].to(feature.dtype)
        return fold(torch.cat([per_plane(feature) * context, context, mask], -1))


class PyramidBackbone(UserBackbone):
    """The user's module as the encoder."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        features = self.example_output(SMALLEST, channels=4)
        parts = features if isinstance(features, list | tuple) else []
        shapes = [part.shape for part in parts if isinstance(part, Tensor)]
        if [tuple(shape[2:]) for shape in shapes] != [(SMALLEST // stride,) * 2 for stride in FEATURE_STRIDES]:
            raise UserError("The backbone must return a list of five maps (N, C, h, w), at strides 2, 4, 8, 16 and 32.")
        self.channels = [shape[1] for shape in shapes]


def create_encoder(spec: BackboneSpec, pretrained: bool) -> nn.Module:
    if isinstance(spec.backbone, nn.Module):
        return PyramidBackbone(spec.backbone)
    arguments: dict[str, Any] = {"in_chans": 4, "features_only": True} | (spec.backbone_args or {})
    backbone = create_backbone(str(spec.backbone), pretrained, **arguments)
    if (strides := backbone.feature_info.reduction()) != FEATURE_STRIDES:
        raise UserError(
            f"model.backbone={spec.backbone} has features at strides {strides}, and the decoder needs 2, 4, 8, 16 "
            "and 32. Choose a ResNet, RegNet, EfficientNet or MobileNet."
        )
    return backbone


class Predictor(nn.Module):
    """`backbone` takes four channels and returns features at strides 2 to 32. `factor` scales the other parts."""

    def __init__(self, backbone: Any, planes: int, factor: float = 1.0) -> None:
        super().__init__()
        widths = backbone.channels if isinstance(backbone, PyramidBackbone) else backbone.feature_info.channels()
        self.adjustment, self.masks = PlaneAdjustment(planes, factor), FeatureMasks(factor)
        self.normalise, self.backbone = Normalise.of(backbone), backbone
        self.neck, self.decoder = Neck(widths[-1]), Decoder(widths, factor)

    def appearance_modules(self) -> list[nn.Module]:
        """The parts that give the planes their colour and density."""
        return [self.backbone, self.neck, self.decoder]

    def features(self, image: Tensor, disparity: Tensor) -> list[Tensor]:
        *features, deepest = self.backbone(_joined(self.normalise(image), disparity))
        return [*features, self.neck(deepest)]

    def predict(self, image: Tensor, disparity: Tensor, paint: bool = True, adjust: bool = True) -> Prediction:
        """For training. Unless `paint`, the planes are grey fog; unless `adjust`, their disparities get no gradient."""
        rgbd = _joined(image, disparity)
        with torch.set_grad_enabled(adjust and torch.is_grad_enabled()):
            disparities = self.adjustment(rgbd)
        masks = self.masks(rgbd, disparities).softmax(1)
        if not paint:
            fog = torch.full_like(masks, 0.5)
            return Prediction([Planes(fog[:, :, None].expand(-1, -1, 3, -1, -1), fog, disparities)], masks)
        outputs = self.decoder(self.features(image, disparity), masks, masks.cumsum(1), SCALES)
        return Prediction([Planes(colour, density, disparities) for colour, density in outputs], masks)

    def forward(self, image: Tensor, disparity: Tensor) -> Planes:
        """The full-size planes for an image of any size, a few at a time. This is for evaluation mode."""
        height, width = image.shape[2:]
        below, right = (max(SMALLEST - side, -side % STRIDE) for side in (height, width))
        image, disparity = (F.pad(part, (0, right, 0, below), mode="replicate") for part in (image, disparity))
        rgbd = _joined(image, disparity)
        chunk = max(1, _CHUNK_PIXELS // ((height + below) * (width + right)))
        disparities = self.adjustment(rgbd)
        masks = torch.cat([self.masks(rgbd, part) for part in disparities.split(chunk, 1)], 1).softmax(1)
        features = self.features(image, disparity)
        parts = zip(masks.split(chunk, 1), masks.cumsum(1).split(chunk, 1), strict=True)
        outputs = [self.decoder(features, mask, through, 1)[0] for mask, through in parts]
        colour, density = (torch.cat(part, 1)[..., :height, :width] for part in zip(*outputs, strict=True))
        return Planes(colour, density, disparities.clamp(FARTHEST, NEAREST))


def _joined(image: Tensor, disparity: Tensor) -> Tensor:
    return torch.cat([image, disparity], 1).contiguous(memory_format=torch.channels_last)
