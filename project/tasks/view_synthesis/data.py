"""Finding a user's photos and their disparity, and splitting them, for both stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeFloat, PositiveInt

from project.data import seeding
from project.data.folders import split_folder
from project.data.samples import Batch
from project.data.scan import existing_folder, subfolder
from project.data.scenes import demo_folder, make_scene
from project.data.transforms.pipelines import Pipeline
from project.engine.checkpoint.files import read_checkpoint
from project.engine.checkpoint.migrations import ENTRY
from project.engine.checkpoint.weights import load_exactly, strip_prefix
from project.engine.datamodule import DataModule
from project.errors import UserError
from project.files import PathLike, absolute
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.estimator import DEFAULT_ESTIMATOR, Estimator
from project.tasks.view_synthesis.layout import Layout
from project.tasks.view_synthesis.network import SMALLEST, STRIDE
from project.tasks.view_synthesis.rendering.camera import PoseSampler
from project.tasks.view_synthesis.samples import FoundPhotos, Photos, map_pack
from project.tasks.view_synthesis.stereo import StereoPairs, holds_stereo
from project.tasks.view_synthesis.warpback.inpainter import Inpainter
from project.tasks.view_synthesis.warpback.pairs import PairMaker, make_holes

Sign = Literal[-1, 0, 1]


@dataclass(eq=False, kw_only=True)
class PhotoData(DataModule):
    """A folder of photos, loose or in `images/`, with or without `disparity/`, and with or without `train/` and `val/`.

    image_size: the crop, as (height, width) or one side.
    val_root: a separate folder to validate on.
    val_stride: validate on every n-th photo.
    depth: whether the maps hold depth, which is larger where farther. In `depth/`, their layout tells.
    estimator, estimator_depth: the model that makes missing maps, and whether it gives depth or disparity.
    translation, rotation: each component of a pose is half to all of its range here. Rotations are in radians.
    translation_signs, rotation_signs: each component's sign, or 0 for either.
    antialias: whether shrinking averages pixels.
    pack_size: shrink photos to this short side, once, in the pack.
    srgb: whether photos with a colour profile are converted to sRGB.
    """

    of_root = ("val_root",)
    sample_keys: ClassVar[tuple[str, ...]] = ("image", "disparity")

    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] = (256, 384)  # type: ignore[assignment]
    val_root: PathLike | None = None
    val_stride: PositiveInt = 1
    depth: bool = False
    estimator: str = DEFAULT_ESTIMATOR
    estimator_depth: bool | None = None
    translation: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.2, 0.0, 0.0)
    rotation: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (0.0, 0.0, 0.0)
    translation_signs: tuple[Sign, Sign, Sign] = (0, 0, 0)
    rotation_signs: tuple[Sign, Sign, Sign] = (0, 0, 0)
    antialias: bool = True
    pack_size: PositiveInt | None = None
    srgb: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.val_root = self.val_root and absolute(self.val_root)

    @property
    def size(self) -> maps.Size:
        size = self.image_size
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def poses(self) -> PoseSampler:
        ranges = (*self.translation, *self.rotation)
        if not any(ranges):
            raise UserError("data.translation and data.rotation are all 0, so no view would differ. Raise one.")
        return PoseSampler(ranges, (*self.translation_signs, *self.rotation_signs))

    def facts(self) -> dict[str, Any]:
        """What predicting needs to treat photos as training did."""
        keys = ("exif", "srgb", "estimator", "estimator_depth")
        return {"image_size": self.size} | {key: getattr(self, key) for key in keys}

    def maker(self) -> Callable[..., Batch]:
        """What turns photos, disparities and poses into this stage's batch."""
        raise NotImplementedError

    def demo_root(self, count: int) -> Path:
        height, width = self.size

        def write(folder: Path) -> None:
            for split, scenes in (("train", count), ("val", max(count // 5, 1))):
                for part in ("images", "disparity"):
                    (folder / split / part).mkdir(parents=True)
                for number in range(scenes):
                    rng, extent = seeding.generator("depths", split, number), min(height, width)
                    scene = make_scene(rng, height, width, (2, 4), (0.3 * extent, 0.6 * extent), overlap=True)
                    Image.fromarray(scene.image).save(folder / split / f"images/{number:05}.png")
                    (folder / split / f"disparity/{number:05}.png").write_bytes(maps.encode(scene.disparity))

        return demo_folder("depths", (count, height, width), write)

    def read(self, root: Path, training: bool) -> None:
        if any(side % STRIDE or side < SMALLEST for side in self.size):
            raise UserError(f"data.image_size={self.image_size}: use multiples of {STRIDE}, from {SMALLEST} on.")
        poses = self.poses
        train, scored = self.choose(root, lambda split: self._find(root, split, training), training)

        def samples(found: FoundPhotos, stride: int = 1) -> Photos:
            packs = found.photos, found.open_maps()
            return Photos(*packs, found.rows[::stride], self.size, poses, self.maker(), self.antialias, self.srgb)

        self.validation = samples(scored, self.val_stride) if isinstance(scored, FoundPhotos) else scored
        if isinstance(train, StereoPairs):  # their left views are trained on like any photos
            found, left_views = self._photos(root, quiet=True), {scene[0] for scene in train.scenes}
            train = found.only(np.array([Path(found.photos.path(row)) in left_views for row in found.rows]))
        if train is not None:
            self.training = replace(samples(train), pipeline=None if self.augment is None else Pipeline(self.augment))

    def _find(self, root: Path, split: str, training: bool) -> Any:
        """A split's `FoundPhotos` or `StereoPairs`, if it exists. Where the root has no splits, all is `train`."""
        train = split_folder(root, "train") or root
        photos = subfolder(train, "images") or train
        others = [folder for name in ("val", "test", self.split) if (folder := split_folder(root, name))]
        if photos == root and not others and holds_stereo(root) and (split == "train" or not training):
            return self._stereo(root)
        if split == "train":
            if photos != root or not others or self.split == "all":
                return self._photos(train)
            if training:
                raise UserError(f"{root} has {others[0].name}/ but no train/. Put the training data there.")
            return None
        folder = split_folder(root, split)
        if self.val_root and split == "val":
            folder = existing_folder(self.val_root, "data.val_root")
            if training and (folder.samefile(train) or folder.resolve().is_relative_to(photos.resolve())):
                raise UserError(f"data.val_root={folder} is among the photos that are trained on. Move it elsewhere.")
        return folder and (self._stereo(folder) if holds_stereo(folder) else self._photos(folder))

    def _stereo(self, folder: Path) -> StereoPairs:
        return StereoPairs.of(folder)

    def _photos(self, folder: Path, quiet: bool = False) -> FoundPhotos:
        layout = Layout.of(folder, self.depth, quiet)
        estimator = Estimator(self.estimator, self.estimator_depth, self.device)
        photos = self.pack(layout.photos, self.pack_size)
        open_maps = partial(map_pack, layout, photos, self.size, self.depth, self.antialias, estimator)
        return FoundPhotos(photos, cache(open_maps), np.arange(len(photos)))


@dataclass(eq=False, kw_only=True)
class InpaintingData(PhotoData):
    """Photos with the holes that a moved camera leaves. The settings are `PhotoData`'s."""

    batch_size: PositiveInt = 8

    def maker(self) -> Callable[..., Batch]:
        return make_holes

    def _stereo(self, folder: Path) -> StereoPairs:
        raise UserError(f"{folder} holds stereo pairs, which only view_synthesis scores. Give a folder of photos.")


@dataclass(eq=False, kw_only=True)
class ViewSynthesisData(PhotoData):
    """Pairs of views made from photos, with `PhotoData`'s settings. The scored folder may hold real stereo pairs.

    inpainter_checkpoint: one of `task=inpainting`. Without it, holes are filled from the background.
    poisson: whether the inpainter's colours are merged into their surroundings, or just pasted.
    """

    sample_keys = ("image", "disparity", "target", "pose")

    batch_size: PositiveInt = 4
    inpainter_checkpoint: PathLike | None = None
    poisson: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.inpainter_checkpoint = self.inpainter_checkpoint and absolute(self.inpainter_checkpoint)
        self.pairs = PairMaker(poisson=self.poisson)

    def adopt(self, facts: dict[str, Any]) -> None:
        self.pairs.planes, self.pairs.refine = facts["planes"], facts.get("refine", False)

    def maker(self) -> PairMaker:
        if self.inpainter_checkpoint and self.pairs.inpainter is None:
            self.pairs.inpainter = load_inpainter(self.inpainter_checkpoint)
        return self.pairs


def load_inpainter(path: PathLike) -> Inpainter:
    try:
        checkpoint = read_checkpoint(path)
    except UserError as error:
        raise UserError(f"data.inpainter_checkpoint: {error}") from error
    if (task := checkpoint[ENTRY]["task"]) != "inpainting":
        raise UserError(f"data.inpainter_checkpoint: {path} is a checkpoint of {task}. Give one of task=inpainting.")
    settings = checkpoint["hyper_parameters"]
    inpainter = Inpainter(settings["width"], settings["blocks"], settings["refine"])
    load_exactly(inpainter, strip_prefix(checkpoint["state_dict"], "net.inpainter."), path)
    return inpainter.requires_grad_(False).eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
