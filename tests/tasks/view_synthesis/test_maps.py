"""Maps and photos that would come out inside out, upside down or in the wrong colours."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

import project
from project.data.samples import Request
from project.tasks.view_synthesis import ViewSynthesisData
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.agreement import aligned
from project.tasks.view_synthesis.layout import Layout
from tests.tasks.view_synthesis.scenery import box_scene, write_scenes


def off_centre():
    return (np.roll(part, (-10, 24), (0, 1)) for part in box_scene())


@pytest.mark.parametrize("name", ["depth", "Depth_Maps", "disp", "midas"])
@pytest.mark.parametrize("holds_depth", [False, True])
def test_a_folder_of_maps_is_read_the_right_way_round(name, holds_depth, messages):
    image, near = box_scene()
    Path("data", name).mkdir(parents=True)
    Image.fromarray(image).save("data/a.png")
    inverted = holds_depth and name != "disp"
    Image.fromarray((200 - 150 * near if inverted else 30 + 200 * near).astype(np.uint8)).save(f"data/{name}/a.png")
    (photo,) = project.load("view_synthesis").predict("data")
    assert np.array_equal(photo.surface, near)
    assert any(f"read as {'depth' if inverted else 'disparity'}" in line for line in messages) == (name != "disp")
    assert Layout.of(Path("data"), depth=True).depth


def test_grey_twins_of_the_photos_are_not_photos(messages):
    write_scenes("data", 2)
    shutil.move("data/images", "data/holiday"), shutil.move("data/disparity", "data/far")
    shutil.copytree("data/holiday", "data/more")
    assert sorted({name.partition("/")[0] for name in Layout.of(Path("data")).photos}) == ["holiday", "more"]
    assert any("far holds grey pictures" in line for line in messages)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_a_turned_map_is_turned_back(axes, messages):
    image, near = off_centre()
    assert np.array_equal(project.load("view_synthesis").predict(image, disparity=np.flip(near, axes))[0].surface, near)
    write_scenes("data", 1)
    Image.fromarray(image).save("data/images/p0.png")
    Path("data/disparity/p0.png").write_bytes(maps.encode(np.flip(near, axes)))
    (data := ViewSynthesisData("data", image_size=(64, 96), val_fraction=0)).setup("fit")
    assert np.array_equal(data.training.load(Request(np.arange(1)))["target_disparity"][0, 0], near)
    assert sum("turned to fit" in line for line in messages) == 2


def test_a_map_of_the_stored_pixels_turns_with_its_photo():
    image, ground = box_scene()[0], np.linspace(0, 1, 64, dtype=np.float32)[:, None].repeat(96, 1)
    for given in (ground, ground[::-1]):
        assert np.array_equal(aligned(image, given, orientation=3)[0], ground)


def test_another_photos_map_is_named():
    (image, near), other = off_centre(), np.zeros((64, 96), np.float32)
    other[26:36, 4:10] = other[52:58, 30:70] = 1
    assert aligned(image, near)[1] is None and "another photo" in aligned(image, other)[1]


def test_a_grey_map_in_lossy_webp():
    ramp = np.add.outer(np.arange(120), np.arange(130)).astype(np.uint8)
    Image.fromarray(ramp).convert("RGB").save("map.webp")
    assert np.abs(maps.read_values(Path("map.webp")) - ramp).mean() < 1


@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
def test_a_wide_gamut_photo_becomes_srgb(ending, synthesis_run):
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    display_p3 = {b"rXYZ": (0.515, 0.241, -0.001), b"gXYZ": (0.292, 0.692, 0.042), b"bXYZ": (0.157, 0.067, 0.784)}
    for tag, xyz in display_p3.items():
        at = int.from_bytes(profile[profile.index(tag) + 4 :][:4], "big") + 8
        profile[at : at + 12] = np.rint(65536 * np.array(xyz)).astype(">i4").tobytes()
    write_scenes("data", 1)
    Path("data/images/p0.png").unlink()
    stored = Image.new("RGB", (96, 64), (200, 60, 50))
    stored.save(f"data/images/p0.{ending}", icc_profile=bytes(profile), quality=100)
    true = ImageCms.profileToProfile(stored, io.BytesIO(profile), ImageCms.createProfile("sRGB")).getpixel((0, 0))
    assert project.load("view_synthesis").predict("data")[0].view()[9, 9].tolist() == pytest.approx(true, abs=3)
    assert project.load(synthesis_run).predict("data")[0].view()[9, 9, 0] < true[0] - 10
    for srgb, red in ((True, true[0]), (False, 200)):
        (data := ViewSynthesisData("data", image_size=64, val_fraction=0, srgb=srgb, pack_size=32)).setup("fit")
        assert 255 * data.training.load(Request(np.arange(1)))["target"][0, 0].mean() == pytest.approx(red, abs=3)
