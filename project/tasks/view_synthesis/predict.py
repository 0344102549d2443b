"""What predicting is given, for both stages: photos, each with a disparity that is read or estimated."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic
import torch

from project.data.inputs import Input, find_inputs, read_inputs
from project.data.scan import scan, subfolder
from project.errors import UserError
from project.tasks.view_synthesis import maps
from project.tasks.view_synthesis.estimator import Estimator
from project.tasks.view_synthesis.photos import Layout
from project.tasks.view_synthesis.writers import LARGEST

Side = Annotated[int, pydantic.Field(ge=16, le=LARGEST)]
Strength = Annotated[float, pydantic.Field(ge=0, le=3)]  # beyond that, a zoom would pass through the nearest plane
Detail = Annotated[float, pydantic.Field(gt=0, le=4)]


class Subject(NamedTuple):
    """A photo and where its disparity comes from: a file, an array, or `None` for an estimate."""

    photo: Input
    map: Any
    depth: bool


class Shot(NamedTuple):
    name: str
    image: np.ndarray  # uint8 (H, W, 3)
    disparity: np.ndarray  # of any size and scale


def find_subjects(inputs: Any, disparity: Any, depth: bool) -> list[Subject]:
    """Pair the inputs with `disparity`: a file or array, a list of them, or a folder of files named like the photos.

    An input folder that is laid out for training brings its own maps.
    """
    if disparity is None:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if not given or not all(isinstance(one, str | os.PathLike) for one in given):
            return [Subject(photo, None, depth) for photo in find_inputs(inputs)]
        return [subject for one in given for subject in _with_own_maps(Path(one).expanduser(), depth)]
    photos = [subject.photo for subject in find_subjects(inputs, None, depth)]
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
    return [Subject(photo, one, depth) for photo, one in zip(photos, found, strict=True)]


def _with_own_maps(source: Path, depth: bool) -> list[Subject]:
    if not (source.is_dir() and subfolder(source, "disparity", "depth")):
        return [Subject(photo, None, depth) for photo in find_inputs(source)]
    layout = Layout.of(source)
    paths = [layout.photos.root / name for name in layout.photos]
    pairs = zip(paths, layout.map_files(), strict=True)
    return [Subject(Input(str(path), path, True), file, depth or layout.depth) for path, file in pairs]


def _map_in(index: maps.MapFolder, folder: Path, photo: Input) -> Path:
    """The map whose place in `folder` matches most of the photo's path."""
    parts = Path(photo.name).parts
    for start in range(len(parts)):
        if file := index.find("/".join(parts[start:])):
            return file
    raise UserError(f"{folder} has no map for {photo.name}. Add {Path(photo.name).stem}.png there.")


def read_shots(
    subjects: Sequence[Subject], size: int | None, facts: dict[str, Any], model: str | None, device: torch.device
) -> Iterator[Shot]:
    """Each readable photo with its disparity.

    `size` is its longest side at most, and `model` the estimator. Both are by default as in training.
    """
    if not facts:
        raise UserError("This model has no weights yet. Fit it, or open a checkpoint with project.load.")
    size = max(facts["image_size"]) if size is None else size
    if not 1 <= size <= LARGEST:
        raise UserError(f"size={size} does not fit. It should be from 1 to {LARGEST}.")

    def shrink(image: np.ndarray) -> np.ndarray:
        return maps.resized(image, maps.shrunk_size(image.shape, size / max(image.shape[:2])))

    estimator = (
        Estimator(model, None, device) if model else Estimator(facts["estimator"], facts["estimator_depth"], device)
    )
    by_photo = {id(subject.photo): subject for subject in subjects}
    for photo, image in read_inputs([subject.photo for subject in subjects], shrink, facts["exif"]):
        subject = by_photo[id(photo)]
        yield Shot(photo.name, image, estimator(image) if subject.map is None else _read_map(subject, image))


def _read_map(subject: Subject, image: np.ndarray) -> np.ndarray:
    file = Path(subject.map).expanduser() if isinstance(subject.map, str | os.PathLike) else None
    try:
        values = maps.read_values(file) if file else maps.one_channel(np.asarray(subject.map))
        maps.check_upright((len(values), values.shape[1]), (len(image), image.shape[1]))
        return maps.to_disparity(values, subject.depth)
    except (maps.MapError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot use {file or 'the array'} as the map of {subject.photo.name}: {reason}.") from error


def destinations(subjects: Sequence[Subject], output: Path, ending: str) -> dict[str, Path]:
    """Each photo's output by its name. An `output` without an ending is a folder that mirrors the photos' own."""
    names = list(dict.fromkeys(subject.photo.name for subject in subjects))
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
    sources = {part.resolve() for s in subjects for part in (s.photo.source, s.map) if isinstance(part, Path)}
    if clash := next((file for file in files.values() if file.resolve() in sources), None):
        raise UserError(f"{clash} is an input. Choose another --output.")
    return files


def as_tensor(image: np.ndarray, device: torch.device) -> torch.Tensor:
    """A uint8 photo (H, W, 3) or a map (H, W) as (1, C, H, W) in 0..1."""
    tensor = torch.tensor(image, device=device)
    return tensor[None, None] if image.ndim == 2 else tensor.permute(2, 0, 1)[None].contiguous() / 255
