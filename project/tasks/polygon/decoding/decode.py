"""From a batch of tiles to their tokens and link scores, with the encoder run once."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from project.tasks.polygon.decoding.greedy import greedy
from project.tasks.polygon.decoding.static_greedy import StaticGreedy, batch_bucket
from project.tasks.polygon.network import Pix2Poly
from project.tasks.polygon.shapes import Geometry
from project.tasks.polygon.tokens import Detections, Vocabulary

# A CPU is fastest on what fits its cache. Tiles are counted at 224 pixels, and pairs are pairs of slots.
_CPU_TILES, _CPU_PAIRS = 4, 2**15
_GPU_TILES, _GPU_PAIRS = 64, 2**21
# cuDNN's attention builds a plan on the host for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Search = Callable[[Tensor], tuple[Tensor, Tensor]]  # from the encoder's output to tokens and confidence


class Decoded(NamedTuple):
    """One tile. `confidence` is the probability of each slot's y token, and `links` the (N, N) scores."""

    tokens: np.ndarray
    confidence: np.ndarray
    links: np.ndarray

    def successors(self) -> np.ndarray:
        # Sinkhorn only adds offsets to rows and columns, which cannot change the best assignment.
        links = self.links if np.isfinite(self.links).all() else np.nan_to_num(self.links)
        return linear_sum_assignment(links, maximize=True)[1]

    def found(self, vocabulary: Vocabulary, geometry: Geometry) -> Detections:
        return vocabulary.assemble(self.tokens, self.successors(), self.confidence, geometry)


def create_search(net: Pix2Poly) -> Search:
    """The greedy search that suits the network's device."""
    return partial(greedy, net) if net.dustbin.device.type == "cpu" else StaticGreedy(net)


def decode(net: Pix2Poly, images: Tensor, search: Search | None = None) -> list[Decoded]:
    """Pass the same `search` for a series of batches, so that a GPU captures each of its graphs only once."""
    search = search or create_search(net)
    static = isinstance(search, StaticGreedy)
    tiles, pairs = (_GPU_TILES, _GPU_PAIRS) if static else (_CPU_TILES, _CPU_PAIRS)
    tiles *= max(1, (224 // net.vocabulary.size) ** 2)

    def links_of(memory: Tensor, tokens: Tensor) -> Tensor:
        # Unused slots take part in the assignment, so one parallel pass gives them the states that training gave them.
        return net.links(net.decoder(memory, tokens[:, :-1]))

    with sdpa_kernel(_ATTENTION_BACKENDS):
        memory = _map_chunks(net.encode, [images], tiles, static)
        tokens, confidence = search(memory)
        links = _map_chunks(links_of, [memory, tokens], max(1, pairs // net.vocabulary.slots**2), static)
    return list(map(Decoded, tokens.cpu().numpy(), confidence.cpu().numpy(), links.cpu().numpy()))


def _map_chunks(function: Callable[..., Tensor], inputs: list[Tensor], size: int, pad: bool) -> Tensor:
    """Apply `function` to `size` tiles at a time. With `pad`, a shorter chunk repeats its last tile up to a bucket."""
    results = []
    for chunk in zip(*(tensor.split(size) for tensor in inputs), strict=True):
        count = len(chunk[0])
        if pad and count < size:
            rows = torch.arange(min(batch_bucket(count), size), device=chunk[0].device).clamp(max=count - 1)
            chunk = tuple(tensor[rows] for tensor in chunk)
        results.append(function(*chunk)[:count])
    return torch.cat(results)
