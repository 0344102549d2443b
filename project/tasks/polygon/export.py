"""The networks for ONNX. Pix2Poly is three functions of fixed-size tensors: encoder, decoder step and link scores."""

import torch
from torch import Tensor, nn

from project.engine.task_hooks import Graph
from project.tasks.polygon.dense.network import DenseNet
from project.tasks.polygon.network import Pix2Poly


class _Part(nn.Module):
    def __init__(self, net: Pix2Poly) -> None:
        super().__init__()
        self.net = net


class _Encoder(_Part):
    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        memory = self.net.encode(images)
        return memory, torch.stack(
            [torch.stack(layer.project_memory(memory), 1) for layer in self.net.decoder.layers], 1
        )


class _Step(_Part):
    def forward(self, token: Tensor, position: Tensor, cache: Tensor, image_cache: Tensor) -> tuple[Tensor, Tensor]:
        """Caches are (B, layers, 2, heads, length, width / heads). `cache` starts as zeros."""
        decoder, positions, caches = self.net.decoder, torch.arange(cache.shape[4], device=cache.device), []
        newest, seen = (
            (positions == position[:, None])[:, None, None, :, None],
            (positions <= position[:, None])[:, None, None],
        )
        states = (decoder.embedding(token) + decoder.positions[0][position])[:, None]
        for layer, layer_cache, image in zip(decoder.layers, cache.unbind(1), image_cache.unbind(1), strict=True):
            queries, *new = layer.project_self(states)
            caches.append(torch.where(newest, torch.stack(new, 1), layer_cache))
            states = layer.attend(states, queries, caches[-1].unbind(1), image.unbind(1), seen)
        return decoder.output(states[:, 0]), torch.stack(caches, 1)


class _Scores(_Part):
    def forward(self, memory: Tensor, tokens: Tensor) -> Tensor:
        return self.net.links(self.net.decoder(memory, tokens))


def graphs(net: Pix2Poly | DenseNet, size: int) -> dict[str, Graph]:
    if isinstance(net, DenseNet):
        side = net.size if net.fixed_size else size
        return {"": Graph(nn.Sequential(net, nn.Sigmoid()), {"images": torch.rand(2, net.bands, side, side)}, ["maps"])}
    length = 2 * net.vocabulary.slots + 1
    _, patches, width = net.positions.shape
    heads = net.decoder.layers[0].self_attn.num_heads
    cache, image_cache = (
        torch.rand(2, len(net.decoder.layers), 2, heads, n, width // heads) for n in (length, patches)
    )
    step = {"token": torch.tensor([0, 1]), "position": torch.tensor([1, 2]), "cache": cache, "image_cache": image_cache}
    scores = {"memory": torch.rand(2, patches, width), "tokens": torch.zeros(2, length, dtype=torch.long)}
    return {
        "": Graph(_Encoder(net), {"images": torch.rand(2, net.bands, size, size)}, ["memory", "image_cache"]),
        "step": Graph(_Step(net), step, ["logits", "next_cache"]),
        "scores": Graph(_Scores(net), scores, ["links"]),
    }
