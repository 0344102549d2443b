"""Running batched image operations: compiled as one piece, or on a CPU in slices that stay in its cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from project import compiling

_CACHED_VALUES = 200_000


@functools.cache
def compiled(function: Callable[..., torch.Tensor], enabled: bool) -> Callable[..., torch.Tensor]:
    return compiling.compiled(function) if enabled else function


def per_image(
    function: Callable[..., torch.Tensor], images: torch.Tensor, parameters: torch.Tensor, *settings: Any, compile: bool
) -> torch.Tensor:
    """Call `function(images, parameters, *settings)`, in which each image depends on its own row of `parameters`."""
    if compile or images.device.type != "cpu":
        return compiled(function, compile)(images, parameters, *settings)
    step = max(1, _CACHED_VALUES // images[0].numel())
    result = torch.empty_like(images, dtype=torch.float32, memory_format=torch.channels_last)
    for start in range(0, len(images), step):
        part = slice(start, start + step)
        result[part] = function(images[part].contiguous(), parameters[part], *settings)
    return result
