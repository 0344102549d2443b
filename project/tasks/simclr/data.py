"""Finding a user's images or recordings, and splitting them."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from project.data.folders import folder_classes, relabel, split_folder
from project.data.scan import IMAGE_ENDINGS, VIDEO_ENDINGS, Listing, is_video, no_files, scan, scan_images
from project.data.scenes import pattern_classes
from project.data.seeding import hold_out
from project.data.splits import Identities, by_position, label_codes
from project.data.store.pack import Pack
from project.data.transforms.crops import Crops
from project.data.transforms.pipelines import Pipeline
from project.data.windows import Interpolation
from project.engine.arguments import Fraction
from project.engine.datamodule import DataModule
from project.errors import UserError
from project.tasks.simclr.recordings import frame_pairs, frame_source, looks_like_recordings, photos_of, recording_of
from project.tasks.simclr.samples import GREY_CHANCE, Augmentation, ViewCounts, Views

log = logging.getLogger(__name__)

_HELD_OUT_RECORDINGS, _HELD_OUT_IMAGES = 0.25, 0.1


class Part(NamedTuple):
    """`rows` of a pack of images or of the frames of recordings. Images are `labelled` by their folders, or not."""

    pack: Pack
    rows: np.ndarray
    recordings: bool
    labelled: bool
    mixed: bool = False  # each photo and each video is a recording

    def only(self, kept: np.ndarray) -> "Part":
        return self._replace(rows=self.rows[kept])

    def usable(self, training: bool, problems: dict[str, str]) -> "Part":
        return self.only(self.pack.usable(self.rows, training, problems))

    def identities(self) -> Identities:
        images, name = self.pack.fingerprints(self.rows), lambda index: self.pack.name(self.rows[index])
        if self.recordings:
            return Identities(images, name, groups=self.recording_numbers()[1])
        if not self.labelled:
            return Identities(images, name)
        classes, labels = folder_classes(self.pack)
        return Identities(images, name, label_codes(classes)[labels[self.rows]], labels[self.rows])

    def recording_numbers(self) -> tuple[np.ndarray, np.ndarray]:
        """The recordings' names, and each row's index among them."""
        clips, codes = self.pack.groups()
        names, indices = np.unique(clips if self.mixed else list(map(recording_of, clips)), return_inverse=True)
        return names, indices[codes[self.rows]]

    def positional_hold_out(self, settings: dict[str, Any]) -> np.ndarray | None:
        if not self.recordings:
            return by_position(settings, len(self.rows), self.identities().classes)
        names, numbers = self.recording_numbers()
        fraction = _HELD_OUT_RECORDINGS if settings["val_fraction"] is None else settings["val_fraction"]
        held = hold_out(len(names), fraction, settings["seed"])[numbers]
        pairs = frame_pairs(
            self.pack, self.rows[~held], settings.get("frame_interval", 0), settings.get("sec_interval")
        )
        return held if len(pairs) == settings["size"] else None


@dataclass(eq=False, kw_only=True)
class SimCLRData(DataModule):
    """A folder of images, class folders or recordings, with or without `train/` and `val/`.

    layout: what the folder holds. `mixed` is photos and videos.
        `auto` takes subfolders for classes only in `train/`.
    val_fraction: by default a quarter of the recordings, or a tenth of the images.
    frame_interval: seconds between the frames that are used; 0 uses all.
    sec_interval: if set, a positive pair is two frames this many seconds apart.
    fps: the rate of frames that come as image files.
    min_area, jitter: the smallest crop's share of the image, and the colour jitter's strength.
    blur, grey: their chances.
    frame: a (height, width) that images count as stretched to before cropping.
    pack_size: shrink images to this short side, once, in the pack.
    gpu_share: the share of JPEGs that a GPU decodes.
    """

    sample_keys = ("image", "label")

    layout: Literal["auto", "images", "classes", "recordings", "mixed"] = "auto"
    val_fraction: Fraction | None = None  # type: ignore[assignment]
    frame_interval: NonNegativeFloat = 0.5
    sec_interval: PositiveFloat | None = None
    fps: PositiveFloat = 20.0
    min_area: Fraction = 0.08
    jitter: NonNegativeFloat = 1.0
    blur: Fraction = 0.5
    grey: Fraction = GREY_CHANCE
    frame: tuple[PositiveInt, PositiveInt] | None = None
    interpolation: Interpolation = "bilinear"
    pack_size: PositiveInt | None = None
    gpu_share: Fraction = 0.7

    def demo_root(self, count: int) -> Path:
        return pattern_classes(count, self.image_size)

    def read(self, root: Path, training: bool) -> None:
        folders = {name: split_folder(root, name) for name in ("train", "val", "test", self.split)}
        labelled = self.layout == "classes" or (self.layout == "auto" and any(folders.values()))
        if not any(folders.values()):
            folders["train"] = root
        parts = {name: partial(self._open, folder, labelled) for name, folder in folders.items() if folder}
        whole = parts["train"]() if "train" in parts and "val" not in parts else None
        fraction = self.val_fraction
        if fraction is None:
            fraction = _HELD_OUT_RECORDINGS if whole and whole.recordings and not whole.mixed else _HELD_OUT_IMAGES
        found = {"train": whole} if whole else {}
        if whole and whole.recordings and fraction and len(whole.recording_numbers()[0]) == 1:
            # A lone recording gives up its end, which is the part least like the rest.
            end = whole.rows >= np.ceil(len(whole.pack) * (1 - fraction))
            found = {"train": whole.only(~end), "val": whole.only(end)}

        def find(name: str) -> Part | None:
            return found.get(name) or (parts[name]() if name in parts else None)

        train, scored = self.choose(root, find, training, with_training=labelled, fraction=fraction)
        assert scored is not None
        if scored.recordings and "validation_split.json" in self.records:
            names, numbers = scored.recording_numbers()
            self.records["test_roots.json"] = {
                "test_roots": [str(scored.pack.root / n) for n in names[np.unique(numbers)]]
            }
        self.classes = self._classes(train or scored) if labelled else []
        self.training = train and self._views(train)
        self.validation = replace(self._views(scored), plain=True)
        if self.classes and self.validation and (self.validation.labels < 0).any():
            stranger = self.validation.pairs[self.validation.labels.argmin(), 0]
            if folder_classes(scored.pack)[0] != [""]:
                raise UserError(
                    f"{scored.pack.path(stranger)} is in none of the training classes. Move it, or set "
                    "data.layout=images to train without labels."
                )
            log.info("%s has no class folders, so only the loss is scored.", scored.pack.root)
            self.classes = []
        self.bank = self.plain_training() if self.classes and self.training else None

    def plain_training(self) -> Views:
        return replace(self.training, random=False, plain=True)

    def adopt(self, facts: dict[str, Any]) -> None:
        if self.training:
            self.training.counts = ViewCounts(*facts.get("views", ()))

    def _open(self, folder: Path, labelled: bool) -> Part:
        listing = scan(folder, IMAGE_ENDINGS | VIDEO_ENDINGS)
        if not len(listing):
            raise no_files(listing, "images or videos")
        recordings = self.layout == "recordings" or (self.layout == "auto" and looks_like_recordings(listing))
        if self._is_mixed(listing, labelled):
            pack = self.pack(frame_source(listing, self.fps, self.frame_interval, None, mixed=True), self.pack_size)
            log.info("%s holds photos and videos; %s photos and frames are used.", folder, f"{len(pack):,}")
            return Part(pack, np.arange(len(pack)), recordings=True, labelled=False, mixed=True)
        if recordings:
            pack = self.pack(frame_source(listing, self.fps, self.frame_interval, self.sec_interval), self.pack_size)
            count = len(set(map(recording_of, pack.groups()[0])))
            log.info("%s holds %d recordings; %s of their frames are used.", folder, count, f"{len(pack):,}")
        elif self.sec_interval:
            raise UserError(f"data.sec_interval needs recordings. If {folder} holds some, set data.layout=recordings.")
        else:
            pack = self.pack(scan_images(folder) if any(map(is_video, listing)) else listing, self.pack_size)
        return Part(pack, np.arange(len(pack)), recordings, labelled and not recordings)

    def _is_mixed(self, listing: Listing, labelled: bool) -> bool:
        if self.layout == "mixed" and self.sec_interval:
            raise UserError("data.sec_interval pairs frames, and photos have none. Set data.layout=recordings.")
        if self.layout != "auto" or self.sec_interval or not any(map(is_video, listing)):
            return self.layout == "mixed"
        photos = photos_of(listing)
        in_classes = labelled and all("/" in name for name in photos)
        return not in_classes and 2 * len(photos) > sum(not is_video(name) for name in listing)

    @staticmethod
    def _classes(part: Part) -> list[str]:
        classes = [] if part.recordings else folder_classes(part.pack)[0]
        return classes if len(classes) > 1 and "" not in classes else []

    def _views(self, part: Part) -> Views:
        pack = part.pack
        pairs = frame_pairs(pack, part.rows, self.frame_interval, self.sec_interval)
        names, labels = folder_classes(pack)
        pipeline = None if self.augment is None else Pipeline(self.augment)
        augmentation = Augmentation(
            self.image_size, self.min_area, self.jitter, self.blur, self.frame, pipeline, self.grey
        )
        return Views(
            Crops(pack, self.gpu_share, self.interpolation),
            pairs,
            relabel(labels[pairs[:, 0]], names, self.classes),
            augmentation,
        )
