"""The 3D photo that needs no training, how it is framed, and the files that it is written to."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import project
from project.data.formats import video
from project.tasks.view_synthesis import write
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.rendering import compositing
from project.tasks.view_synthesis.rendering.camera import FOCAL, Motion
from project.tasks.view_synthesis.rendering.framing import cropped_size, find_subject
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.rendering.writers import video_cameras
from project.tasks.view_synthesis.slicing.edges import fitted
from tests import support
from tests.tasks.view_synthesis.scenery import RED, box_scene, decibels, moved, red_centre, write_scenes

SKY, YELLOW = (120, 160, 230), (240, 200, 20)


def sliced(image, disparity, **options):
    return project.load("view_synthesis").predict(image, disparity=disparity, **options)[0]


def landscape(height=96, width=128):
    image, near = box_scene(height, width)
    return image, np.maximum(0.8 * near, np.linspace(0, 1, height, dtype=np.float32)[:, None])


def test_a_map_of_two_levels_has_the_larger_in_front():
    photo = sliced(*box_scene())
    assert photo.disparities == pytest.approx([1, 0]) and photo.planes[:, 3, 5, 5].tolist() == [0, 255]


def test_tips_that_a_map_misses_stay_with_their_flower():
    image, blob = np.full((240, 320, 3), SKY, np.uint8), np.zeros((240, 320), np.float32)
    for angle in np.linspace(0, 2 * np.pi, 8, endpoint=False):
        cv2.line(image, (160, 120), (int(160 + 59 * np.cos(angle)), int(120 + 59 * np.sin(angle))), YELLOW, 5)
    cv2.circle(image, (160, 120), 40, YELLOW, -1), cv2.circle(blob, (160, 120), 54, 1, -1)
    flower = image[..., 2] < 100
    assert (blob[flower] == 0).sum() > 200 and sliced(image, blob).planes[-1, 2].min() > 200  # the sky has no yellow


def test_a_blurred_edge_becomes_a_step_and_an_exact_one_stays():
    image, near = box_scene(128, 192)
    assert np.array_equal(fitted(image, near), near)
    found = fitted(image, cv2.GaussianBlur(np.roll(near, 2, 1), (0, 0), 2))
    assert (found[near > 0] > 0.8).all() and (found[cv2.dilate(near, np.ones((9, 9))) == 0] < 0.2).all()
    assert (np.abs(found - 0.5) < 0.3).mean() < 0.001


def test_a_soft_edge_leaves_no_outline_behind_and_takes_no_halo_along():
    share = cv2.resize(cv2.circle(np.zeros((512, 512), np.float32), (256, 256), 100, 1, -1), (128, 128), None, 0, 0, 3)
    image = np.rint(share[..., None] * RED + (1 - share[..., None]) * SKY).astype(np.uint8)
    photo = sliced(image, (share > 0.5).astype(np.float32))
    front, back = photo.planes.permute(0, 2, 3, 1).numpy().astype(int)
    assert np.array_equal(photo.view(), image) and np.abs(back[..., :3] - SKY).max() < 15
    assert np.abs(front[..., 3] / 255 - share).max() < 0.35 and ((front[..., 3] % 255) > 0).sum() > 50


def test_holes_get_the_backgrounds_tone_and_texture():
    image, near = box_scene(96, 192)
    image[near == 0] = np.random.default_rng(0).integers(60, 140, ((near == 0).sum(), 3))
    hole = sliced(image, near).view((0.2, 0, 0))[30:66, 68:82]
    assert hole.mean() == pytest.approx(100, abs=4) and np.diff(hole.astype(int), axis=1).std() > 15


def test_a_slope_has_no_steps_between_its_planes():
    image = np.tile(np.arange(256, dtype=np.uint8)[:, None], (128, 1, 3))
    slope = np.linspace(0, 1, 128, dtype=np.float32)[:, None].repeat(256, 1)
    shifts = 200 - 255 * sliced(image, slope).render(torch.tensor([[0.6, 0, 0]]))[0, 0, :, 200]
    np.testing.assert_allclose(shifts, 0.6 * FOCAL * 256 * slope[:, 0], atol=0.1)


def test_the_cpus_sampler_gives_what_other_devices_get(monkeypatch):
    photo, moves = sliced(*landscape()), torch.tensor([[0.1, -0.05, 0.1], [-0.3, 0, -0.2]])
    fast = photo.render(moves)
    monkeypatch.setattr(compositing, "_remap", compositing._sample)
    torch.testing.assert_close(fast, photo.render(moves), rtol=0, atol=1 / 32 if cv2.__version__ < "5" else 1e-3)


def test_a_wide_photo_is_whole():
    image, slope = support.photo(64, 1600), np.linspace(0, 1, 1600, dtype=np.float32)[None].repeat(64, 0)
    assert np.array_equal(sliced(image, slope, size=1600).view(), image)


def test_a_photo_that_is_sliced_shrunk_keeps_its_detail():
    image, disparity = landscape()
    photo = sliced(image, disparity, detail=0.05)
    assert photo.relief.shape[1] < 60 and photo.size == (96, 128) and decibels(photo.view(), image) > 38


def test_a_turned_camera_sees_what_the_mesh_shows():
    from project.tasks.view_synthesis.predict import as_tensor
    from project.tasks.view_synthesis.rendering.mesh import warp

    (image, disparity), pose = landscape(), moved(0.1, -0.03, 0.05, rotation=(0.03, -0.05, 0.04))
    mesh = warp(as_tensor(image, "cpu"), as_tensor(disparity, "cpu"), pose)
    assert ((sliced(image, disparity).render(pose) - mesh.image) * mesh.known).abs().mean() < 0.004


@pytest.mark.parametrize("motion", Motion.__args__)
@pytest.mark.parametrize(("strength", "aspect"), [(1, None), (3, 9 / 16)])
def test_no_border_shows_and_the_subject_holds_still(motion, strength, aspect):
    image, disparity = landscape()
    photo = sliced(image, disparity)
    cameras, size = video_cameras(photo, motion, 8, strength, None, aspect), cropped_size(photo.size, aspect)
    assert find_subject(photo.surface).disparity == pytest.approx(0.8)
    frames = list(photo.views(cameras, size))
    assert min(decibels(frames[0], frame) for frame in frames) < 40
    if motion != "zoom" and aspect is None:
        assert np.ptp([red_centre(frame) for frame in frames], axis=0).max() < (1.5 if motion == "orbit" else 1)
    # In a photo that is white only in its outermost pixels, whatever lies beyond them is white too.
    marked = photo.planes.clone()
    marked[:, :3], marked[:, :3, 1:-1, 1:-1] = 255, 0
    beyond = np.stack(list(Photo3D(marked, photo.disparities, relief=photo.relief).views(cameras, size))) == 255
    assert not beyond[:, 3:-3, 3:-3].any()


def test_aspect_anaglyph_and_progress():
    write_scenes("data", 1, 128, 192)
    command = ["predict", "view_synthesis", "data", "--aspect", "9:16", "--size", 64]
    assert "Rendering 4 frames of 36 x 64" in support.run(*command, "-o", "a.mp4", "--frames", 4).succeeded().text
    assert [pixels().shape for _, pixels in video.frames("a.mp4")] == [(64, 36, 3)] * 4
    grey = np.random.default_rng(0).integers(60, 200, (64, 96), np.uint8)
    photo = sliced(grey, box_scene()[1])
    write(photo, "pair.png"), write(photo, "one.png", format="anaglyph")
    (left, right), mixed = np.split(np.array(Image.open("pair.png")), 2, axis=1), np.array(Image.open("one.png"))
    assert decibels(mixed[..., 0], left[..., 0]) > 30 > decibels(mixed[..., 0], right[..., 0])
    assert decibels(mixed[..., 2], right[..., 2]) > 28


def test_the_map_can_be_edited_and_fed_back():
    write_scenes("data", 2)
    support.run("predict", "view_synthesis", "data", "-o", "maps", "--format", "disparity").succeeded()
    assert np.array_equal(maps.read_values(Path("maps/p1.png")), 65535 * box_scene()[1])
    model = project.load("view_synthesis")
    assert model.predict("data/images", disparity="maps")[1].planes.equal(model.predict("data")[1].planes)


def test_a_gltf_reader_finds_the_photo_in_the_mesh():
    trimesh = pytest.importorskip("trimesh")
    image, disparity = landscape()
    write(photo := sliced(image, disparity), "photo.glb")
    meshes, checked = list(trimesh.load("photo.glb", process=False).geometry.values()), 0
    assert len(meshes) == len(photo.planes)
    for mesh in meshes:
        (x, y, z), texture = mesh.triangles_center.T, np.array(mesh.visual.material.baseColorTexture)
        u, v = mesh.visual.uv[mesh.faces].mean(1).T
        colours = texture[((1 - v) * len(texture)).astype(int), (u * texture.shape[1]).astype(int)].astype(int)
        at = (48 + FOCAL * 128 * y / z).astype(int), (64 - FOCAL * 128 * x / z).astype(int)
        seen = (colours[:, 3] == 255) & (np.abs(-1 / z - (0.2 + 0.8 * disparity[at])) < 0.01)
        assert (mesh.face_normals[:, 2] > 0).all() and np.median(np.abs(colours[seen, :3] - image[at][seen])) == 0
        checked += seen.sum()
    assert checked > 96 * 72
