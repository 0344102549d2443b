import pytest
import torch
import torch.nn.functional as F

import project
from project.tasks.view_synthesis import Inpainting, ViewSynthesis, layers, network
from project.tasks.view_synthesis.convert import INPAINTER_FILES
from project.tasks.view_synthesis.warpback.inpainter import ConvWeights, Inpainter
from tests import support
from tests.tasks.view_synthesis.formulas import (
    PUBLISHED,
    Case,
    check_digest,
    cycle,
    patterned_tensors,
    published_tensors,
)


def count(*parts):
    return sum(parameter.numel() for part in parts for parameter in part.parameters())


def small(planes=5):
    torch.manual_seed(0)
    arguments = {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8]}
    return ViewSynthesis(planes=planes, width=0.2, backbone_args=arguments).create({}).net.eval()


def save_inpainters(make):
    for part, name in INPAINTER_FILES.items():
        torch.save({"generator": make(part), "iteration": 7}, name)


def squashed(part, logits):
    return logits.sigmoid() if part == "edge" else (logits.tanh() + 1) / 2


@torch.no_grad()
def test_predictor(tmp_path):
    state = {f"module.{name}": tensor for name, tensor in patterned_tensors("predictor").items()}
    torch.save({"mpi_predict_network": state, "global_step": 3, "optimizer": {"state": {}}}, "trainer.pth")
    support.run("convert", "trainer.pth", "--task", "view_synthesis", "-o", "a.ckpt").refused("--planes")
    net = ViewSynthesis.convert(tmp_path / "trainer.pth", planes=4).net
    for mode in ("eval", "train"):
        case = Case(f"predictor_{mode}")
        scales, masks = net.train(mode == "train").predict(case.image, case.disparity)
        case.check(plane_disparity=scales[0].disparity, masks=masks)
        case.check(rgb_by_scale=[s.colour for s in scales], sigma_by_scale=[s.density for s in scales])
        if mode == "eval":
            case.check(encoder=net.backbone(torch.cat([net.normalise(case.image), case.disparity], 1)))
    Case("initial_planes").check(disparity=net.adjustment.initial("cpu"))
    Case("parameter_counts").check(
        plane_adjustment=count(net.adjustment),
        feature_mask=count(net.masks),
        encoder=count(net.backbone),
        decoder=count(net.neck, net.decoder),
        predictor=count(net),
    )


@torch.no_grad()
def test_generators_from_the_older_form_of_spectral_norm(tmp_path):
    save_inpainters(patterned_tensors)
    inpainter = Inpainting.convert(tmp_path).net.inpainter.eval()
    for part, generator in inpainter.named_children():
        case = Case(f"generator_{part}")
        case.check(y=squashed(part, generator(case.x)))
        Case("parameter_counts").check(**{f"{part}_generator": count(generator)})
    torch.testing.assert_close(inpainter.edge.up[0](), inpainter.edge.up[0].weight)


@torch.no_grad()
def test_converting_the_published_predictor():
    tensors, given, wanted = published_tensors("predictor"), *map(PUBLISHED["predictor"].get, ("input", "expected"))
    torch.save({"num_planes": given["S"], "weight": tensors}, "adampi.pth")
    command = ["convert", "adampi.pth", "--task", "view_synthesis", "-o", "a.ckpt"]
    support.run(*command, "--planes", 8).refused("4 planes")
    support.run(*command).succeeded()
    net = project.load("a.ckpt").net
    image, disparity = ((0.5 + 0.5 * cycle([1, n, given["H"], given["W"]], c)).float() for n, c in ((3, 1), (1, 2)))
    scales, masks = net.predict(image, disparity)
    results = {"masks": masks, "plane_disparities": scales[0].disparity}
    results["e4"] = net.backbone(torch.cat([net.normalise(image), disparity], 1))[-1]
    for level, planes in enumerate(scales):
        results |= {f"colour_scale{level}": planes.colour, f"density_scale{level}": planes.density}
    for name, digest in wanted.items():
        check_digest(results[name], digest)
    check_digest(net(image, disparity).colour, wanted["colour_scale0"])

    torch.save({"num_planes": 4, "weight": {name: tensors[name] for name in tensors if "fmn" in name}}, "adampi.pth")
    support.run(*command, "--overwrite").refused("adampi.pth", "not the expected network")


@torch.no_grad()
def test_converting_the_published_inpainters():
    support.run("convert", ".", "--task", "inpainting", "-o", "a.ckpt").refused("EdgeModel_gen.pth")
    save_inpainters(published_tensors)
    support.run("convert", "EdgeModel_gen.pth", "--task", "view_synthesis", "-o", "a.ckpt").refused("--task inpainting")
    support.run("convert", ".", "--task", "inpainting", "-o", "a.ckpt").succeeded()
    inpainter = project.load("a.ckpt").net.inpainter
    for part, generator in inpainter.named_children():
        given = PUBLISHED[part]["input"]
        output = squashed(part, generator((0.5 + 0.5 * cycle(given["shape"], given["c"])).float()))
        check_digest(output, PUBLISHED[part]["expected"]["output"])
    edge = inpainter.edge
    blocks = [kernel for pair in zip(edge.dilated, edge.plain, strict=True) for kernel in pair]
    divisors = [
        (kernel.weight.norm() / kernel().norm()).item() for kernel in (edge.first, *edge.down, *blocks, *edge.up)
    ]
    assert divisors == pytest.approx(list(PUBLISHED["edge"]["spectral_divisors"].values()), rel=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_power_iteration_finds_the_spectral_norm(transposed):
    torch.manual_seed(0)
    kernel = ConvWeights(3, 5, 2, spectral=True, transposed=transposed)
    weight = [kernel() for _ in range(200)][-1]
    matrix = (weight.transpose(0, 1) if transposed else weight).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("size", [(16, 20), (5, 3), (23, 41)])
def test_the_inpainter_takes_any_size_and_cannot_see_into_holes(size):
    inpainter, hole = Inpainter(2, 1).eval(), torch.rand(1, 1, *size).round()
    maps = [torch.rand(1, channels, *size) for channels in (3, 1, 1)]
    for first, second in zip(inpainter(*maps, hole), inpainter(*(x + hole for x in maps), hole), strict=True):
        assert first.shape[2:] == size and torch.equal(first, second)


def test_doubling_by_matrix_products():
    x = torch.rand(2, 3, 5, 7, requires_grad=True)
    results = [layers.doubled(x), F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad((y**2).sum(), x)[0] for y in results))


@torch.no_grad()
def test_chunks_and_padded_channels_change_nothing(monkeypatch):
    net, image, disparity = small(), torch.rand(2, 3, 64, 96), torch.rand(2, 1, 64, 96)
    whole = net.predict(image, disparity).scales[0]
    monkeypatch.setattr(network, "_CHUNK_PIXELS", 2 * 64 * 96)
    monkeypatch.setattr(layers, "channel_multiple", lambda device: 8)
    torch.testing.assert_close(tuple(net(image, disparity)), tuple(whole))


@torch.no_grad()
@pytest.mark.parametrize("size", [(1, 1), (33, 150), (170, 67)])
def test_predicting_takes_any_size_and_clamps_the_planes(size):
    net = small(3)
    net.adjustment.head[2].bias.fill_(2)
    planes = net(torch.rand(1, 3, *size), torch.rand(1, 1, *size))
    assert planes.colour.shape == (1, 3, 3, *size) and planes.density.shape == (1, 3, *size)
    assert planes.disparity.max() == 1
