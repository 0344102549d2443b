"""Opening a local file with GDAL, and finding where it lies on the ground."""

import functools
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from project.data.formats.tables import read_text
from project.data.scan import ending
from project.errors import UserError, require
from project.tasks.polygon.shapes import apply

GDAL_ENDINGS = frozenset(
    ".tif .tiff .jp2 .j2k .vrt .img .ntf .nitf .bil .bip .bsq .pix .kea .ecw .sid .mbtiles".split()  # noqa: SIM905
)
WEB_MERCATOR = "EPSG:3857"

# Formats that hold their own pixels. A description of a web service could otherwise pass for an image.
_DRIVERS = (  # noqa: SIM905
    "GTiff PNG JPEG WEBP BMP GIF PNM JP2OpenJPEG JP2KAK JP2ECW ECW MrSID HFA NITF ENVI EHdr GenBin PAux LAN PCIDSK KEA "
    "GPKG MBTiles netCDF HDF5Image RST SAGA RRASTER RMF AAIGrid"
).split()
_BLOCK_CACHE = 32 << 20  # bytes; GDAL's own default grows with the machine
_EQUATOR = 2 * math.pi * 6_378_137
_XYZ_NAMES = [
    re.compile(r"(?:^|/)OAM-(?P<x>\d+)-(?P<y>\d+)-(?P<z>\d+)[^/\d]*$"),
    re.compile(r"(?:^|/)(?P<z>1[2-9]|2[0-4])/(?P<x>[1-9]\d*)/(?P<y>[1-9]\d*)(?:@2x)?\.\w+$"),
]


@contextmanager
def gdal(name: object) -> Iterator[Any]:
    rasterio = require("rasterio", "geo")
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE):
            yield rasterio
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError) as error:
        raise UserError(f"Cannot read {name}: {str(error.__cause__ or error).rstrip('.')}.") from error


def open_dataset(path: Path, warp_to: str | None = None) -> Any:
    """With `warp_to`, the file is seen through a north-up grid in that CRS."""
    with gdal(path) as rasterio:
        file = rasterio.io.DatasetReader(str(path.absolute()), driver=["VRT"] if _is_vrt(path) else _DRIVERS)
        if warp_to is None:
            return file
        masked = file.nodata is not None or any(kind.name == "alpha" for kind in file.colorinterp)
        source = {"src_crs": file.gcps[1]} if file.transform.is_identity else {}
        return require("rasterio.vrt", "geo").WarpedVRT(file, crs=warp_to, add_alpha=not masked, **source)


def _is_vrt(path: Path) -> bool:
    return ending(path.name) == ".vrt"


def vrt_sources(path: Path, above: tuple[Path, ...] = ()) -> list[Path]:
    """The files that a VRT reads, which must be local rasters. Other formats have none."""
    if not _is_vrt(path):
        return []
    try:
        elements = [
            e for e in ElementTree.parse(path).iter() if e.tag.lower().endswith(("filename", "dataset", "path"))
        ]
    except (ElementTree.ParseError, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}.") from error
    names = {(element.text or "").strip(): element.get("relativeToVRT") == "1" for element in elements}
    sources = []
    for name in filter(None, names):
        source = ((path.parent if names[name] else Path.cwd()) / name).resolve()
        if not source.is_file() or source in above:
            raise UserError(f"Cannot read {path}: its source {name} is not a local file, or leads back to it.")
        sources += [source, *vrt_sources(source, (*above, source))]
        open_dataset(source).close()
    return sources


@functools.lru_cache(64)
def crs_text(description: str) -> str:
    """A CRS's code if it is exactly that code's, and else its WKT. A look-alike can have another datum."""
    with gdal("the CRS") as rasterio:
        crs = rasterio.crs.CRS.from_user_input(description)
        code = crs.to_authority(confidence_threshold=100)
        return ":".join(code) if code else crs.to_wkt()


def georeference(file: Any, path: Path) -> tuple[np.ndarray, str | None, bool]:
    """The map from pixels to coordinates, their CRS, and whether that map is exact or control points need a warp."""
    transform, (points, crs) = np.array(tuple(file.transform), float).reshape(3, 3), file.gcps
    if not file.transform.is_identity:
        if file.crs:
            return transform, crs_text(file.crs.to_wkt()), True
        projection = next(filter(Path.exists, map(path.with_suffix, (".prj", ".PRJ"))), None)
        try:
            return transform, projection and crs_text(read_text(projection).strip()), True  # type: ignore[return-value]
        except UserError as error:
            raise UserError(f"Cannot read {path}: {projection} describes no CRS.") from error
    if not points:
        return transform, None, True
    pixels, places = np.array([(p.col, p.row, 1) for p in points]), np.array([(p.x, p.y) for p in points])
    fit, _, rank, _ = np.linalg.lstsq(pixels, places)
    if rank < 3:
        raise UserError(f"Cannot read {path}: it needs three control points that are not on one line.")
    transform[:2] = fit.T
    exact = np.abs(apply(np.linalg.inv(transform), places) - pixels[:, :2]).max() < 0.5
    return transform, crs_text(crs.to_wkt()) if crs else None, bool(exact or not crs)


def xyz_tile(path: Path, width: int, height: int) -> tuple[np.ndarray, int] | None:
    """The Web Mercator transform and the zoom level of a map tile, whose name is its georeference."""
    found = next(filter(None, (pattern.search(path.absolute().as_posix()) for pattern in _XYZ_NAMES)), None)
    if not found or width != height or width % 256:
        return None
    x, y, level = (int(found[name]) for name in "xyz")
    if level > 30 or max(x, y) >= 2**level:
        return None
    side = _EQUATOR / 2**level
    west, north = x * side - _EQUATOR / 2, _EQUATOR / 2 - y * side
    return np.array([[side / width, 0, west], [0, -side / width, north], [0, 0, 1]]), level
