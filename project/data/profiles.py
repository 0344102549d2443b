"""Converting a photo's pixels from its embedded colour profile to sRGB, which screens and networks assume."""

import functools
import io
import os
from typing import Any

import numpy as np
from PIL import Image, ImageCms

from project.data.decode import open_image


def to_srgb(pixels: np.ndarray, source: Any) -> np.ndarray:
    """Convert uint8 RGB `pixels`, of any size, that were decoded from `source`: a file or a Pillow image."""
    if isinstance(source, str | os.PathLike):
        with open_image(source) as image:
            return to_srgb(pixels, image)
    profile = source.info.get("icc_profile") if isinstance(source, Image.Image) else None
    transform = _transform(profile) if profile else None
    return pixels if transform is None else np.array(transform.apply(Image.fromarray(pixels)))


@functools.lru_cache(16)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "RGB", "RGB")
    except ImageCms.PyCMSError:  # a damaged profile, or one of grey or CMYK, does not describe these pixels
        return None
