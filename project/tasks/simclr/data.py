"""Finding a user's images or recordings, and splitting them."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from project.data.folders import folder_classes, relabel, split_folder
from project.data.scan import IMAGE_ENDINGS, VIDEO_ENDINGS, no_files, scan, scan_images
from project.data.scenes import pattern_classes
from project.data.seeding import hold_out
from project.data.store.pack import Pack
from project.data.transforms.crops import Crops
from project.data.transforms.pipelines import Pipeline
from project.engine.arguments import Fraction
from project.engine.datamodule import DataModule
from project.errors import MissingSplit, UserError
from project.tasks.simclr.recordings import frame_pairs, frame_source, is_video, looks_like_recordings, recording_of
from project.tasks.simclr.samples import Augmentation, Views

log = logging.getLogger(__name__)

_HELD_OUT_RECORDINGS, _HELD_OUT_IMAGES = 0.25, 0.1


class Part(NamedTuple):
    pack: Pack
    rows: np.ndarray
    recordings: bool


@dataclass(eq=False, kw_only=True)
class SimCLRData(DataModule):
    """A folder of images, class folders or recordings, with or without `train/` and `val/`.

    layout: what the folder holds. `auto` takes subfolders for classes only inside `train/`.
    val_fraction: by default a quarter of the recordings, or a tenth of the images.
    frame_interval: seconds between the frames that are used; 0 uses all.
    sec_interval: if set, a positive pair is two frames this many seconds apart.
    fps: the rate of frames that come as image files.
    min_area, jitter, blur: the smallest crop's share of the image, the colour jitter's strength, the blur's chance.
    frame: a (height, width) that images count as stretched to before cropping.
    pack_size: shrink images to this short side, once, in the pack.
    gpu_share: the share of JPEGs that a GPU decodes.
    """

    sample_keys = ("image", "label")

    layout: Literal["auto", "images", "classes", "recordings"] = "auto"
    val_fraction: Fraction | None = None  # type: ignore[assignment]
    frame_interval: NonNegativeFloat = 0.5
    sec_interval: PositiveFloat | None = None
    fps: PositiveFloat = 20.0
    min_area: Fraction = 0.08
    jitter: NonNegativeFloat = 1.0
    blur: Fraction = 0.5
    frame: tuple[PositiveInt, PositiveInt] | None = None
    pack_size: PositiveInt | None = None
    gpu_share: Fraction = 0.7

    def demo_root(self, count: int) -> Path:
        return pattern_classes(count, self.image_size)

    def read(self, root: Path, training: bool) -> None:
        train_folder, scored_folder = split_folder(root, "train"), split_folder(root, self.split)
        if not scored_folder and self.split not in ("val", "train"):
            raise MissingSplit(f"data.split={self.split}, but {root} has no folder of that name.")
        if scored_folder:
            if training and not train_folder:
                raise UserError(f"{root} has {scored_folder.name}/ but no train/. Put the training data there.")
            train, scored = self._open(train_folder) if train_folder else None, self._open(scored_folder)
        else:
            train, scored = self._split(self._open(train_folder or root), labelled=bool(train_folder))
            scored = train if self.split == "train" else scored
        labelled = self.layout == "classes" or (self.layout == "auto" and bool(train_folder or scored_folder))
        self.classes = self._classes(train or scored) if labelled else []
        self.training = train and self._views(train, training=True)
        self.validation = replace(self._views(scored, training=False), plain=True)
        if self.classes and self.validation and (self.validation.labels < 0).any():
            stranger = self.validation.pairs[self.validation.labels.argmin(), 0]
            if folder_classes(scored.pack)[0] != [""]:
                raise UserError(
                    f"{scored.pack.path(stranger)} is in none of the training classes. Move it, or set "
                    "data.layout=images to train without labels."
                )
            log.info("%s has no class folders, so only the loss is scored.", scored.pack.root)
            self.classes = []
        self.bank = replace(self.training, random=False, plain=True) if self.classes and self.training else None

    def _open(self, folder: Path) -> Part:
        listing = scan(folder, IMAGE_ENDINGS | VIDEO_ENDINGS)
        if not len(listing):
            raise no_files(listing, "images or videos")
        recordings = self.layout == "recordings" or (self.layout == "auto" and looks_like_recordings(listing))
        if recordings:
            pack = self.pack(frame_source(listing, self.fps, self.frame_interval, self.sec_interval), self.pack_size)
            count = len(set(map(recording_of, pack.groups()[0])))
            log.info("%s holds %d recordings; %s of their frames are used.", folder, count, f"{len(pack):,}")
        elif self.sec_interval:
            raise UserError(f"data.sec_interval needs recordings. If {folder} holds some, set data.layout=recordings.")
        else:
            pack = self.pack(scan_images(folder) if any(map(is_video, listing)) else listing, self.pack_size)
        return Part(pack, np.arange(len(pack)), recordings)

    def _split(self, part: Part, labelled: bool) -> tuple[Part, Part]:
        pack = part.pack
        usual = _HELD_OUT_RECORDINGS if part.recordings else _HELD_OUT_IMAGES
        fraction = usual if self.val_fraction is None else self.val_fraction
        rows = part.rows[pack.usable(part.rows, True, self.problems)]
        if part.recordings:
            clips, codes = pack.groups()
            names, places = np.unique(list(map(recording_of, clips)), return_inverse=True)
            chosen = hold_out(len(names), fraction, self.seed)
            self.records["test_roots.json"] = {"test_roots": [str(pack.root / name) for name in names[chosen]]}
            # A lone recording gives up its end, which is the part least like the rest.
            held = chosen[places[codes[rows]]] if len(names) > 1 else rows >= np.ceil(len(pack) * (1 - fraction))
        else:
            strata = folder_classes(pack)[1][rows] if labelled or self.layout == "classes" else None
            held = hold_out(len(rows), fraction, self.seed, strata)
        return part._replace(rows=rows[~held]), part._replace(rows=rows[held])

    @staticmethod
    def _classes(part: Part) -> list[str]:
        classes = [] if part.recordings else folder_classes(part.pack)[0]
        return classes if len(classes) > 1 and "" not in classes else []

    def _views(self, part: Part, training: bool) -> Views:
        pack = part.pack
        rows = part.rows[pack.usable(part.rows, training, self.problems)]
        pairs = frame_pairs(pack, rows, self.frame_interval, self.sec_interval)
        names, labels = folder_classes(pack)
        pipeline = None if self.augment is None else Pipeline(self.augment)
        augmentation = Augmentation(self.image_size, self.min_area, self.jitter, self.blur, self.frame, pipeline)
        return Views(
            Crops(pack, self.gpu_share), pairs, relabel(labels[pairs[:, 0]], names, self.classes), augmentation
        )
