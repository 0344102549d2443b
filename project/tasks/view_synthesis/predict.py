"""What predicting is given, for both stages: photos, each with a disparity that is read or estimated."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic
import torch

from project.data.decode import inspect
from project.data.inputs import Input, find_inputs, read_inputs
from project.data.profiles import to_srgb
from project.data.scan import scan, subfolders
from project.engine.arguments import named_parameters, validate_arguments
from project.errors import UserError
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.agreement import aligned
from project.tasks.view_synthesis.disparity.estimator import Estimator
from project.tasks.view_synthesis.layout import Layout
from project.tasks.view_synthesis.rendering.framing import cropped_size
from project.tasks.view_synthesis.rendering.writers import LARGEST
from project.tasks.view_synthesis.stereo import holds_stereo

log = logging.getLogger(__name__)

Side = Annotated[int, pydantic.Field(ge=16, le=LARGEST)]
Strength = Annotated[float, pydantic.Field(ge=0, le=3)]  # beyond that, a zoom would pass through the nearest plane
Detail = Annotated[float, pydantic.Field(gt=0, le=4)]


class PhotoInput(NamedTuple):
    """A photo and where its disparity comes from: a file, an array, or `None` for an estimate."""

    photo: Input
    map: Any
    depth: bool


class RGBDImage(NamedTuple):
    name: str
    image: np.ndarray  # uint8 (H, W, 3)
    disparity: np.ndarray  # of any size and scale


def find_photo_inputs(inputs: Any, disparity: Any, depth: bool) -> list[PhotoInput]:
    """Pair the inputs with `disparity`: a file or array, a list of them, or a folder of files named like the photos.

    An input folder that is laid out for training brings its own maps.
    """
    if disparity is None:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if not given or not all(isinstance(one, str | os.PathLike) for one in given):
            return [PhotoInput(photo, None, depth) for photo in find_inputs(inputs)]
        return [photo_input for one in given for photo_input in _with_folder_maps(Path(one).expanduser(), depth)]
    photos = [photo_input.photo for photo_input in find_photo_inputs(inputs, None, depth)]
    if isinstance(disparity, str | os.PathLike) and (folder := Path(disparity).expanduser()).is_dir():
        index = maps.MapFolder.of(folder, scan(folder, maps.MAP_ENDINGS))
        found = [_map_in(index, folder, photo) for photo in photos]
    else:
        found = list(disparity) if isinstance(disparity, list | tuple) else [disparity]
    if len(found) != len(photos):
        raise UserError(
            f"There are {len(photos)} photos and {len(found)} disparity maps. Give a folder of maps that are named "
            "like the photos."
        )
    return [PhotoInput(photo, one, depth) for photo, one in zip(photos, found, strict=True)]


def _with_folder_maps(source: Path, depth: bool) -> list[PhotoInput]:
    if not (source.is_dir() and (subfolders(source) or holds_stereo(source))):
        return [PhotoInput(photo, None, depth) for photo in find_inputs(source)]
    layout = Layout.of(source, depth)
    if layout.maps is None and layout.photos.root != source:  # images/ is then one folder of photos among others
        return [PhotoInput(photo, None, depth) for photo in find_inputs(source)]
    paths = [layout.photos.root / name for name in layout.photos]
    pairs = zip(paths, layout.map_files(), strict=True)
    return [PhotoInput(Input(str(path), path, True), file, depth or layout.depth) for path, file in pairs]


def _map_in(index: maps.MapFolder, folder: Path, photo: Input) -> Path:
    """The map whose path in `folder` matches most of the photo's path."""
    parts = Path(photo.name).parts
    for start in range(len(parts)):
        if file := index.find("/".join(parts[start:])):
            return file
    raise UserError(f"{folder} has no map for {photo.name}. Add {Path(photo.name).stem}.png there.")


def read_rgbd(
    photo_inputs: Sequence[PhotoInput],
    size: int | None,
    facts: dict[str, Any],
    model: str | None,
    gives_depth: bool | None,
    device: torch.device,
    aspect: float | None = None,
) -> Iterator[RGBDImage]:
    """Each readable photo with its disparity.

    `size` is its longest side at most, once it is cropped to `aspect`, and `model` the estimator. Both are by default
    as in training.
    """
    if not facts:
        raise UserError("This model has no weights yet. Fit it, or open a checkpoint with project.load.")
    size = max(facts["image_size"]) if size is None else size

    def shrink(image: np.ndarray) -> np.ndarray:
        scale = min(size / max(cropped_size(image.shape, aspect)), LARGEST / max(image.shape[:2]))
        return maps.resized(image, maps.shrunk_size(image.shape, scale))

    if gives_depth is None and not model:
        gives_depth = facts["estimator_depth"]
    estimator = Estimator(model or facts["estimator"], gives_depth, device)
    by_photo = {id(photo_input.photo): photo_input for photo_input in photo_inputs}
    for photo, pixels in read_inputs([photo_input.photo for photo_input in photo_inputs], shrink, facts["exif"]):
        photo_input, image = by_photo[id(photo)], to_srgb(pixels, photo.source) if facts.get("srgb") else pixels
        disparity = estimator(image) if photo_input.map is None else _read_map(photo_input, image, facts["exif"])
        yield RGBDImage(photo.name, image, disparity)


def _read_map(photo_input: PhotoInput, image: np.ndarray, exif: bool) -> np.ndarray:
    file = Path(photo_input.map).expanduser() if isinstance(photo_input.map, str | os.PathLike) else None
    name, source, _ = photo_input.photo
    try:
        values = maps.read_values(file) if file else maps.one_channel(np.asarray(photo_input.map))
        maps.check_upright((len(values), values.shape[1]), (len(image), image.shape[1]))
        disparity = maps.to_disparity(values, photo_input.depth)
    except (maps.MapError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot use {file or 'the array'} as the map of {name}: {reason}.") from error
    orientation = inspect(source.read_bytes()).orientation if exif and isinstance(source, Path) else 1
    disparity, note = aligned(image, disparity, orientation)
    if note:
        log.warning("The map of %s %s.", name, note)
    return disparity


def output_paths(photo_inputs: Sequence[PhotoInput], output: Path, ending: str) -> dict[str, Path]:
    """Each photo's output by its name. An `output` without an ending is a folder that mirrors the photos' own."""
    names = list(dict.fromkeys(photo_input.photo.name for photo_input in photo_inputs))
    if output.suffix:
        if len(names) > 1:
            raise UserError(f"There are {len(names)} photos, so --output must be a folder: {output.with_suffix('')}.")
        files = {names[0]: output}
    else:
        paths = [Path(os.path.abspath(name)) for name in names]
        common = os.path.commonpath([path.parent for path in paths])
        relative = [path.relative_to(common) for path in paths]
        alike = len({path.with_suffix("") for path in relative}) < len(relative)  # such as a.jpg beside a.png
        files = {
            name: output / f"{path if alike else path.with_suffix('')}{ending}"
            for name, path in zip(names, relative, strict=True)
        }
    parts = [part for one in photo_inputs for part in (one.photo.source, one.map)]
    sources = {Path(part).expanduser().resolve() for part in parts if isinstance(part, str | os.PathLike)}
    if clash := next((file for file in files.values() if file.resolve() in sources), None):
        raise UserError(f"{clash} is an input. Choose another --output.")
    return files


def with_defaults(predict: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """All options of `predict`, validated. `predict_to` cannot call that, as it holds only one result at a time."""
    parameters = {name: p for name, p in named_parameters(predict).items() if p.default is not p.empty}
    return {name: p.default for name, p in parameters.items()} | validate_arguments(parameters, options)


def as_tensor(image: np.ndarray, device: torch.device) -> torch.Tensor:
    """A uint8 photo (H, W, 3) or a map (H, W) as (1, C, H, W) in 0..1."""
    tensor = torch.tensor(image, device=device)
    return tensor[None, None] if image.ndim == 2 else tensor.permute(2, 0, 1)[None].contiguous() / 255
