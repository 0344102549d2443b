"""The formulas that the reference cases give their inputs and weights by."""

import math
import re

import numpy as np
import torch
from torch import nn

from tests import support

CASES = support.reference("grounding")
PUBLISHED = support.reference("grounding_checkpoints")
PRIME = 10007


def case(name):
    return CASES[name]["input"], CASES[name]["expected"], CASES[name]["tol"]


def close(actual, expected, tolerance):
    actual = actual.detach().numpy() if isinstance(actual, torch.Tensor) else actual
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def wave(shape, amplitude, frequency, phase):
    k = torch.arange(math.prod(shape))
    return (amplitude * torch.sin(frequency * k.double() + phase + (k * k % 97).double() / 7)).view(shape)


def filled(module):
    """`module` in float64 and evaluation mode, with formula weights in its convolutions and linear maps."""
    for layer in module.double().eval().requires_grad_(False).modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            shape = layer.weight.shape
            layer.weight.copy_(wave(shape, 2 / math.sqrt(shape[1:].numel()), 0.37, 0.3 + 0.01 * shape[0]))
            if layer.bias is not None:
                layer.bias.copy_(wave(shape[:1], 0.1, 0.91, 0.3))
    return module


def check_summary(tensor, expected, tolerance):
    flat = tensor.flatten()
    places = expected.get("index") or [len(flat) * i // 14 + i for i in range(12)]
    assert list(tensor.shape) == expected["shape"]
    close(flat[places], expected.get("value") or expected["probe"], tolerance)
    close(torch.stack(torch.std_mean(flat.double(), correction=0)), [expected["std"], expected["mean"]], tolerance)


def as_maps(outputs, size):
    """Outputs (N, K, 5) as the original's three maps (N, 15, G, G)."""
    sides = [size // stride for stride in (32, 16, 8)]
    levels = outputs.split([3 * side**2 for side in sides], 1)
    return [part.unflatten(1, (3, g, g)).movedim(4, 2).flatten(1, 2) for part, g in zip(levels, sides, strict=True)]


def as_outputs(maps):
    return torch.cat([level.unflatten(1, (3, 5)).movedim(2, 4).flatten(1, 3) for level in maps], 1)


def cycle(c):
    k = np.arange(PRIME)
    return 2 * ((31 * k * k + (17 + 2 * c) * k + 101 * c) % PRIME) / PRIME - 1


def expanded(name):
    if not (span := re.search(r"\{(\d+)\.\.(\d+)\}", name)):
        return [name]
    return [name.replace(span[0], str(number)) for number in range(int(span[1]), int(span[2]) + 1)]


def published_tensors(network):
    """All tensors of a published checkpoint, with formula values."""
    given, shapes = PUBLISHED[network]["input"], {}
    for layout in (PUBLISHED["layouts"][name] for name in ("shared", network)):
        for pattern, shape in layout["tensors"].items():
            shapes |= dict.fromkeys(expanded(pattern), tuple(given.get(length, length) for length in shape))
        for pattern, width in layout.get("batch_norms", {}).items():
            for name in expanded(pattern):
                shapes |= {f"{name}.{part}": (width,) for part in ("weight", "bias", "running_mean", "running_var")}
                shapes[f"{name}.num_batches_tracked"] = ()
    gains = {start: gain for pattern, gain in PUBLISHED["gains"].items() for start in expanded(pattern)}

    def tensor(name, shape):
        if not shape:
            return torch.tensor(0)
        code = 0
        for character in name:
            code = (151 * code + ord(character)) % PRIME
        values = cycle(given["salt"] + code)
        if len(shape) == 1:
            values = 1 + 0.2 * values if name.endswith(("weight", "running_var")) else 0.1 * values
        elif not (len(shape) == 2 and "embedding" in name):
            gain = next((gain for start, gain in gains.items() if name.startswith(start)), 1)
            values = gain * values * math.sqrt(3 / math.prod(shape[1:]))
        return torch.from_numpy(np.resize(values.astype(np.float32), shape).copy())

    return {name: tensor(name, shape) for name, shape in shapes.items()}
