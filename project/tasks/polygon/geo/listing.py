"""The files of a root, which is a folder or one raster."""

import os
from pathlib import Path

from project.data.scan import Listing, ending, listed, scan
from project.errors import UserError
from project.tasks.polygon.geo.datasets import vrt_sources
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS, WORLD_FILES
from project.tasks.polygon.geo.vectors import VECTOR_ENDINGS

_ENDINGS = RASTER_ENDINGS | VECTOR_ENDINGS
_SIDECARS = frozenset({".prj", ".shx", ".dbf", ".cpg", ".xml", ".tfw", ".j2w", ".msk", ".hdr", ".ovr", *WORLD_FILES})


def list_root(root: Path) -> tuple[Listing, object]:
    """The imagery and labels, and a value that changes when they do, or the files that go with them."""
    if root.is_dir():
        listing, state = scan(root, _ENDINGS, quiet=True), scan(root, _ENDINGS | _SIDECARS).fingerprint
    elif ending(root.name) not in RASTER_ENDINGS:
        raise UserError(f"data.root: {root} is no raster. Give one, or the folder that holds the imagery.")
    else:
        beside = sorted(name for name in os.listdir(root.parent) if name[0] != ".")
        masks = {f"{root.stem}{mark}{word}".lower() for mark in "-_." for word in ("mask", "label", "gt")}
        labels = [name for name in beside if ending(name) in VECTOR_ENDINGS or Path(name).stem.lower() in masks]
        names = [root.name, *(name for name in labels if ending(name) in _ENDINGS)]
        sidecars = [name for name in beside if ending(name) in _SIDECARS]
        listing, state = listed(root.parent, names), listed(root.parent, names + sidecars).fingerprint
    sources = [str(source) for name in listing if ending(name) == ".vrt" for source in vrt_sources(listing.root / name)]
    return listing, (state, listed(listing.root, sources).fingerprint)
