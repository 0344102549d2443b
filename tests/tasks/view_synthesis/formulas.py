"""The formulas that the reference cases make their inputs and weights from, and comparing with their results."""

import math
import re

import numpy as np
import torch

from tests import support

CASES = support.reference("view_synthesis")
PUBLISHED = support.reference("view_synthesis_checkpoints")


def pattern(shape, salt, lo=0.0, hi=1.0):
    count = math.prod(shape)
    i = torch.arange(count)
    u = ((31 * i * i + (977 + 131 * salt) * i + 7919 * salt + count) % 65521).double() / 65520
    return (lo + (hi - lo) * u).float().view(shape)


def _made(value):
    if isinstance(value, dict):
        return pattern(**value["pattern"])
    if isinstance(value, list):
        return list(map(_made, value)) if isinstance(value[0], dict) else torch.tensor(value, dtype=torch.float32)
    return value


class Case:
    """A case's inputs as attributes, and `check(output=value)`."""

    def __init__(self, name):
        self.outputs, self.tolerance = CASES[name]["outputs"], {key: CASES[name][key] for key in ("atol", "rtol")}
        vars(self).update({key: _made(value) for key, value in CASES[name]["inputs"].items()})

    def check(self, **results):
        for name, result in results.items():
            self.compare(result, self.outputs[name], name)

    def compare(self, result, wanted, name=""):
        if isinstance(wanted, list) and isinstance(wanted[0], dict):
            for one, digest in zip(result, wanted, strict=True):
                self.compare(one, digest, name)
            return
        flat = torch.as_tensor(result).detach().double().flatten()
        if isinstance(wanted, dict):
            assert len(flat) == math.prod(wanted["shape"]), name
            probes = flat[(104729 * torch.arange(len(wanted["probe"])) + 17) % len(flat)]
            flat = torch.cat([torch.stack([flat.mean(), flat.std()]), probes])
            wanted = [wanted["mean"], wanted["std"], *wanted["probe"]]
        np.testing.assert_allclose(flat.numpy(), np.ravel(wanted), err_msg=name, **self.tolerance)


def layout(network):
    """The shapes of a published file's tensors, by name."""
    shapes = {}
    for name, shape in PUBLISHED[network]["tensors"].items():
        span = re.search(r"\{(\d)\.\.(\d)\}", name)
        names = [name.replace(span[0], str(n)) for n in range(int(span[1]), int(span[2]) + 1)] if span else [name]
        shapes |= dict.fromkeys(names, shape)
    for name, width in PUBLISHED[network].get("batch_norms", {}).items():
        shapes |= {f"{name}.{part}": [width] for part in ("weight", "bias", "running_mean", "running_var")}
    return shapes


def patterned_tensors(network):
    """The weights of `CASES`. The edge network's come in the older form of spectral norm."""
    tensors = {}
    for name, shape in layout(network).items():
        head = re.search(r"w([QKV])s\.(\d)", name)
        salt = 40 * name.endswith("bias") + ("mask_conv2d" in name)
        salt += 10 * ("QKV".index(head[1]) + 1) + int(head[2]) if head else 0
        v = pattern(shape, salt, -1, 1)
        if name.endswith("weight_orig"):
            tensors[name.removesuffix("_orig")], tensors[name] = v * math.sqrt(6 / math.prod(shape[1:])), -v
        elif len(shape) > 1:
            tensors[name] = v * math.sqrt(6 / math.prod(shape[1:]))
        elif "running" in name:
            tensors[name] = torch.full(shape, float(name.endswith("var")))
        elif not name.endswith("weight_v"):
            tensors[name] = 0.1 * v + name.endswith("weight")
    return tensors


def cycle(shape, c):
    k = torch.arange(10007)
    period = 2 * ((31 * k * k + (17 + 2 * c) * k + 101 * c) % 10007).double() / 10007 - 1
    return period.repeat(math.prod(shape) // 10007 + 1)[: math.prod(shape)].view(shape)


def published_tensors(network):
    """The weights of `PUBLISHED`."""
    tensors = {}
    for name, shape in layout(network).items():
        code = 0
        for character in name:
            code = (151 * code + ord(character)) % 10007
        v = cycle(shape, PUBLISHED[network]["input"]["salt"] + code)
        if name.endswith("weight_u"):
            v = v / v.norm()
        elif name.endswith("weight_v"):
            kernel = tensors[name[:-1] + "orig"]
            v = tensors[name[:-1] + "u"] @ (kernel.transpose(0, 1) if "decoder" in name else kernel).flatten(1)
            v = v / v.norm()
        elif name == "fmn.conv9.layer.1.bias":
            v = 2 + 0.1 * v
        elif len(shape) == 1:
            v = 1 + 0.2 * v if name.endswith(("weight", "running_var")) else 0.1 * v
        else:
            gain = next((gain for start, gain in PUBLISHED["gains"].items() if name.startswith(start)), 1)
            v = gain * v * math.sqrt(3 / math.prod(shape[1:]))
        tensors[name] = v
    return {name: tensor.float() for name, tensor in tensors.items()}


def check_digest(result, digest):
    flat = result.double().flatten()
    assert len(flat) == math.prod(digest["shape"])
    found = torch.cat([torch.stack([flat.mean(), flat.std(correction=0)]), flat[digest["index"]]])
    wanted = [digest["mean"], digest["std"], *digest["value"]]
    np.testing.assert_allclose(found.numpy(), wanted, atol=digest["tolerance"], rtol=0)
