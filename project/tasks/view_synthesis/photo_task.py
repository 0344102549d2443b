"""The part of view synthesis that makes 3D photos, from AdaMPI's predictor or from sliced planes."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic

from project.engine.arguments import Fraction, validated
from project.engine.task import Task
from project.errors import require
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.network import Predictor
from project.tasks.view_synthesis.predict import (
    Detail,
    RGBDImage,
    Side,
    Strength,
    as_tensor,
    find_photo_inputs,
    output_paths,
    read_rgbd,
    with_defaults,
)
from project.tasks.view_synthesis.rendering import writers
from project.tasks.view_synthesis.rendering.camera import Motion
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.slicing import edges, photos
from project.tasks.view_synthesis.slicing.corrector import Corrector
from project.tasks.view_synthesis.slicing.planes import slice_photo

PLANES = 32
_SLICED_PIXELS = 1280 * 1024  # larger photos are sliced shrunk


class Photo3DTask(Task):
    """Its `net` is a `Predictor`, a `Corrector` or, without training, neither."""

    outputs = (*writers.SIZES, "")
    predict_example = "PHOTO --disparity MAP"

    planes: int

    @validated
    def predict(
        self,
        inputs: Any,
        *,
        disparity: Any = None,
        depth: bool = False,
        estimator: str | None = None,
        estimator_depth: bool | None = None,
        size: Side | None = None,
        detail: Detail = 1.0,
    ) -> list[Photo3D]:
        """Make a 3D photo of each photo. From Python, photos and maps may be arrays, and the default size is 1280.

        disparity: the photo's map, or a folder of maps named like the photos (default: estimate them)
        depth: the maps hold depth, which is larger where farther
        estimator: the Hugging Face depth model (default: as in training)
        estimator_depth: whether that model gives depth or disparity (default: by its kind)
        size: the longest side of the output, up to 4096 (default: 512 to 4096, by its ending)
        detail: a factor on the size at which the planes are found, up to 4
        """
        photo_inputs = find_photo_inputs(inputs, disparity, depth)
        images = read_rgbd(photo_inputs, size or 1280, self.facts, estimator, estimator_depth, self.device)
        return list(self._predict(images, detail))

    def predict_to(
        self,
        inputs: list[str],
        output: Path,
        *,
        motion: Motion = "swing",
        strength: Strength = 1.0,
        focus: Fraction | None = None,
        aspect: str | None = None,
        frames: Annotated[int, pydantic.Field(ge=2, le=3600)] = 90,
        fps: Annotated[int, pydantic.Field(ge=1, le=240)] = 30,
        format: writers.Format | None = None,
        **options: Any,
    ) -> None:
        """motion: the camera's path in a video
        strength: a factor on how far the camera moves, up to 3
        focus: the disparity that holds still, from 0 for the farthest to 1 for the nearest (default: the subject's)
        aspect: crop videos, pages and stereo pictures to this shape, such as 9:16 (default: the photo's)
        frames: in a video
        fps: frames a second
        format: what to write; anaglyph and disparity are .png files (default: by the ending, and html in a folder)
        """
        ending, ratio = writers.ending_of(output, format), writers.parse_aspect(aspect)
        if ending == ".mp4":
            require("av", "video")
        options = with_defaults(self.predict, options)
        photo_inputs = find_photo_inputs(inputs, options["disparity"], options["depth"])
        files, size = output_paths(photo_inputs, output, ending), options["size"] or writers.SIZES[ending]
        estimator = options["estimator"], options["estimator_depth"]
        images = read_rgbd(photo_inputs, size, self.facts, *estimator, self.device, ratio)
        for photo in self._predict(images, options["detail"]):
            path = files[photo.name]
            writers.write(photo, path, motion, strength, frames, fps, focus=focus, aspect=ratio, format=format)

    def _predict(self, images: Iterator[RGBDImage], detail: float) -> Iterator[Photo3D]:
        for rgbd in images:
            with self.predicting():
                photo = self._photo3d(rgbd, detail)
            yield photo

    def _photo3d(self, rgbd: RGBDImage, detail: float = 1.0, stretch: bool = True) -> Photo3D:
        if not isinstance(self.net, Predictor):
            return self._sliced(rgbd, detail, stretch)
        size = self._network_size(rgbd.image, detail)
        image, disparity = maps.resized(rgbd.image, size), maps.resized(rgbd.disparity, size)
        disparity = maps.sharpened(maps.normalised(disparity) if stretch else disparity)
        found = self.net(as_tensor(image, self.device), as_tensor(disparity, self.device))
        planes = found.colour[0], found.opacity()[0], found.disparity[0]
        photo = Photo3D.of(*planes, as_tensor(rgbd.image, self.device)[0], rgbd.name)
        photo.disparity_map = disparity
        return photo

    def _sliced(
        self, rgbd: RGBDImage, detail: float = 1.0, stretch: bool = True, fit: bool = True, trained: bool = True
    ) -> Photo3D:
        """Unless `fit`, the map has the photo's size and edges already. Unless `trained`, nothing is corrected."""
        size = maps.shrunk_size(rgbd.image.shape, detail * (_SLICED_PIXELS / rgbd.image[..., 0].size) ** 0.5)
        image = np.ascontiguousarray(maps.resized(rgbd.image, size))
        disparity = maps.normalised(rgbd.disparity) if stretch else rgbd.disparity
        disparity = edges.fitted(image, disparity) if fit else maps.resized(disparity, size)
        corrects = trained and isinstance(self.net, Corrector)
        count = PLANES if isinstance(self.net, Predictor) else self.planes  # AdaMPI's baseline is the usual one
        slices = slice_photo(image, disparity, count, with_clues=corrects)
        if corrects:
            photos.correct(slices, image, disparity, self.net, self._network_size(image, detail))
        return photos.as_photo3d(slices, rgbd.image, disparity, rgbd.name, self.device)

    def _network_size(self, image: np.ndarray, detail: float) -> maps.Size:
        """The area of the training images, at which things have the size that the network knows."""
        scale = detail * (np.prod(self.facts["image_size"]) / np.prod(image.shape[:2])) ** 0.5
        return maps.shrunk_size(image.shape, scale)
