import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from project.data import fingerprints
from project.data.fingerprints import Fingerprints, fingerprint
from project.data.split_record import SplitRecord


def of(images):
    pixels = [np.asarray(image) for image in images]
    return Fingerprints(*np.array([fingerprint(image, image) for image in pixels], np.uint64).T)


def random(count, seed):
    draws = np.random.default_rng(seed).integers(1, 2**64, (2, count), np.uint64)
    return Fingerprints(draws[0] >> np.uint64(16), draws[1])


def test_real_photos_are_recognised_when_resaved_and_not_taken_for_each_other(real_data):
    def resaved(image):
        image.resize((image.width * 2 // 3, image.height * 2 // 3)).save(file := io.BytesIO(), "JPEG", quality=70)
        return Image.open(file)

    paths = sorted((real_data / "classification/fruit/val").rglob("*.jpg"))
    photos = [ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths]
    known, copies = of(photos[::2]), of(map(resaved, photos))
    assert not copies.among(known).any()
    assert copies.resembling(known).tolist() == [True, False] * (len(photos) // 2)


def test_blank_images_resemble_nothing():
    dark, light = (of([Image.new("RGB", (9, 9), colour)]) for colour in ("black", "white"))
    assert dark.digest != light.digest and not dark.resembling(light).any()


def test_the_search_for_large_sets_finds_what_comparing_all_pairs_does(monkeypatch):
    known, others = random(3000, 0), random(500, 1)
    flips = np.uint64(1) << np.random.default_rng(2).integers(64, size=(3, 500)).astype(np.uint64)
    wanted = others.union(Fingerprints(known.digest[:500], known.perceptual[:500] ^ np.bitwise_or.reduce(flips)))
    expected = wanted.resembling(known)
    monkeypatch.setattr(fingerprints, "_MAX_COMPARISONS", 0)
    assert expected.sum() == 500 and np.array_equal(wanted.resembling(known), expected)


@pytest.mark.parametrize("count", [0, 1000])
def test_a_record_takes_14_bytes_an_image(count):
    record = SplitRecord().extended(random(count, 0), random(count // 10, 1), True)
    again = SplitRecord.from_bytes(record.as_bytes)
    assert len(record.as_bytes) < 14 * 1.1 * count + 100 and again.validates_on_test
    assert np.array_equal(again.trained, record.trained) and np.array_equal(again.held_out, record.held_out)
