import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from project.data.decode import Kind, decode, inspect, read_image
from project.errors import UserError
from tests.support import photo

PHOTO = photo()
GREY = np.repeat(np.asarray(Image.fromarray(PHOTO).convert("L"))[..., None], 3, 2)


def difference(first, second):
    assert first.shape == second.shape and first.dtype == np.uint8
    return np.abs(first.astype(int) - second).mean()


@pytest.mark.parametrize(
    ("name", "mode", "options", "expected", "tolerance"),
    [
        ("a.jpg", "RGB", {"quality": 95}, PHOTO, 3),
        ("a.jpg", "RGB", {"quality": 95, "progressive": True}, PHOTO, 3),
        ("grey.jpg", "L", {"quality": 95}, GREY, 1),
        ("cmyk.jpg", "CMYK", {"quality": 95}, PHOTO, 3),
        ("palette.png", "P", {}, PHOTO, 16),
        ("palette.gif", "P", {}, PHOTO, 16),
        ("opaque.png", "RGBA", {}, PHOTO, 0),
        ("grey_alpha.png", "LA", {}, GREY, 0),
        ("a.webp", "RGB", {"lossless": True}, PHOTO, 0),
        ("a.HEIC", "RGB", {"format": "HEIF", "quality": -1, "chroma": 444}, PHOTO, 1),
        ("a.tif", "RGB", {}, PHOTO, 0),
        ("a.bmp", "RGB", {}, PHOTO, 0),
        ("really_png.JPEG", "RGBA", {"format": "PNG"}, PHOTO, 0),
        ("größe 照片.PNG", "RGB", {}, PHOTO, 0),
    ],
)
def test_file_kinds(name, mode, options, expected, tolerance):
    Image.fromarray(PHOTO).convert(mode).save(name, **options)
    assert difference(read_image(name), expected) <= tolerance


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_sixteen_bits_are_scaled_not_clipped(name):
    Image.fromarray(GREY[..., 0].astype(np.uint16) * 257).save(name)
    assert difference(read_image(name), GREY) == 0


def test_sixteen_bit_colour():
    cv2.imwrite("deep.png", PHOTO[..., ::-1].astype(np.uint16) * 257)
    assert difference(read_image("deep.png"), PHOTO) == 0


def test_transparency_lies_over_white():
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save("clear.png")
    assert (read_image("clear.png") == 255).all()


@pytest.mark.parametrize("ending", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, ending):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PHOTO).save(f"a.{ending}", exif=exif, **({} if ending == "tif" else {"quality": 95}))
    tagged = Image.fromarray(PHOTO)
    tagged.getexif()[0x0112] = orientation
    assert difference(read_image(f"a.{ending}"), np.asarray(ImageOps.exif_transpose(tagged))) < 4
    if ending != "tif":
        assert difference(read_image(f"a.{ending}", exif=False), PHOTO) < 4


def test_invalid_exif_means_upright():
    exif = Image.Exif()
    exif[0x0112] = 0
    Image.fromarray(PHOTO).save("zero.jpg", exif=exif, quality=95)
    Image.fromarray(PHOTO).save("garbled.jpg", exif=b"Exif\0\0garbled", quality=95)
    assert difference(read_image("zero.jpg"), PHOTO) < 3
    assert difference(read_image("garbled.jpg"), PHOTO) < 3


def test_truncated_jpeg_is_decoded_as_far_as_it_goes(tmp_path, messages):
    large, file = photo(256, 256), io.BytesIO()
    Image.fromarray(large).save(file, "JPEG", quality=95)
    (tmp_path / "cut.jpg").write_bytes(file.getvalue()[: file.tell() // 2])
    assert difference(read_image("cut.jpg")[:64], large[:64]) < 3
    assert "truncated" in messages[0]


@pytest.mark.parametrize("options", [{"format": "JPEG"}, {"format": "JPEG", "progressive": True}, {"format": "PNG"}])
def test_reading_in_one_pass_gives_what_inspecting_and_decoding_give(options, tmp_path):
    file, rng = io.BytesIO(), np.random.default_rng(0)
    Image.fromarray(PHOTO).save(file, **options)
    for damaged_bytes in [0, *[1, 3] * 20]:
        data = np.frombuffer(file.getvalue(), np.uint8).copy()
        data[rng.integers(len(data), size=damaged_bytes)] = rng.integers(256, size=damaged_bytes)
        (tmp_path / "photo").write_bytes(data)
        if (header := inspect(data.tobytes())).kind == Kind.UNREADABLE:
            with pytest.raises(UserError):
                read_image("photo")
        else:
            assert np.array_equal(read_image("photo"), decode(data, header.kind, header.orientation))


@pytest.mark.parametrize("side", [16_000, 60_000])
def test_oversized_image_is_refused_from_its_header(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    found = inspect(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    assert found.kind == Kind.UNREADABLE and "250 megapixels" in found.problem


@pytest.mark.parametrize("content", [b"", b"plain text", b"\xff\xd8\xff\xe0 no more"])
def test_unreadable_file_is_named(tmp_path, content):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(UserError, match=r"bad\.jpg"):
        read_image("bad.jpg")
