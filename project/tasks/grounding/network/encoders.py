"""The pretrained encoders of the frozen model: features for each cell of an image, and for each word of a phrase."""

import json
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from project.engine.backbones import quiet_transformers
from project.errors import UserError
from project.tasks.grounding.network.lbyl import feature_levels, taps_of
from project.tasks.grounding.network.text import TextEncoder, Transformer, fetching, model_config
from project.tasks.grounding.words import PADDING

MAX_WORDS = 20  # tokens with features of their own; the sentence vector has read all


def _standardised(states: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(states, states.shape[-1:])


class ImageEncoder(nn.Module):
    """Maps normalised images to (N, side * side, width + aligned_width).

    The last `aligned_width` channels are a unit vector in the space of the matching text encoder's sentences.
    """

    side: int
    width: int
    aligned_width = 0

    def train(self, mode: bool = True) -> Self:
        """A frozen encoder has no dropout, and keeps its statistics."""
        return super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))


class MapEncoder(ImageEncoder):
    """A timm network or the user's module: its map nearest to stride 16, and its last one if that is another."""

    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.model, self.pretrained_cfg = model, getattr(model, "pretrained_cfg", {})
        taps, channels = taps_of(model)
        widths = dict(zip(taps[1::-1], channels[1::-1], strict=True))
        self.taps, self.width = list(widths), sum(widths.values())
        with torch.no_grad():
            self.side = feature_levels(model.eval(), torch.zeros(1, 3, size, size), self.taps)[0].shape[2]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        levels = [
            maps if maps.shape[2] == self.side else F.interpolate(maps, (self.side, self.side), mode="bilinear")
            for maps in feature_levels(self.model, images, self.taps)
        ]
        return torch.cat([_standardised(maps.flatten(2).mT) for maps in levels], 2)


class SiglipImages(ImageEncoder):
    """SigLIP's image tower. Its middle layers know more of shapes and colours than its last, which is aligned."""

    window: torch.Tensor

    def __init__(self, vision: dict[str, Any], size: int, pretrained: bool) -> None:
        super().__init__()
        config, kind = model_config(vision), quiet_transformers().SiglipVisionModel
        with fetching(vision["name"], "backbone"):
            model = kind.from_pretrained(vision["name"], config=config) if pretrained else kind(config)
        self.model = getattr(model, "vision_model", model).float()  # older versions of transformers wrap it
        self.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
        self.side, self.resizes = size // config.patch_size, size != config.image_size
        self.layers = config.num_hidden_layers // 2, 3 * config.num_hidden_layers // 4
        self.width, self.aligned_width = 2 * config.hidden_size, config.hidden_size
        cells = torch.cartesian_prod(*[torch.arange(float(self.side))] * 2)
        self.register_buffer("window", -(cells[:, None] - cells).square().sum(2) / 2, persistent=False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        result = self.model(images, output_hidden_states=True, interpolate_pos_encoding=self.resizes)
        # The head that pools a whole image into its embedding here pools a Gaussian window around each cell.
        head, cells = self.model.head, result.last_hidden_state
        pooled = head.attention(head.probe.expand_as(cells), cells, cells, attn_mask=self.window)[0]
        aligned = F.normalize(pooled + head.mlp(head.layernorm(pooled)), dim=2)
        return torch.cat([*(_standardised(result.hidden_states[layer]) for layer in self.layers), aligned], 2)


def describe_siglip(name: str) -> dict[str, Any]:
    """The image tower's settings, as plain values from which it is rebuilt offline."""
    with fetching(name, "backbone") as transformers:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != "siglip":
        raise UserError(f"model.backbone: {name} is no SigLIP model of a fixed resolution. Give one, or a timm name.")
    return {"name": name, "config": json.loads(config.vision_config.to_json_string(use_diff=False))}


def _with_words(sentences: torch.Tensor, states: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    words = (states[:, : tokens.shape[1]] * (tokens != PADDING)[..., None])[:, :MAX_WORDS]
    return torch.cat([sentences[:, None], F.pad(words, (0, 0, 0, MAX_WORDS - words.shape[1]))], 1)


class TransformerWords(Transformer):
    """Gives (N, 1 + MAX_WORDS, width): the sentence, then its tokens, then zeros."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = tokens != PADDING
        states = self.model(tokens.where(mask, self.filler), attention_mask=mask.long()).last_hidden_state
        return _with_words((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), states, tokens)


class SiglipWords(TextEncoder):
    """As `TransformerWords`, with SigLIP's text tower. It reads its padding too, so that has its trained length."""

    def __init__(self, text: dict[str, Any], pretrained: bool) -> None:
        super().__init__()
        config, kind = model_config(text), quiet_transformers().SiglipTextModel
        with fetching(text["name"]):
            model = kind.from_pretrained(text["name"], config=config) if pretrained else kind(config)
        self.model = getattr(model, "text_model", model).float()
        self.width, self.length, self.filler = config.hidden_size, config.max_position_embeddings, text["filler"]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        ids = F.pad(tokens.where(tokens != PADDING, self.filler), (0, self.length - tokens.shape[1]), value=self.filler)
        result = self.model(ids, output_hidden_states=True)
        # Only the last position is trained to mean anything in the end, so the words come from the first layers.
        early = result.hidden_states[: (len(result.hidden_states) + 1) // 2]
        states = torch.stack([_standardised(layer[:, :MAX_WORDS]) for layer in early]).mean(0)
        return _with_words(result.pooler_output, states, tokens[:, :MAX_WORDS])
