"""Greedy decoding of a batch of tiles, with the encoder run once and keys and values kept."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from project.tasks.polygon.network import Pix2Poly
from project.tasks.polygon.shapes import Geometry
from project.tasks.polygon.tokens import Found, Vocabulary

# By whether the device is a CPU, which is fastest on what fits its cache and loses nothing by looking at results.
_TILES_AT_ONCE = {True: 4, False: 64}
_STEPS_BETWEEN_LOOKS = {True: 2, False: 8}
_PAIRS_AT_ONCE = {True: 2**15, False: 2**21}
_WORTH_DROPPING = 0.25  # the share of finished tiles that repays copying the others' keys and values


class Decoded(NamedTuple):
    """One tile. `confidence` is the probability of each slot's y token, and `links` the (N, N) scores."""

    tokens: np.ndarray
    confidence: np.ndarray
    links: np.ndarray

    def successors(self) -> np.ndarray:
        # Sinkhorn only adds offsets to rows and columns, which cannot change the best assignment.
        return linear_sum_assignment(np.nan_to_num(self.links), maximize=True)[1]

    def found(self, vocabulary: Vocabulary, geometry: Geometry) -> Found:
        return vocabulary.assemble(self.tokens, self.successors(), self.confidence, geometry)


def decode(net: Pix2Poly, images: Tensor) -> list[Decoded]:
    cpu = images.device.type == "cpu"
    memory = torch.cat([net.encode(part) for part in images.split(_TILES_AT_ONCE[cpu] * _small(net))])
    tokens, confidence = greedy(net, memory)
    # Unused slots take part in the assignment, so one parallel pass gives them the states that training gave them.
    size = max(1, _PAIRS_AT_ONCE[cpu] // net.vocabulary.slots**2)
    chunks = zip(memory.split(size), tokens[:, :-1].split(size), strict=True)
    links = torch.cat([net.links(net.decoder(*chunk)) for chunk in chunks])
    return list(map(Decoded, tokens.cpu().numpy(), confidence.cpu().numpy(), links.cpu().numpy()))


def _small(net: Pix2Poly) -> int:
    """How many of this network's tiles have the pixels of a full-sized one."""
    return max(1, (224 // net.vocabulary.size) ** 2)


def legal(logits: Tensor, place: int, vocabulary: Vocabulary) -> Tensor:
    """The likeliest token that may follow position `place`: a coordinate or, after a whole vertex, EOS."""
    best, token = logits[:, : vocabulary.bins].max(1)
    return token if place % 2 else torch.where(logits[:, vocabulary.eos] > best, vocabulary.eos, token)


def greedy(net: Pix2Poly, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens (B, 2N + 2), with PAD after EOS, and each slot's confidence (B, N)."""
    decoder, vocabulary, device = net.decoder, net.vocabulary, memory.device
    count, length = len(memory), 2 * vocabulary.slots
    tokens = torch.full((count, length + 2), vocabulary.eos, device=device)
    tokens[:, 0] = vocabulary.bos
    confidence = torch.zeros(count, vocabulary.slots, device=device)
    images = [torch.stack(layer.image(memory)) for layer in decoder.layers]  # each (2, B, heads, patches, D)
    caches = [image.new_empty(*image.shape[:3], length, image.shape[4]) for image in images]
    active, token = torch.arange(count, device=device), tokens[:, 0]
    running = torch.ones(count, dtype=torch.bool, device=device)
    for place in range(length):
        states = (decoder.embedding(token) + decoder.positions[0, place])[:, None]
        for layer, cache, image in zip(decoder.layers, caches, images, strict=True):
            queries, *own = layer.own(states)
            cache[:, :, :, place : place + 1] = torch.stack(own)
            states = layer.attend(states, queries, cache[:, :, :, : place + 1].unbind(), image.unbind(), None)
        logits = decoder.output(states[:, 0]).float()
        tokens[active, place + 1] = token = legal(logits, place, vocabulary)
        if place % 2:
            continue
        confidence[active, place // 2] = logits.softmax(1).gather(1, token[:, None])[:, 0]
        running &= token != vocabulary.eos
        if place % _STEPS_BETWEEN_LOOKS[device.type == "cpu"] == 0:
            left = running.nonzero()[:, 0]
            if not len(left):
                break
            if len(left) <= (1 - _WORTH_DROPPING) * len(active):
                active, token, running = active[left], token[left], running[left]
                images, caches = [image[:, left] for image in images], [cache[:, left] for cache in caches]
    ended = (tokens == vocabulary.eos).cumsum(1) > 0
    tokens[:, 1:].masked_fill_(ended[:, :-1], vocabulary.pad)
    return tokens, confidence.masked_fill(ended[:, 1:-1:2], 0)
