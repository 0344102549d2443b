"""Pix2Poly: training on a GeoTIFF with a vector file, and decoding beside the original's way of doing it."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import torch

import project
from benchmarks.case import Case
from project.data import seeding
from project.data.scenes import make_scene
from project.errors import require
from project.tasks.polygon.decoding.decode import Decoded, decode
from project.tasks.polygon.decoding.greedy import legal
from project.tasks.polygon.geo.inputs import open_scenes
from project.tasks.polygon.geo.mosaic import origins
from project.tasks.polygon.geo.rasters import WGS84, reproject
from project.tasks.polygon.network import Pix2Poly

VERTICES = 44  # of a typical tile in a town
_CRS, _EAST, _NORTH, _METRES = "EPSG:32633", 500_000, 5_000_000, 0.3
_PATCH = 448


def write(folder: Path, count: int) -> None:
    """One raster of about `count` tiles, with some ten buildings in each."""
    rasterio = require("rasterio", "geo")
    patches = math.ceil(math.sqrt(count) * 190 / _PATCH)
    transform = rasterio.Affine(_METRES, 0, _EAST, 0, -_METRES, _NORTH)
    outlines = []
    folder.mkdir(parents=True, exist_ok=True)
    side, layout = patches * _PATCH, {"tiled": True, "blockxsize": _PATCH, "blockysize": _PATCH, "compress": "jpeg"}
    with rasterio.open(folder / "town.tif", "w", "GTiff", side, side, 3, _CRS, transform, "uint8", **layout) as file:
        for y, x in _PATCH * np.array(list(np.ndindex(patches, patches))):
            rng = seeding.generator("town", x, y)
            scene = make_scene(rng, _PATCH, _PATCH, (28, 36), (25, 55), ("square", "square", "corner"), turn=45)
            file.write(scene.image.transpose(2, 0, 1), window=((y, y + _PATCH), (x, x + _PATCH)))
            outlines += [shapely.Polygon(shape.outline + np.array([x, y])) for shape in scene.shapes]
    placed = shapely.transform(
        shapely.MultiPolygon(outlines),
        lambda points: reproject(points * (_METRES, -_METRES) + (_EAST, _NORTH), _CRS, WGS84, "the outlines"),
    )
    (folder / "buildings.geojson").write_text(shapely.to_geojson(placed))


def plain_pass(net: Pix2Poly, images: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """The decoder's states from the encoder and PyTorch's own layers, over the whole padded sequence."""
    memory, states = net.encode(images), net.decoder.embedding(tokens) + net.decoder.positions
    future = torch.ones(tokens.shape[1], tokens.shape[1], dtype=torch.bool, device=tokens.device).triu(1)
    for layer in net.decoder.layers:
        states = layer(states, memory, future, tgt_key_padding_mask=tokens == net.vocabulary.pad)
    return states


def decode_plainly(net: Pix2Poly, images: torch.Tensor) -> list[Decoded]:
    """As `decode`, but like the original it runs the whole network for each of 2N + 1 tokens."""
    vocabulary = net.vocabulary
    tokens = torch.full((len(images), 2 * vocabulary.slots + 2), vocabulary.pad, device=images.device)
    tokens[:, 0], probabilities = vocabulary.bos, []
    for place in range(2 * vocabulary.slots + 1):
        states = plain_pass(net, images, tokens[:, :-1])
        logits = net.decoder.output(states)[:, place].float()
        token = legal(logits, place, vocabulary) if place < 2 * vocabulary.slots else vocabulary.eos
        tokens[:, place + 1] = torch.where(tokens[:, place] >= vocabulary.eos, vocabulary.pad, token)
        probabilities.append(logits.softmax(1).gather(1, tokens[:, place + 1, None]))
    confidence = torch.cat(probabilities[:-1:2], 1) * (tokens[:, 1:-1:2] < vocabulary.bins)
    return list(map(Decoded, *(values.cpu().numpy() for values in (tokens, confidence, net.links(states)))))


def end_after(net: Pix2Poly, vertices: int) -> None:
    """Make an untrained network list exactly so many vertices."""
    steps = torch.zeros((), device=net.dustbin.device)  # a tensor, because a replayed CUDA graph runs no Python

    def restart(*_: Any) -> None:
        steps.zero_()

    def steer(module: Any, inputs: Any, logits: torch.Tensor) -> None:
        logits[..., net.vocabulary.eos] = (steps >= 2 * vertices) * 2e4 - 1e4
        steps.add_(1)

    net.normalise.register_forward_hook(restart)
    net.decoder.output.register_forward_hook(steer)


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def decoding_rates(checkpoint: Path, root: Path) -> dict[str, float]:
    """Tiles a second from file to map at `VERTICES` a tile, and without a cache (from the time of two of its steps)."""
    model = project.load(checkpoint)
    net, device, size = model.net, model.device, model.facts["image_size"]
    end_after(net, min(VERTICES, net.vocabulary.slots))
    images = torch.rand(24 if device.type == "cuda" else 1, 3, size, size, device=device)
    tokens = torch.zeros(len(images), 2 * net.vocabulary.slots + 1, dtype=torch.long, device=device)
    with model.predicting():
        decode(net, images)
        step = min(_seconds(lambda: plain_pass(net, images, tokens), device) for _ in range(2))
    (scene,) = open_scenes(root / "town.tif", model.facts, None, None)
    tiles = math.prod(len(origins(side, size, model.facts["overlap"])) for side in (scene.width, scene.height))
    seconds = _seconds(lambda: model.predict(root / "town.tif"), device)
    cached, uncached = tiles / seconds, len(images) / (step * tokens.shape[1])
    return {"tiles_per_second": cached, "uncached_tiles_per_second": uncached, "times_faster": cached / uncached}


def cases(cuda: bool) -> list[Case]:
    # A CPU gets the default networks on a smaller tile.
    size = [] if cuda else ["data.image_size=96", "data.overlap=16", "data.batch_size=2", "model.slots=48"]
    return [
        Case(
            "polygon",
            ["recipe=polygon/full", "model.weights=null", "data.resolution=native", *size],
            write if cuda else lambda folder, count: write(folder, count // 5),
            count=2400 if cuda else 25,
            inputs=lambda root: [root / "town.tif"],
            target=600 if cuda else None,
            extras=decoding_rates,
        )
    ]
