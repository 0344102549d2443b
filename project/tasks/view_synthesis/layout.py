"""Telling a folder's photos from their maps."""

import logging
import os
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from project.data.decode import read_image
from project.data.scan import IMAGE_ENDINGS, Listing, ending, listed, scan, scan_images, subfolder, subfolders
from project.errors import UserError, format_list
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.agreement import hold_disparity
from project.tasks.view_synthesis.stereo import holds_stereo

log = logging.getLogger(__name__)

_MAP_FOLDER = re.compile(
    r"((estimated|mono|pred|gt)[-_ ]?)?(depths?|disp|disparit(y|ies)|midas|dpt)([-_ ]?(maps?|images?|anything\w*))?"
)
_EXAMINED = 16  # of a folder's maps, to tell what they hold


def map_folders(folder: Path) -> list[Path]:
    """The folders in `folder` that are named for maps, the best name first."""
    names = [name for name in subfolders(folder) if _MAP_FOLDER.fullmatch(name.lower())]
    return [folder / name for name in sorted(names, key=lambda n: (n.lower() != "disparity", n.lower() != "depth"))]


class Layout(NamedTuple):
    """A folder's photos and maps."""

    photos: Listing
    maps: Listing | None
    depth: bool  # whether the maps are larger where things are farther
    stereo: bool = False  # whether the photos are left views, each with its map beside it

    @classmethod
    def of(cls, folder: Path, depth: bool = False, quiet: bool = False) -> "Layout":
        """Photos are in `images/` or else in the folder itself. `depth` says that the maps are known to hold that.

        With `quiet`, the other files among stereo pairs are not named.
        """
        images, named = subfolder(folder, "images"), map_folders(folder)
        if images is None and holds_stereo(folder):
            files = scan(folder, IMAGE_ENDINGS | maps.MAP_ENDINGS, quiet)
            views = (name for name in files if ending(name) in IMAGE_ENDINGS)
            left_views = listed(folder, [name for name in views if Path(name).stem.lower() == "left"])
            if not len(left_views):
                raise UserError(f"{folder} has a {maps.STEREO_MAP} file, but no left.png beside it. Add that.")
            measured = listed(folder, [name for name in files if ending(name) in maps.MAP_ENDINGS])
            return cls(left_views, measured, False, stereo=True)
        photos = scan_images(images or folder)
        if images is None and (apart := (*(f"{one.name}/" for one in named), *_grey_twins(photos, named))):
            photos = listed(folder, [name for name in photos if not name.startswith(apart)])
            if not len(photos):
                raise UserError(f"{folder} has maps but no photos. Put them in {folder / 'images'}.")
        if not named:
            return cls(photos, None, False)
        if named[1:]:
            log.info("The maps are those in %s. Left out: %s", named[0], format_list(one.name for one in named[1:]))
        files = scan(named[0], maps.MAP_ENDINGS)
        if not depth and "disp" not in named[0].name.lower():
            # Many programs, AdaMPI among them, write disparity to a folder named depth.
            depth = not hold_disparity(named[0] / name for name in islice(files, _EXAMINED))
            verdict = "depth, which is larger where farther. If it holds disparity, rename it to disparity"
            other = "disparity, since it is larger where things look nearer. If it is not, set data.depth or --depth"
            log.info("%s is read as %s.", named[0], verdict if depth else other)
        return cls(photos, files, depth)

    def map_files(self) -> list[Path | None]:
        """Each photo's map, if it has one."""
        if not self.maps:
            return [None] * len(self.photos)
        names = (str(Path(name).with_stem(maps.STEREO_MAP)) if self.stereo else name for name in self.photos)
        files = list(map(maps.MapFolder.of(self.maps.root, self.maps).find, names))
        if not any(files):
            raise UserError(
                f"No file in {self.maps.root} is named like a photo: it has {format_list(self.maps, 2)}, and the "
                f"photos are {format_list(self.photos, 2)}. Give each map its photo's name, or remove the folder to "
                "have them estimated."
            )
        return files


def _grey_twins(photos: Listing, known: list[Path]) -> list[str]:
    """The other folders that hold a grey picture for each of some colour photos. Those are maps or masks."""
    folders: dict[str, dict[str, str]] = {}
    for name in photos:
        top, slash, rest = name.partition("/")
        folders.setdefault(top + slash if slash else "", {})[os.path.splitext(rest or top)[0]] = name

    def is_grey(name: str) -> bool | None:
        try:
            return int(np.ptp(read_image(photos.root / name), axis=2).max()) <= 2
        except UserError:
            return None

    stems = {stem: name for files in folders.values() for stem, name in files.items()}
    firsts = {stem: name for files in reversed(folders.values()) for stem, name in files.items()}
    twins = []
    for top, files in folders.items():
        others = [firsts[stem] if stems[stem] == name else stems[stem] for stem, name in files.items()]
        if not top or photos.root / top in known or any(map(str.__eq__, others, files.values())):
            continue
        if all(
            is_grey(name) and is_grey(other) is False for name, other in zip(files.values(), others[:3], strict=False)
        ):
            log.warning(
                f"{photos.root / top} holds grey pictures that are named like the photos, so it is left out. If they "
                "are the photos' maps, rename it to disparity or depth."
            )
            twins.append(top)
    return twins
