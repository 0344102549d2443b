"""A small head on frozen image and text encoders. Each cell of the image proposes a box, and a phrase picks a cell.

Boxes are xyxy in shares of the input. Shapes: N images, P phrases of each, C cells, D channels.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from project.engine.backbones import Normalise
from project.tasks.grounding.network.context import BRANCHES, pool
from project.tasks.grounding.network.encoders import ImageEncoder
from project.tasks.grounding.network.text import TextEncoder

_SLOTS = 4  # selections of a phrase's words
_COSINE_SCALE = 40  # SigLIP's cosines vary by about the inverse of this within an image
_FEATURE_DROPOUT, _TEXT_DROPOUT = 0.3, 0.15


class Proposals(NamedTuple):
    """All that follows from the image alone."""

    boxes: torch.Tensor  # (N, C, 4)
    objectness: torch.Tensor  # (N, C)
    objects: torch.Tensor  # (N, C, D): what is in each box, and where it is
    members: torch.Tensor  # (N, C, C): each box's weights over the cells
    aligned: torch.Tensor  # (N, C, the text's width)


def cell_centres(side: int) -> torch.Tensor:
    """x and y (C, 2), row by row."""
    return (torch.cartesian_prod(*[torch.arange(side)] * 2).flip(1) + 0.5) / side


def centrality(cells: torch.Tensor, boxes: torch.Tensor, margin: float) -> torch.Tensor:
    """For boxes (..., 4), the log (..., C) of a Gaussian whose deviation is a quarter of each side, plus `margin`."""
    x1, y1, x2, y2 = boxes[..., None].unbind(-2)
    across = (cells[:, 0] - (x1 + x2) / 2) / ((x2 - x1) / 4 + margin)
    down = (cells[:, 1] - (y1 + y2) / 2) / ((y2 - y1) / 4 + margin)
    return -(across.square() + down.square()) / 2


def overlap_and_union(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Areas, for boxes (..., 4) that broadcast."""
    (x1, y1, x2, y2), (left, top, right, bottom) = first.unbind(-1), second.unbind(-1)
    overlap = (x2.minimum(right) - x1.maximum(left)).relu() * (y2.minimum(bottom) - y1.maximum(top)).relu()
    return overlap, (x2 - x1) * (y2 - y1) + (right - left) * (bottom - top) - overlap + 1e-9


class Standardise(nn.Module):
    """Centres and scales each channel. Pretrained features have large offsets, which slow the head's learning."""

    shift: torch.Tensor
    scale: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    @torch.no_grad()
    def fit(self, samples: torch.Tensor, wanted: torch.Tensor) -> None:
        """Rows of zeros are padding. `wanted` is a tensor, so that a step need not wait for the device."""
        samples = samples.to(self.scale)
        count = samples.any(1).sum()
        mean = samples.sum(0) / count
        squares = samples.square().sum(0) / count
        variance = (squares - mean.square()).relu()
        # Few samples, or equal ones, understate how much a channel varies.
        scale = variance.maximum(variance.mean() / 16).maximum(squares.mean() / 100).clamp(min=1e-12).rsqrt()
        self.scale.copy_(scale.where(wanted, self.scale))
        self.shift.copy_((-mean * scale).where(wanted, self.shift))

    def forward(self, features: torch.Tensor, weights: torch.Tensor | float = 1.0) -> torch.Tensor:
        return torch.addcmul(self.shift * weights, features, self.scale * weights)


class Proposer(nn.Module):
    """Convolutions give each cell a box. They also see where the cells lie that resemble it."""

    cells: torch.Tensor

    def __init__(self, inputs: int, side: int, width: int) -> None:
        super().__init__()
        self.side, self.widths = side, (width, width, width // 2)
        self.register_buffer("cells", cell_centres(side), persistent=False)
        self.standardise, self.project = Standardise(inputs), nn.Linear(inputs, sum(self.widths))
        self.sharpness = nn.Parameter(torch.tensor([8.0, 16.0]).log())
        self.moments = nn.Linear(2 + 4 * len(self.sharpness), width)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(4))
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=d, dilation=d, groups=4) for d in (1, 2, 4))
        self.mixes = nn.ModuleList(nn.Linear(width, width) for _ in self.convs)
        self.output = nn.Linear(width, 5)
        self.geometry = nn.Sequential(nn.Linear(10, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, features: torch.Tensor, aligned: torch.Tensor) -> Proposals:
        kept = F.dropout(torch.ones_like(features[:, :1], dtype=self.cells.dtype), _FEATURE_DROPOUT, self.training)
        hidden, content, keys = self.project(self.standardise(features, kept)).split(self.widths, 2)
        keys, cells = F.normalize(keys, dim=2), self.cells.expand(features.shape[0], -1, -1)
        similarity = (keys @ keys.mT).to(cells.dtype)
        hidden = hidden + self.moments(torch.cat([2 * cells - 1, *self._similar_cells(similarity)], 2))
        for norm, conv, mix in zip(self.norms, self.convs, self.mixes, strict=False):
            maps = conv(norm(hidden).unflatten(1, (self.side, self.side)).movedim(3, 1))
            hidden = hidden + mix(F.gelu(maps).movedim(1, 3).flatten(1, 2))
        outputs = self.output(self.norms[-1](hidden)).to(cells.dtype)
        reach = F.softplus(outputs[..., :4]) / 4
        boxes = torch.cat([cells - reach[..., :2], cells + reach[..., 2:]], 2)
        fixed = boxes.detach().clamp(0, 1)
        members = (centrality(self.cells, fixed, 0.02) + 5 * similarity.detach()).softmax(2)
        low, high = fixed.chunk(2, 2)
        geometry = self.geometry(4 * torch.cat([fixed, (low + high) / 2, high - low, cells], 2) - 2)
        return Proposals(boxes, outputs[..., 4], (content + members @ content) / 2 + geometry, members, aligned)

    def _similar_cells(self, similarity: torch.Tensor) -> list[torch.Tensor]:
        """The offset and the spread of each cell's look-alikes, which tell of its object's extent."""
        found = []
        with torch.autocast(similarity.device.type, enabled=False):
            for sharpness in self.sharpness.exp():
                moments = (sharpness * similarity).softmax(2) @ torch.cat([self.cells, self.cells.square()], 1)
                mean, squares = moments.chunk(2, 2)
                found += [5 * (mean - self.cells), 5 * (squares - mean.square() + 1e-4).sqrt()]
        return found


class LandmarkPooling(nn.Module):
    """LBYL-Net's landmark features, with a soft maximum: each group of channels looks over its own region."""

    regions: torch.Tensor

    def __init__(self, side: int, branches: Sequence[Sequence[str]]) -> None:
        super().__init__()
        each = torch.eye(side * side).view(1, -1, side, side)
        regions = [functools.reduce(torch.maximum, [pool(each, name) for name in names]) for names in branches]
        self.register_buffer("regions", torch.cat(regions).flatten(2).mT.contiguous(), persistent=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """(..., C, D) in and out."""
        groups = (2 * features).clamp(-20, 20).exp().chunk(len(self.regions), -1)
        pooled = [F.linear(group.mT, region) for region, group in zip(self.regions, groups, strict=True)]
        return torch.cat(pooled, -2).log().mT / 2


class Matcher(nn.Module):
    """Scores each proposal against a phrase: its sentence vector, selections of its words, and SigLIP's own match."""

    def __init__(
        self, inputs: int, side: int, width: int, *, word_fusion: bool, alignment: bool, context: str | None
    ) -> None:
        super().__init__()
        self.sentences, self.words = Standardise(inputs), Standardise(inputs)
        self.sentence = nn.Sequential(
            nn.Dropout(_TEXT_DROPOUT), nn.Linear(inputs, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.word_fusion, self.alignment = word_fusion, alignment
        if word_fusion:
            self.select = nn.Linear(inputs, _SLOTS, bias=False)
            self.word = nn.Sequential(nn.Dropout(_TEXT_DROPOUT), nn.Linear(inputs, width))
            self.slots = nn.ModuleList(nn.Linear(width, width) for _ in range(_SLOTS))
        if alignment:
            self.trust = nn.Linear(width, 1)
        narrow = width // 2
        self.reduce, self.film = nn.Linear(width, narrow), nn.Linear(width, 2 * narrow)
        self.mix, self.norm = nn.Linear(1 + _SLOTS * word_fusion + 2 * alignment, narrow), nn.LayerNorm(narrow)
        self.context = nn.Sequential(nn.Linear(narrow, narrow))
        if context:
            self.context.append(LandmarkPooling(side, BRANCHES[context]))
        self.output = nn.Sequential(nn.Linear(2 * narrow, narrow), nn.GELU(), nn.Linear(narrow, 1))

    def forward(self, proposals: Proposals, phrases: torch.Tensor) -> torch.Tensor:
        """Logits (N, P, C), for phrases (N, P, 1 + words, the text's width)."""
        objects, phrases = proposals.objects, phrases.to(proposals.boxes.dtype)
        sentence = self.sentence(self.sentences(phrases[:, :, 0]))
        queries = [sentence]
        if self.word_fusion:
            words, absent = self.words(phrases[:, :, 1:]), phrases[:, :, 1:].abs().amax(3, keepdim=True) == 0
            selected = self.word(self.select(words).masked_fill(absent, -1e4).softmax(2).mT @ words)
            queries += [slot(selected[:, :, number]) for number, slot in enumerate(self.slots)]
            sentence = sentence + selected.mean(2)
        maps = [query @ objects.mT * objects.shape[2] ** -0.5 for query in queries]
        # The other selections reach the score only through the context, and so are free to name landmarks.
        logits = proposals.objectness[:, None] + maps[0] + sum(maps[1:3]) / 2
        if self.alignment:
            cosines = F.normalize(phrases[:, :, 0], dim=2) @ proposals.aligned.to(phrases.dtype).mT
            match = _COSINE_SCALE * (cosines - cosines.mean(2, keepdim=True))
            maps += [match, match @ proposals.members.mT]
            logits = logits + 2 * F.softplus(self.trust(sentence)) * maps[-1]
        scale, shift = self.film(sentence)[:, :, None].chunk(2, 3)
        fused = torch.addcmul(shift + self.mix(torch.stack(maps, 3)), self.reduce(objects)[:, None], 1 + scale)
        fused = F.gelu(self.norm(fused))
        return logits + self.output(torch.cat([fused, self.context(fused)], 3))[..., 0]


def vote(boxes: torch.Tensor, logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `count` likeliest objects (N, count, 4) and their probabilities, from boxes (N, C, 4) and logits (N, C).

    An object has many cells, so its probability is that of all boxes that agree with it, and its box is their mean.
    """
    # The ONNX optimiser writes an invalid graph for a second `clamp` of the same tensor.
    boxes, left, found, scores = F.hardtanh(boxes, 0.0, 1.0), logits.softmax(1), [], []
    overlap, union = overlap_and_union(boxes[:, :, None], boxes[:, None])
    agreement = ((overlap / union - 0.25) * 2).clamp(0, 1)
    for _ in range(count):
        score, best = (agreement * left[:, None]).sum(2).max(1)
        agrees = agreement.gather(1, best[:, None, None].expand(-1, 1, boxes.shape[1]))[:, 0]
        weights = (agrees * (left + 1e-12))[..., None]
        found.append((weights * boxes).sum(1) / weights.sum(1).clamp(min=1e-20))
        scores.append(score)
        left = left * (1 - agrees)
    return torch.stack(found, 1), torch.stack(scores, 1)


class FrozenNet(nn.Module):
    """It has `LBYLNet`'s methods for predicting."""

    candidates_per_box = 3
    calibrated: torch.Tensor

    def __init__(
        self,
        normalise: Normalise,
        backbone: ImageEncoder,
        text: TextEncoder,
        size: int,
        *,
        width: int,
        word_fusion: bool,
        alignment: bool,
        context: str | None,
    ) -> None:
        super().__init__()
        self.normalise, self.backbone, self.text, self.size = normalise, backbone, text, size
        backbone.requires_grad_(False)
        text.requires_grad_(False)
        self.proposer = Proposer(backbone.width, backbone.side, width)
        self.matcher = Matcher(
            text.width, backbone.side, width, word_fusion=word_fusion, alignment=alignment, context=context
        )
        self.register_buffer("calibrated", torch.tensor(0.0))

    def calibrate_once(self, features: torch.Tensor, phrases: torch.Tensor) -> None:
        """Take the channels' statistics from what `backbone` and `text` gave, unless the head already has some."""
        words, fresh = phrases[:, 1:].flatten(0, 1), self.calibrated == 0
        self.proposer.standardise.fit(features[..., : self.backbone.width].flatten(0, 1), fresh)
        self.matcher.sentences.fit(phrases[:, 0], fresh)
        self.matcher.words.fit(words, fresh)
        self.calibrated.fill_(1)

    def image_features(self, images: torch.Tensor) -> torch.Tensor:
        """Take RGB images (N, 3, S, S), uint8 or in 0..1."""
        return self.backbone(self.normalise(images))

    def propose(self, features: torch.Tensor) -> Proposals:
        return self.proposer(features[..., : self.backbone.width], features[..., self.backbone.width :])

    def encode_image(self, images: torch.Tensor) -> Proposals:
        return self.propose(self.image_features(images))

    def find(self, encoded: Sequence[torch.Tensor], phrases: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
        """For N pairs, the likeliest boxes (N, count, 4) in input pixels, and their probabilities."""
        proposals = Proposals(*encoded)
        boxes, scores = vote(proposals.boxes, self.matcher(proposals, phrases[:, None])[:, 0], count)
        return boxes * self.size, scores

    def forward(self, images: torch.Tensor, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        boxes, scores = self.find(self.encode_image(images), self.text(tokens), 1)
        return boxes[:, 0], scores[:, 0]


def encoders_are_frozen(net: FrozenNet) -> bool:
    """A callback may thaw them."""
    return not any(parameter.requires_grad for part in (net.backbone, net.text) for parameter in part.parameters())


@torch.no_grad()
def round_to_half(encoder: nn.Module) -> None:
    """Round published weights so that `half_encoders` can store them."""
    for parameter in encoder.parameters():
        parameter.copy_(parameter.half())


def half_encoders(net: FrozenNet, prefix: str) -> dict[str, torch.Tensor]:
    """The encoders' weights in float16, which halves a checkpoint. Any that training has changed are left out."""
    weights = {
        name: parameter.detach()
        for part in ("backbone", "text")
        for name, parameter in getattr(net, part).named_parameters(prefix + part, remove_duplicate=False)
    }
    halves = {name: weight.half() for name, weight in weights.items()}
    return {name: half for name, half in halves.items() if (half == weights[name]).all()}
