"""The image encoder, the token decoder, and the two nets that score links between vertex slots."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from project.engine.backbones import Normalise, UserBackbone, freeze_unused
from project.engine.batch_norm import SyncBatchNorm
from project.engine.distributed import gather_across_ranks
from project.errors import UserError
from project.tasks.polygon.dense.network import MAPS
from project.tasks.polygon.tokens import Vocabulary

_MAP_CELL = 4  # pixels of a map along a patch's side

KeysValues = tuple[Tensor, Tensor]  # each (B, heads, length, width / heads)


class SmallTrunk(nn.Sequential):
    """Four convolutions at stride 8, which learn simple shapes in a minute on a CPU."""

    def __init__(self, channels: tuple[int, int, int, int] = (16, 32, 64, 64), in_chans: int = 3) -> None:
        super().__init__()
        for inputs, outputs, stride in zip((in_chans, *channels), channels, (2, 2, 2, 1), strict=False):
            self.extend([nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()])

    def forward_features(self, images: Tensor) -> Tensor:
        return self(images)

    def forward_head(self, features: Tensor) -> Tensor:
        return features


class SpatialBackbone(UserBackbone):
    """The user's module as a source of feature maps or tokens. Of a list of them, the last is used."""

    def forward_features(self, images: Tensor) -> Tensor:
        return self._last(self(images))

    def probe(self, size: int, bands: int) -> Tensor:
        """Features of the right shape. Parameters that they do not depend on are taken out of training."""
        features = self._last(self.example_output(size, bands))
        images = features.new_zeros(2, bands, size, size)
        freeze_unused(self, lambda: [self.forward_features(images)])
        return features.cpu()

    @staticmethod
    def _last(output: Any) -> Tensor:
        features = output[-1] if isinstance(output, list | tuple) else output
        if not isinstance(features, Tensor) or features.ndim not in (3, 4):
            raise UserError(
                "The backbone must return feature maps (N, D, H, W) or tokens (N, T, D). Remove its pooling and head."
            )
        return features


class Layer(nn.TransformerDecoderLayer):
    """PyTorch's post-norm layer, in parts, so that keys and values can be kept from one token to the next."""

    def split(self, projected: Tensor, count: int) -> tuple[Tensor, ...]:
        """(B, T, count * width) to `count` of (B, heads, T, width / heads)."""
        return projected.unflatten(-1, (count, self.self_attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()

    def project_self(self, states: Tensor) -> tuple[Tensor, ...]:
        """The queries, keys and values of self-attention."""
        return self.split(F.linear(states, self.self_attn.in_proj_weight, self.self_attn.in_proj_bias), 3)

    def project_memory(self, memory: Tensor) -> KeysValues:
        cross, width = self.multihead_attn, memory.shape[-1]
        keys, values = self.split(F.linear(memory, cross.in_proj_weight[width:], cross.in_proj_bias[width:]), 2)
        return keys, values

    def attend(
        self, states: Tensor, queries: Tensor, keys_values: KeysValues, image: KeysValues, mask: Tensor | None
    ) -> Tensor:
        cross, width = self.multihead_attn, states.shape[-1]
        states = self.norm1(states + self.dropout1(self._attention(self.self_attn, queries, keys_values, mask)))
        (queries,) = self.split(F.linear(states, cross.in_proj_weight[:width], cross.in_proj_bias[:width]), 1)
        states = self.norm2(states + self.dropout2(self._attention(cross, queries, image, None)))
        return self.norm3(states + self.dropout3(self.linear2(self.dropout(self.linear1(states).relu()))))

    def _attention(self, module: Any, queries: Tensor, over: KeysValues, mask: Tensor | None) -> Tensor:
        mixed = F.scaled_dot_product_attention(queries, *over, mask, module.dropout if self.training else 0.0)
        return module.out_proj(mixed.transpose(1, 2).flatten(2))


class Decoder(nn.Module):
    def __init__(
        self, vocabulary: Vocabulary, width: int, layers: int, heads: int, feedforward: int, dropout: float
    ) -> None:
        super().__init__()
        self.pad = vocabulary.pad
        self.embedding = nn.Embedding(vocabulary.pad + 1, width)
        self.layers: Any = nn.ModuleList(
            Layer(width, heads, feedforward, dropout, batch_first=True) for _ in range(layers)
        )
        self.output = nn.Linear(width, vocabulary.pad + 1)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.xavier_uniform_(parameter)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 2 * vocabulary.slots + 1, width))
        self.dropout = nn.Dropout(dropout / 2)

    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        """The last layer's states (B, 2 * slots + 1, width), for as many tokens."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        mask = (positions[:, None] >= positions) & (tokens != self.pad)[:, None, None]
        states = self.dropout(self.embedding(tokens) + self.positions)
        for layer in self.layers:
            queries, *keys_values = layer.project_self(states)
            states = layer.attend(states, queries, keys_values, layer.project_memory(memory), mask)
        return states


class ScoreNet(nn.Module):
    """Scores every ordered pair of slots: (B, N, width) to (B, N, N).

    The first layer on [f_i; f_j] is a_i + b_j, so it and its batch statistics cost N rows and not N * N.
    """

    def __init__(self, width: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.layers: Any = nn.ModuleList(map(nn.Linear, [2 * width, *widths], [*widths, 1]))
        self.norms: Any = nn.ModuleList(map(nn.BatchNorm1d, widths))

    def forward(self, slots: Tensor) -> Tensor:
        first, norm = self.layers[0], self.norms[0]
        left, right = first.weight.chunk(2, 1)
        a, b = F.linear(slots, left, first.bias), F.linear(slots, right)
        mean, variance = self._statistics(a, b) if self.training else (norm.running_mean, norm.running_var)
        gain = norm.weight * (variance + norm.eps).rsqrt()
        a, b = ((a - mean) * gain + norm.bias).to(a.dtype), (b * gain).to(b.dtype)
        pairs = (a[:, :, None] + b[:, None]).flatten(0, 2).relu_()  # (B * N * N, widths[0])
        for layer, norm in zip(self.layers[1:-1], self.norms[1:], strict=True):
            if self.training:
                pairs = norm(layer(pairs)).relu_()
            else:
                gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
                bias = (layer.bias - norm.running_mean) * gain + norm.bias
                pairs = F.linear(pairs, layer.weight * gain[:, None], bias).relu_()
        return self.layers[-1](pairs).view(-1, slots.shape[1], slots.shape[1])

    def _statistics(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of a_i + b_j over all pairs and tiles. They also update the running ones."""
        norm, a, b = self.norms[0], _at_least_float32(a), _at_least_float32(b)
        means, within = a.mean(1) + b.mean(1), a.var(1, correction=0) + b.var(1, correction=0)
        if isinstance(norm, SyncBatchNorm):
            means, within = gather_across_ranks(torch.stack([means, within], 1)).unbind(1)
        mean, variance = means.mean(0), within.mean(0) + means.var(0, correction=0)
        count = len(means) * a.shape[1] ** 2
        with torch.no_grad():
            norm.num_batches_tracked += 1
            # Without a momentum, as weight averaging sets it, every batch counts equally.
            momentum = 1 / norm.num_batches_tracked.to(mean.dtype) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean, momentum)
            norm.running_var.lerp_(variance * count / (count - 1), momentum)
        return mean, variance


def _at_least_float32(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


class Pix2Poly(nn.Module):
    """Takes images (B, bands, size, size), uint8 or in 0..1. `with_maps` adds the dense head's maps, for training."""

    pool: Tensor

    def __init__(
        self,
        normalise: Normalise,
        backbone: Any,
        decoder: Decoder,
        vocabulary: Vocabulary,
        score_widths: Sequence[int],
        bands: int = 3,
        with_maps: bool = False,
    ) -> None:
        super().__init__()
        self.normalise, self.backbone, self.decoder, self.vocabulary = normalise, backbone, decoder, vocabulary
        self.bands, width = bands, decoder.embedding.embedding_dim
        _, patches, channels = self._patches(self._probe()).shape
        # Adaptive averaging of the channels, as a matrix, which every compiler and exporter handles well.
        self.register_buffer("pool", F.adaptive_avg_pool1d(torch.eye(channels), width), persistent=False)
        self.positions = nn.Parameter(0.02 * torch.randn(1, patches, width))
        self.successor, self.predecessor = ScoreNet(width, score_widths), ScoreNet(width, score_widths)
        self.dustbin = nn.Parameter(torch.tensor(1.0))
        self.map_output = nn.Linear(width, len(MAPS) * _MAP_CELL**2) if with_maps else None
        if with_maps and math.isqrt(patches) ** 2 != patches:
            raise UserError(f"model.dense_weight needs a square grid of patches, and the backbone gives {patches}.")

    def set_slots(self, slots: int) -> None:
        """Change the number of vertex slots. Those that remain keep their position embeddings."""
        positions, length = self.decoder.positions, 2 * slots + 1
        added = 0.02 * torch.randn(1, max(0, length - positions.shape[1]), positions.shape[2])
        positions.data = torch.cat([positions.data[:, :length], added.to(positions.data)], 1)
        self.vocabulary = replace(self.vocabulary, slots=slots)

    def encode(self, images: Tensor) -> Tensor:
        """What the decoder attends to: (B, patches, width)."""
        patches = self._patches(self.backbone.forward_features(self.normalise(images)))
        return self.decoder.dropout(patches @ self.pool + self.positions)

    def maps(self, memory: Tensor) -> Tensor:
        """The logits of `MAPS` (B, 3, size, size), which tell the encoder what matters long before the tokens can."""
        assert self.map_output is not None
        cells = self.map_output(memory).transpose(1, 2).unflatten(2, (math.isqrt(memory.shape[1]), -1))
        return F.interpolate(
            _at_least_float32(F.pixel_shuffle(cells, _MAP_CELL)), self.vocabulary.size, mode="bilinear"
        )

    def links(self, states: Tensor) -> Tensor:
        """How well slot j follows slot i, (B, N, N), from the decoder's states."""
        slots = (states[:, 1::2] + states[:, 2::2]) / 2
        return _at_least_float32(self.successor(slots)) + _at_least_float32(self.predecessor(slots)).transpose(1, 2)

    def forward(self, images: Tensor, tokens: Tensor, with_maps: bool = False) -> tuple[Tensor, ...]:
        """Teacher forcing: the logits that follow each of `tokens`, the link scores and, if asked for, the maps."""
        memory = self.encode(images)
        states = self.decoder(memory, tokens)
        return self.decoder.output(states), self.links(states), *([self.maps(memory)] if with_maps else [])

    def _patches(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            return features[:, getattr(self.backbone, "num_prefix_tokens", 0) :]
        if getattr(self.backbone, "output_fmt", None) == "NHWC":
            return features.flatten(1, 2)
        return features.flatten(2).transpose(1, 2)

    def _probe(self) -> Tensor:
        """Features of the right shape. The backbone's head is never run, so it is taken out of training."""
        if isinstance(self.backbone, SpatialBackbone):
            return self.backbone.probe(self.vocabulary.size, self.bands)
        trunk, size = self.backbone.eval(), self.vocabulary.size
        if type(trunk).__name__ == "VisionTransformer" and trunk.patch_embed.img_size == (size, size):
            features = torch.zeros(1, trunk.num_prefix_tokens + trunk.patch_embed.num_patches, trunk.num_features)
        else:
            with torch.no_grad():
                features = trunk.forward_features(torch.zeros(1, self.bands, size, size))
        if (pooled := trunk.forward_head(features.clone())).requires_grad:
            pooled.sum().backward()
        for parameter in trunk.train().parameters():
            if parameter.grad is not None:
                parameter.requires_grad_(False).grad = None
        return features
