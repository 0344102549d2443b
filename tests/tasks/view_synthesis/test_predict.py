import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

import project
from project.data.formats import video
from project.errors import UserError
from project.tasks.view_synthesis import write
from project.tasks.view_synthesis.rendering.camera import FOCAL
from project.tasks.view_synthesis.rendering.writers import page, video_cameras
from tests import support
from tests.tasks.view_synthesis.scenery import box_scene, decibels, red_centre, write_scenes

BOX = ["data/images/p0.png", "--disparity", "data/disparity/p0.png"]


@pytest.fixture
def photo():
    """The box scene in 3D, as it also lies in data/."""
    write_scenes("data", 1, 96, 64)
    return project.load("view_synthesis").predict("data")[0]


def predict(*arguments, model="view_synthesis"):
    return support.run("predict", model, *arguments)


def test_without_training_the_box_moves_and_the_wall_closes_behind_it(photo):
    image = box_scene(96, 64)[0]
    assert np.array_equal(photo.view(), image)
    view = photo.view((0.2, -0.1, 0))
    np.testing.assert_allclose(red_centre(view) - red_centre(image), [0.2 * FOCAL * 64, -0.1 * FOCAL * 96], atol=0.5)
    uncovered = view[30:70, 22:27]
    assert uncovered[..., 0].max() < 70 and uncovered.max(2).min() > 0


@pytest.mark.parametrize(("ending", "motion"), [("mp4", "swing"), ("GIF", "circle"), ("mp4", "zoom"), ("mp4", "orbit")])
def test_videos(photo, ending, motion):
    predict(*BOX, "-o", f"a.{ending}", "--motion", motion, "--strength", 1.5, "--frames", 9, "--fps", 10).succeeded()
    if ending == "mp4":
        times, frames = zip(*((time, pixels()) for time, pixels in video.frames("a.mp4")), strict=True)
        assert times[-1] == pytest.approx(0.8)
    else:
        frames = [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(Image.open("a.GIF"))]
    for frame, wanted in zip(frames, photo.views(video_cameras(photo, motion, 9, 1.5, None, None)), strict=True):
        assert decibels(frame, wanted) > 24 and np.abs(red_centre(frame) - red_centre(wanted)).max() < 1


def test_a_video_of_odd_sides_plays():
    image, disparity = box_scene(33, 45)
    write(project.load("view_synthesis").predict(image, disparity=disparity)[0], "odd.mp4", frames=2)
    assert [pixels().shape for _, pixels in video.frames("odd.mp4")] == [(34, 46, 3)] * 2


def test_the_left_eye_sees_near_things_further_right(photo):
    predict(*BOX, "-o", "a.png", "--strength", 2, "--focus", 0).succeeded()
    left, right = np.split(np.array(Image.open("a.png")), 2, axis=1)
    assert (red_centre(left) - red_centre(right)).tolist() == pytest.approx([0.12 * FOCAL * 64, 0], abs=0.8)
    predict(*BOX, "-o", "b.png", "--strength", 2).succeeded()
    left, right = np.split(np.array(Image.open("b.png")), 2, axis=1)
    assert np.abs(red_centre(left) - red_centre(right)).max() < 0.2 and decibels(left, right) < 35


def test_planes_as_arrays(photo, synthesis_run):
    predict(*BOX, "-o", "a.npz", "--size", 48, model=synthesis_run).succeeded()
    saved, canvas = np.load("a.npz"), np.zeros((48, 32, 3))
    assert saved["rgba"].shape == (2, 48, 32, 4) and saved["disparity"].shape == (2,)
    for plane in saved["rgba"][::-1]:
        canvas += plane[..., 3:] / 255 * (plane[..., :3] - canvas)
    assert np.abs(canvas - project.load(synthesis_run).predict("data", size=48)[0].view()).max() < 0.6


@pytest.mark.parametrize("size", [(1, 1), (3, 900), (500, 130)])
def test_any_shape_is_kept(size, synthesis_run, refine_run, inpainting_run):
    image, disparity = support.photo(*size), np.random.default_rng(0).random((7, 7))
    for model in ("view_synthesis", synthesis_run, refine_run):
        assert project.load(model).predict([image], disparity=[disparity])[0].view((0.1, 0, 0)).shape == image.shape
    assert project.load(inpainting_run).predict(image, disparity=disparity, size=900)[0].image.shape == image.shape


def test_the_page_stands_alone_and_names_stay_text(photo):
    photo.name = '/private/"><b>$x.jpg'
    text = page(photo, 1)
    assert "&quot;&gt;&lt;b&gt;$x.jpg" in text and "<b>" not in text and "private" not in text
    assert "://" not in text and text.count("data:image/webp") == 4


def test_a_turned_photo_comes_out_upright(photo):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(BOX[0]).rotate(90, expand=True).save("turned.png", exif=exif)
    turned = project.load("view_synthesis").predict("turned.png", disparity=BOX[2])[0]
    assert turned.planes.equal(photo.planes)


def test_several_photos_go_to_a_folder(photo):
    write_scenes("data", 2)
    for part in ("images", "disparity"):
        Path(f"data/{part}/more").mkdir()
        shutil.copy(f"data/{part}/p1.png", f"data/{part}/more/p0.png")
    predict("data", "-o", "a.html").refused("must be a folder")
    predict("data", "-o", "one").succeeded()
    predict("data/images", "--disparity", "data/disparity", "-o", "two", "--format", "png").succeeded()
    for folder, ending in (("one", "html"), ("two", "png")):
        found = sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*.*"))
        assert found == [f"{stem}.{ending}" for stem in ("more/p0", "p0", "p1")]


def test_disparity_is_estimated_where_none_is_given(photo, depth_model, inpainting_run):
    for model in ("view_synthesis", inpainting_run):
        predict(BOX[0], "--estimator", depth_model, "-o", "a.npz", "--overwrite", model=model).succeeded()
        assert len(np.unique(np.load("a.npz")["disparity"])) > 8
    Path("empty").mkdir()
    predict(BOX[0], "--estimator", "empty", "-o", "b.npz").refused("empty")


def test_inpainting_moves_the_camera_and_fills_only_holes(photo, inpainting_run):
    filled = project.load(inpainting_run).predict("data", size=96, shift=0.2)[0]
    assert filled.hole[30:70, 22:27].all() and not filled.hole[:, 1:18].any()
    assert np.abs(filled.image[:, 1:18].astype(int) - box_scene(96, 64)[0][:, 1:18]).max() <= 1
    predict(*BOX, "-o", "a.png", "--size", 96, "--shift", 0.2, model=inpainting_run).succeeded()
    assert np.array_equal(Image.open("a.png"), filled.image)


def test_mistakes(photo, monkeypatch):
    before = [Path(name).read_bytes() for name in BOX[::2]]
    predict(BOX[0], "--disparity", BOX[0], "-o", "a.png").refused("p0.png", "in colour")
    predict(BOX[0], "--disparity", "absent.npy", "-o", "a.png").refused("absent.npy")
    predict(*support.write_photos("more", 2), *BOX[1:], "-o", "out").refused("2 photos and 1")
    predict("more", "--disparity", "data/disparity", "-o", "out").refused("no map for")
    predict(*BOX, "-o", "a.mp4", "--strength", 9).refused("--strength")
    for aspect in ("tall", "9:0", "100:1"):
        predict(*BOX, "-o", "a.gif", "--aspect", aspect).refused("--aspect", "9:16")
    predict(*BOX, "-o", "a.gif", "--format", "anaglyph").refused(".png")
    predict(*BOX, "-o", "a.png", "--size", 9000).refused("--size")
    for name in BOX[::2]:
        predict(*BOX, "-o", name, "--overwrite").refused("is an input")
    support.run("export", "view_synthesis", "-o", "a.onnx").refused("no network")
    with pytest.raises(UserError, match="should end in"):
        write(photo, "a.avi")
    for module in ("av", "transformers"):
        monkeypatch.setitem(sys.modules, module, None)
    predict(*BOX, "-o", "a.mp4").refused("[video]")
    predict(BOX[0], "-o", "a.gif").refused("no disparity map", "[text]")
    assert sorted(os.listdir()) == ["data", "more"] and before == [Path(name).read_bytes() for name in BOX[::2]]
