import numpy as np
import pytest
import torch

from project.tasks.view_synthesis.predict import as_tensor
from project.tasks.view_synthesis.rendering import mesh
from project.tasks.view_synthesis.rendering.camera import FOCAL
from project.tasks.view_synthesis.warpback import fill
from project.tasks.view_synthesis.warpback.inpainter import Inpainter, canny
from project.tasks.view_synthesis.warpback.pairs import PairMaker, background_filled, make_holes
from tests.tasks.view_synthesis.formulas import CASES, Case
from tests.tasks.view_synthesis.scenery import box_scene, moved

# The original's zero padding hides border vertices, so its cases are rasterised with its own visibility.
VISIBLE = torch.tensor(CASES["mesh"]["outputs"]["visible"], dtype=torch.float32)[None, None]


def box():
    return [as_tensor(part, "cpu") for part in box_scene()]


def test_mesh():
    case = Case("mesh")
    disparity = case.disparity[None, None]
    column, row, z = mesh.project(disparity, torch.eye(4)[None])[0]
    x, y = ((place + 0.5 - side / 2) / (FOCAL * side) * z for place, side in ((column, 10), (row, 6)))
    case.check(vertices=torch.stack([x, y, z], -1), faces=mesh.triangles(6, 10, "cpu").T)
    assert torch.equal(mesh.visibility(disparity)[..., 1:-1, 1:-1], VISIBLE[..., 1:-1, 1:-1])


def test_the_border_of_a_near_wall_is_visible():
    assert mesh.visibility(torch.full((1, 1, 4, 5), 0.5)).all()


@pytest.mark.parametrize("name", ["shift", "general"])
def test_rasteriser(name):
    case = Case(f"rasterise_{name}")
    view = mesh.warp(case.rgb, case.disparity[None, None], case.pose[None], VISIBLE)
    case.check(rgb=view.image * view.visibility, disparity=view.disparity * view.visibility, mask=view.visibility)


@pytest.mark.parametrize("size", [(24, 16), (16, 24), (2, 2), (3, 700), (500, 7)])
def test_an_identity_warp_returns_the_image(size):
    torch.manual_seed(0)
    image, disparity = torch.rand(2, 3, *size), torch.rand(2, 1, *size)
    view = mesh.warp(image, disparity, torch.eye(4).expand(2, 4, 4))
    assert torch.equal(view.image, image) and view.intact.all()
    torch.testing.assert_close(view.disparity, disparity, atol=2e-4, rtol=0)


def slow_rasterise(vertices, values):
    height, width = vertices.shape[1:]
    corners, values = vertices.flatten(1).double().numpy(), values.flatten().numpy()
    pixels = np.stack([*np.meshgrid(np.arange(width), np.arange(height)), np.ones((height, width))], -1)
    nearest, result = np.zeros((height, width)), np.zeros((height, width))
    for face in mesh.triangles(height, width, "cpu").T.numpy():
        x, y, z = corners[:, face]
        if z.min() > 2e-4:
            weights = pixels @ np.linalg.inv(np.stack([x, y, np.ones(3)])).T
            wins = (weights.min(2) >= -1e-5) & (weights @ (1 / z) > nearest)
            nearest[wins], result[wins] = (weights @ (1 / z))[wins], (weights @ values[face])[wins]
    return result, nearest > 0


@pytest.mark.parametrize("seed", range(6))
def test_rasteriser_against_a_loop_over_triangles(seed, monkeypatch):
    monkeypatch.setattr(mesh, "_CANDIDATES", 97 if seed % 2 else 2**22)
    torch.manual_seed(seed)
    disparity, values = torch.rand(2, 1, 9, 7), torch.rand(2, 1, 9, 7)
    pose = torch.cat([moved(*(0.4 * torch.randn(3)), rotation=(0.1 * torch.randn(3)).tolist()), moved(0.1, 0.2, -1.2)])
    vertices = mesh.project(disparity, pose)
    result, covered = mesh.rasterise(vertices, values)
    for number in range(2):
        wanted, inside = slow_rasterise(vertices[number], values[number])
        assert (covered[number, 0].numpy() == inside).all()
        np.testing.assert_allclose(result[number, 0].numpy(), wanted, atol=2e-4)
    seen = mesh.warp(values.expand(-1, 3, -1, -1), disparity.cumsum(3) / 40, pose).visibility
    assert seen.min() >= 0 and seen.max() <= 1


def test_a_wall_shifts_by_its_disparity():
    image = torch.rand(1, 3, 8, 50)
    view = mesh.warp(image, torch.full((1, 1, 8, 50), 0.4999), moved(4 / (FOCAL * 50 * 0.5), 0, 0))
    torch.testing.assert_close(view.image[..., 5:], image[..., 1:-4], atol=1e-4, rtol=0)
    assert not view.known[..., :4].any() and view.known[..., 5:].all()


@pytest.mark.parametrize("move", [(0.2, 0, 0), (-0.2, 0, 0), (0.1, 0.15, 0)])
def test_holes_are_filled_from_the_background(move):
    image, disparity = box()
    view = mesh.warp(image, disparity, moved(*move))
    filled, nearness = background_filled(view)
    assert 200 < (~view.intact).sum() < 700
    assert nearness[~view.intact].max() < 0.01 and filled[:, :1][~view.intact].max() < 0.3
    assert abs((nearness > 0.5).sum() - disparity.sum()) < 70  # the box keeps its size, to a pixel


def test_filling_reaches_corners_and_survives_an_empty_view():
    known = torch.zeros(2, 1, 5, 6, dtype=torch.bool)
    known[0, 0, 4, 5] = True
    image, disparity = fill.fill_from_background(torch.full((2, 3, 5, 6), 0.7), torch.ones(2, 1, 5, 6), known)
    torch.testing.assert_close(image[0], torch.full((3, 5, 6), 0.7))
    assert not image[1].any() and not disparity[1].any()


def test_poisson_merge_with_the_originals_lopsided_kernel(monkeypatch):
    monkeypatch.setattr(fill, "KERNEL", ((0.5, 1, 0), (1, 1, 1), (0.5, 1, 0.5)))
    case, hole = Case("poisson_merge"), torch.zeros(1, 1, 12, 15)
    hole[..., 1:11, 3:13] = 1
    case.check(merged=fill.merge(case.b * (1 - hole), case.fill, hole))


def test_our_kernel_is_symmetric():
    kernel = np.array(fill.KERNEL)
    assert (kernel == np.rot90(kernel)).all()


def test_canny():
    y, x = torch.meshgrid(torch.arange(20), torch.arange(24), indexing="ij")
    shade = 0.2 + 0.6 * ((x - 10.3) ** 2 + (y - 9.4) ** 2 < 40) + 0.003 * x
    Case("canny").check(edges=canny(shade[None, None], (x < 15)[None, None])[0, 0].nonzero())


def test_stage_one_cuts_the_hole_beside_the_box():
    holes = make_holes(*box(), moved(0.2, 0, 0))  # the box moves 11 pixels right, over columns 64 to 74
    hole = holes["hole"][0, 0]
    assert hole[17:47, 65:74].all() and not hole[:, 1:29].any() and not hole[20:44, 36:60].any()
    assert holes["disparity"][0, 0][hole > 0].max() == 0 < holes["true_disparity"][0, 0][hole > 0].max()
    assert holes["true_edges"].any() and not (holes["edges"] * hole).any()


@pytest.mark.parametrize("poisson", [None, False, True])
def test_stage_two_keeps_known_pixels_undarkened(poisson):
    torch.manual_seed(0)
    image, disparity = torch.full((1, 3, 64, 96), 0.8), box()[1]
    maker = PairMaker(None if poisson is None else Inpainter(4, 1).eval().requires_grad_(False), bool(poisson), 4)
    pair = maker(image, disparity, moved(0.17, 0.02, 0))
    known = mesh.warp(image, disparity, moved(0.17, 0.02, 0)).known.expand_as(image)
    torch.testing.assert_close(pair["source"][known], image[known])
    torch.testing.assert_close(pair["pose"], moved(-0.17, -0.02, 0))
    assert torch.equal(pair["target"], image) and pair["occlusion"][0, 0, 20:44, 66:72].all()
    assert all(pair[name].min() >= 0 and pair[name].max() <= 1 for name in ("source", "source_disparity"))
    assert (pair["source"][~known] - 0.8).abs().mean() < (1e-5 if poisson is None else 0.15 if poisson else 0.5)
