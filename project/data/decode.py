"""Turning an image file's bytes into upright uint8 RGB pixels of shape (H, W, 3). The content picks the decoder."""

import enum
import io
import logging
import warnings
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from project.errors import UserError
from project.files import PathLike

log = logging.getLogger(__name__)

MAX_PIXELS = 250_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "HEIF", "AVIF", "PPM")
_JPEG_END = b"\xff\xd9"
_ORIENTATION_TAG = 0x0112
_REDUCED = {2: cv2.IMREAD_REDUCED_COLOR_2, 4: cv2.IMREAD_REDUCED_COLOR_4, 8: cv2.IMREAD_REDUCED_COLOR_8}

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
# Oversized images are refused below, and a damaged EXIF block only means "no orientation".
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.(TiffImagePlugin|JpegImagePlugin)")


class Kind(enum.IntEnum):
    UNREADABLE = 0
    BASELINE_JPEG = 1  # any decoder takes it
    PROGRESSIVE_JPEG = 2  # slow on a GPU
    TRUNCATED_JPEG = 3
    OTHER = 4  # left to Pillow


class Header(NamedTuple):
    """What a decoder needs to know. Height and width are as stored, before the EXIF `orientation` (1 to 8)."""

    kind: Kind
    height: int = 0
    width: int = 0
    orientation: int = 1
    problem: str = ""


def inspect(data: bytes) -> Header:
    """Read the header, and prove that the rest decodes (a JPEG at an eighth of its size)."""
    return _inspect(data, keep_pixels=False)[0]


def _inspect(data: bytes, keep_pixels: bool) -> tuple[Header, np.ndarray | None]:
    """With `keep_pixels`, a sound file is proved by decoding it in full, and the pixels as stored are returned too."""
    try:
        with _open(data) as image:
            width, height = image.size
            if width * height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if image.format not in ("JPEG", "MPO"):
                # Pillow turns a TIFF upright as it loads, so size and orientation are read afterwards.
                image.load()
                header = Header(Kind.OTHER, image.height, image.width, _orientation(image))
                return header, to_rgb(image) if keep_pixels else None
            kind = Kind.PROGRESSIVE_JPEG if image.info.get("progressive") else Kind.BASELINE_JPEG
            if image.mode not in ("RGB", "L"):
                kind = Kind.OTHER
            orientation = _orientation(image)
        pixels = _decode_plain_jpeg(data, kind) if keep_pixels and data.endswith(_JPEG_END) else None
        try:
            if pixels is None:
                _load_small(data)
        except OSError:
            _load_small(data + _JPEG_END)
            kind = Kind.TRUNCATED_JPEG
        return Header(kind, height, width, orientation), pixels
    except Image.DecompressionBombError:
        return Header(Kind.UNREADABLE, problem=f"over {MAX_PIXELS // 10**6} megapixels; shrink or tile it"), None
    except UnidentifiedImageError:
        return Header(Kind.UNREADABLE, problem="not an image" if data else "empty file"), None
    except Exception as error:  # Pillow's plugins raise many types on damaged files.
        return Header(Kind.UNREADABLE, problem=str(error) or type(error).__name__), None


def decode(data: bytes | np.ndarray, kind: int, orientation: int = 1) -> np.ndarray:
    """Decode bytes that `inspect` found to be of this `kind`."""
    pixels = _decode_plain_jpeg(data, kind)
    if pixels is None:
        with _open(bytes(data) + (_JPEG_END if kind == Kind.TRUNCATED_JPEG else b"")) as image:
            pixels = to_rgb(image)
    return upright(pixels, orientation)


def _decode_plain_jpeg(data: bytes | np.ndarray, kind: int) -> np.ndarray | None:
    """`None` for any other kind, and for a file that OpenCV refuses."""
    if kind not in (Kind.BASELINE_JPEG, Kind.PROGRESSIVE_JPEG):
        return None
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)


def decode_reduced(jpeg: np.ndarray, factor: int, orientation: int) -> np.ndarray | None:
    """A plain JPEG at 1/2, 1/4 or 1/8 of its size, rounded up, which skips most of the work. `None` if refused."""
    pixels = cv2.imdecode(jpeg, _REDUCED[factor] | cv2.IMREAD_IGNORE_ORIENTATION)
    return None if pixels is None else upright(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB), orientation)


def read_image(path: PathLike, exif: bool = True) -> np.ndarray:
    """Read one file. An unreadable one is an error that names it."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    header, pixels = _inspect(data, keep_pixels=True)
    if header.kind == Kind.UNREADABLE:
        raise UserError(f"Cannot read {path}: {header.problem}.")
    if header.kind == Kind.TRUNCATED_JPEG:
        log.warning("%s is truncated, and was decoded as far as it goes.", path)
    orientation = header.orientation if exif else 1
    return decode(data, header.kind, orientation) if pixels is None else upright(pixels, orientation)


def to_rgb(image: Image.Image) -> np.ndarray:
    """Any Pillow mode as RGB: deep greys are scaled to 8 bits, and transparency is laid over white."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        white = max(1.0 if image.mode == "F" else 65535.0, float(values.max()))
        image = Image.fromarray((values.clip(min=0) * (255 / white)).round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image.convert("RGB"))


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Apply an EXIF orientation to an array of shape (H, W, ...)."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    _, data = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])
    return data.tobytes()


def open_image(file: PathLike | io.BytesIO) -> Image.Image:
    """Open a file with Pillow, which reads only its header so far."""
    # A fixed list keeps out formats, such as EPS, that Pillow hands to other programs.
    Image.init()
    return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _open(data: bytes) -> Image.Image:
    return open_image(io.BytesIO(data))


def _load_small(jpeg: bytes) -> None:
    with _open(jpeg) as image:
        image.draft(None, (1, 1))
        image.load()


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(_ORIENTATION_TAG)
    except Exception:  # An unreadable EXIF block does not spoil the pixels.
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1
