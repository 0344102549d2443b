import numpy as np
import pytest
import torch

from project.tasks.view_synthesis.rendering.camera import FOCAL, PoseSampler, camera_path, invert, make_pose
from project.tasks.view_synthesis.rendering.photo3d import Photo3D
from project.tasks.view_synthesis.rendering.planes import Planes, blend, render, transmittance
from tests.tasks.view_synthesis.formulas import Case
from tests.tasks.view_synthesis.scenery import moved


def planes_of(case):
    return Planes(case.rgb, case.sigma[:, :, 0], case.plane_disparity)


def test_pose():
    case = Case("pose")
    pose = make_pose(case.axis_angle[None], case.translation[None])
    case.check(matrix=pose)
    torch.testing.assert_close(invert(pose), pose.inverse())


def test_swing():
    case = Case("swing_path")
    case.check(translation=camera_path("swing", case.frames)[case.index.long()])


@pytest.mark.parametrize("motion", ["swing", "circle", "zoom"])
def test_paths_loop_and_scale(motion):
    path = camera_path(motion, 41, 1, 1.5)
    torch.testing.assert_close(path[0], path[-1])
    torch.testing.assert_close(camera_path(motion, 41, 3, 1.5), 3 * path)
    assert path.abs().max() > 0.05 and 3 * path[:, 2].min() > -1


def test_a_circle_is_round_on_screen():
    radii = (camera_path("circle", 20, 1, 300 / 400)[:, :2] * torch.tensor([300, 400])).norm(dim=1)
    torch.testing.assert_close(radii, radii[:1].expand(20))


def test_poses_keep_their_ranges_and_signs():
    poses = PoseSampler((0.2, 0.1, 0.4, 0, 0, 0), (0, 1, -1, 0, 0, 0)).draw(np.random.default_rng(0).random((400, 12)))
    shares = poses[:, :3, 3] / torch.tensor([0.2, 0.1, -0.4])
    assert 0.5 <= shares.abs().min() < 0.51 and 0.99 < shares.abs().max() <= 1
    assert (shares[:, 1:] > 0).all() and 150 < (shares[:, 0] > 0).sum() < 250
    assert (poses[:, :3, :3] == torch.eye(3)).all()


def test_source_view():
    case = Case("volume_render_source")
    opacity = planes_of(case).opacity()
    reaching, disparity = transmittance(opacity), blend(planes_of(case), case.rgb[:, 0])[1]
    weights = reaching * opacity
    case.check(
        transmittance=reaching, weights=weights, depth=1 / disparity, rgb=(weights[:, :, None] * case.rgb).sum(1)
    )


def test_blending():
    case = Case("source_blend")
    case.check(blended_rgb=blend(planes_of(case), case.source_image)[0].colour)


@pytest.mark.parametrize("name", ["identity", "shift", "general", "behind"])
def test_target_view(name):
    case = Case(f"render_{name}")
    view = render(planes_of(case), case.source_to_target[None])
    case.check(rgb=view.image, depth=1 / view.disparity)
    assert torch.equal(view.valid.bool(), torch.tensor(case.outputs["valid_planes"]) >= 2)


def test_gradients():
    case = Case("render_gradient")
    case.sigma.requires_grad_(), case.plane_disparity.requires_grad_()
    view = render(planes_of(case), case.source_to_target[None])
    (view.image.mean() + view.disparity.mean()).backward()
    case.check(d_plane_disparity=case.plane_disparity.grad, d_sigma=case.sigma.grad)


def test_coinciding_planes_have_finite_gradients():
    places = torch.tensor([[1.0, 1.0, 0.5, 0.5]], requires_grad=True)
    planes, _ = blend(Planes(torch.rand(1, 4, 3, 6, 8), torch.full((1, 4, 6, 8), 1e4), places), torch.rand(1, 3, 6, 8))
    sum(part.sum() for part in render(planes, moved(0.1, 0, 0))[:2]).backward()
    assert places.grad.isfinite().all()


def plain_composite(photo, move):
    """Every pixel of every plane, by the inverse of its homography."""
    height, width = photo.size
    camera = torch.tensor([[FOCAL * width, 0, width / 2], [0, FOCAL * height, height / 2], [0, 0, 1]])
    pixels = torch.stack(
        [*torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), torch.ones(height, width)], -1
    )
    canvas = torch.zeros(3, height, width)
    for plane, disparity in zip(photo.planes.flip(0) / 255, photo.disparities[::-1], strict=True):
        if 1 + move[2] * disparity > 0:
            homography = camera @ (torch.eye(3) + move[:, None] * torch.tensor([0, 0, disparity])) @ camera.inverse()
            found = pixels.float() @ homography.inverse().T
            grid = 2 * found[..., :2] / found[..., 2:] / torch.tensor([width - 1, height - 1]) - 1
            texture = torch.cat([plane[:3] * plane[3], plane[3:]])[None]
            layer = torch.nn.functional.grid_sample(texture, grid[None], "bilinear", "border", True)[0]
            canvas = layer[:3] + (1 - layer[3]) * canvas
    return canvas


@pytest.mark.parametrize("seed", range(4))
def test_skipping_empty_parts_changes_nothing(seed):
    torch.manual_seed(seed)
    planes = torch.zeros(6, 4, 20, 30, dtype=torch.uint8)
    for plane in planes[1:]:
        top, left = torch.randint(-4, 16, (2,)).clamp(min=0)
        plane[:, top : top + 8, left : left + 17].random_(0, 256)
    photo = Photo3D(planes, [1.0, 0.9, 0.6, 0.4, 0.2, 0.01])
    moves = torch.cat([0.4 * torch.randn(4, 3), torch.tensor([[0, 0, -1.3], [5, 0, 0]])])
    wanted = torch.stack([plain_composite(photo, move) for move in moves])
    torch.testing.assert_close(photo.render(moves), wanted, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.cat([photo.render(move[None]) for move in moves]), wanted, atol=1e-4, rtol=0)


def test_eight_bit_planes_follow_the_training_renderer():
    torch.manual_seed(0)
    smooth = torch.nn.functional.interpolate(torch.rand(1, 19, 5, 6), (48, 64), mode="bilinear")
    source, places = smooth[:, 16:], torch.tensor([[0.9, 0.6, 0.4, 0.2]])
    planes = Planes(smooth[:, :12].unflatten(1, (4, 3)), 2 * smooth[:, 12:16], places)
    photo = Photo3D.of(planes.colour[0], planes.opacity()[0], places[0], source[0])
    for move, tolerance in (((0, 0, 0), 0.008), ((0.1, -0.03, -0.1), 0.03)):
        wanted = render(blend(planes, source)[0], moved(*move)).image
        assert (photo.render(torch.tensor([move])) - wanted)[..., 4:-4, 4:-4].abs().max() < tolerance
