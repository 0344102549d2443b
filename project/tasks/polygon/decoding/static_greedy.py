"""Greedy search on static shapes, for GPUs: a preallocated key-value cache, with the position as a tensor."""

from functools import partial

import torch
from torch import Tensor

from project.tasks.polygon.decoding.cuda_graphs import GraphCache
from project.tasks.polygon.decoding.greedy import empty_sequences, legal, pad_after_eos
from project.tasks.polygon.network import Pix2Poly

_BATCH_BUCKETS = (16, 32, 64, 128)  # and then the multiples of the last
_LENGTH_MULTIPLE = 128
_STEPS_PER_SYNC = 16  # even, so that a block of steps holds whole vertices


def batch_bucket(count: int) -> int:
    """The batch size that `count` tiles are padded to."""
    return next((size for size in _BATCH_BUCKETS if size >= count), count + -count % _BATCH_BUCKETS[-1])


class StaticGreedy:
    """Gives the results of `greedy`. It keeps its buffers and CUDA graphs from one batch to the next.

    A step runs on the buffers' first rows and positions, so all shapes share one allocation. The graphs hold the
    addresses of the weights: make a new search after moving the network or changing its precision.
    """

    def __init__(self, net: Pix2Poly) -> None:
        self.net, self.capacity = net, 0

    def __call__(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        vocabulary, device = self.net.vocabulary, memory.device
        tokens, confidence = empty_sequences(len(memory), vocabulary, device)
        self._start(memory)
        tiles = torch.arange(len(memory), device=device)  # the tile in each row of the buffers
        running, total = torch.ones_like(tiles, dtype=torch.bool), 2 * vocabulary.slots
        for start in range(0, total, _STEPS_PER_SYNC):
            stop = min(start + _STEPS_PER_SYNC, total)
            rows, length = batch_bucket(len(tiles)), min(stop + -stop % _LENGTH_MULTIPLE, total)
            for _ in range(start, stop):
                self.graphs.run((rows, length), partial(self._step, rows, length))
            chosen = self.chosen[: len(tiles), start:stop]
            tokens[tiles, start + 1 : stop + 1] = chosen
            confidence[tiles, start // 2 : stop // 2] = self.probabilities[: len(tiles), start:stop:2]
            running &= (chosen != vocabulary.eos).all(1)
            left = running.nonzero()[:, 0]  # the only wait for the device
            if not len(left):
                break
            if batch_bucket(len(left)) < rows:
                self._move_to_front(left)
                tiles, running = tiles[left], running[left]
        return pad_after_eos(tokens, confidence, vocabulary)

    def _start(self, memory: Tensor) -> None:
        """Fill the buffers for a new batch."""
        count = len(memory)
        rows = batch_bucket(count)
        padded = torch.cat([memory, memory.new_zeros(rows - count, *memory.shape[1:])])
        for number, layer in enumerate(self.net.decoder.layers):
            keys, values = layer.project_memory(padded)
            if rows > self.capacity:
                self._allocate(keys)
            self.image_cache[number, 0, :rows], self.image_cache[number, 1, :rows] = keys, values
        self.cache.zero_()  # a mask does not hide a NaN that an earlier batch left
        self.position.zero_()
        self.token.fill_(self.net.vocabulary.bos)

    def _allocate(self, keys: Tensor) -> None:
        """Make the buffers for image keys of this shape, (B, heads, patches, D), and type."""
        rows, heads, _, width = keys.shape
        layers, length, device = len(self.net.decoder.layers), 2 * self.net.vocabulary.slots, keys.device
        self.capacity, self.graphs = rows, GraphCache(device)
        self.image_cache = keys.new_zeros(layers, 2, *keys.shape)
        self.cache = keys.new_zeros(layers, 2, rows, heads, length, width)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.token = torch.zeros(rows, dtype=torch.long, device=device)
        self.chosen = torch.zeros(rows, length, dtype=torch.long, device=device)
        self.probabilities = torch.zeros(rows, length, dtype=torch.float32, device=device)

    def _move_to_front(self, rows: Tensor) -> None:
        self.token[: len(rows)] = self.token[rows]
        for cache in (*self.cache, *self.image_cache):  # a layer at a time, to keep the copy small
            cache[:, : len(rows)] = cache[:, rows]

    def _step(self, rows: int, length: int) -> None:
        """Choose one token a row. All that changes between steps is in the buffers, so a recording can be replayed."""
        decoder, position = self.net.decoder, self.position
        mask = (torch.arange(length, device=position.device) <= position)[None, None, None]
        states = decoder.embedding(self.token[:rows, None]) + decoder.positions.index_select(1, position)
        caches, images = self.cache[:, :, :rows, :, :length], self.image_cache[:, :, :rows]
        for number, layer in enumerate(decoder.layers):
            queries, *keys_values = layer.project_self(states)
            caches[number].index_copy_(3, position, torch.stack(keys_values))
            states = layer.attend(states, queries, caches[number].unbind(), images[number].unbind(), mask)
        logits = decoder.output(states[:, 0]).float()
        token = legal(logits, position, self.net.vocabulary)
        self.token[:rows].copy_(token)
        self.chosen[:rows].index_copy_(1, position, token[:, None])
        self.probabilities[:rows].index_copy_(1, position, logits.softmax(1).gather(1, token[:, None]))
        position.add_(1)
