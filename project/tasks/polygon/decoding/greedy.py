"""Greedy search with a key-value cache that grows by a token at each step, which is the fastest way on a CPU."""

import torch
from torch import Tensor

from project.tasks.polygon.network import Pix2Poly
from project.tasks.polygon.tokens import Vocabulary

_WORTH_DROPPING = 0.25  # the share of finished tiles that repays copying the others' keys and values


def legal(logits: Tensor, position: int | Tensor, vocabulary: Vocabulary) -> Tensor:
    """The likeliest token that may follow `position`: a coordinate or, after a whole vertex, EOS."""
    best, token = logits[:, : vocabulary.bins].max(1)
    return token.masked_fill((logits[:, vocabulary.eos] > best) & (position % 2 == 0), vocabulary.eos)


def empty_sequences(count: int, vocabulary: Vocabulary, device: torch.device) -> tuple[Tensor, Tensor]:
    """Tokens (B, 2N + 2) that are BOS and then all EOS, and a confidence (B, N) of 0."""
    tokens = torch.full((count, 2 * vocabulary.slots + 2), vocabulary.eos, device=device)
    tokens[:, 0] = vocabulary.bos
    return tokens, torch.zeros(count, vocabulary.slots, device=device)


def pad_after_eos(tokens: Tensor, confidence: Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    ended = (tokens == vocabulary.eos).cumsum(1) > 0
    tokens[:, 1:].masked_fill_(ended[:, :-1], vocabulary.pad)
    return tokens, confidence.masked_fill(ended[:, 1:-1:2], 0)


def greedy(net: Pix2Poly, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens (B, 2N + 2), with PAD after EOS, and each slot's confidence (B, N)."""
    decoder, vocabulary, device = net.decoder, net.vocabulary, memory.device
    count, length = len(memory), 2 * vocabulary.slots
    tokens, confidence = empty_sequences(count, vocabulary, device)
    images = [torch.stack(layer.project_memory(memory)) for layer in decoder.layers]  # each (2, B, heads, patches, D)
    caches = [image.new_empty(*image.shape[:3], length, image.shape[4]) for image in images]
    active, token = torch.arange(count, device=device), tokens[:, 0]
    running = torch.ones(count, dtype=torch.bool, device=device)
    for position in range(length):
        states = (decoder.embedding(token) + decoder.positions[0, position])[:, None]
        for layer, cache, image in zip(decoder.layers, caches, images, strict=True):
            queries, *keys_values = layer.project_self(states)
            cache[:, :, :, position : position + 1] = torch.stack(keys_values)
            states = layer.attend(states, queries, cache[:, :, :, : position + 1].unbind(), image.unbind(), None)
        logits = decoder.output(states[:, 0]).float()
        tokens[active, position + 1] = token = legal(logits, position, vocabulary)
        if position % 2:
            continue
        confidence[active, position // 2] = logits.softmax(1).gather(1, token[:, None])[:, 0]
        running &= token != vocabulary.eos
        left = running.nonzero()[:, 0]
        if not len(left):
            break
        if len(left) <= (1 - _WORTH_DROPPING) * len(active):
            active, token, running = active[left], token[left], running[left]
            images, caches = [image[:, left] for image in images], [cache[:, left] for cache in caches]
    return pad_after_eos(tokens, confidence, vocabulary)
