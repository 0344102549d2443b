import itertools

import numpy as np
import pytest
import torch

from project.tasks.view_synthesis import loss
from project.tasks.view_synthesis.disparity.clusters import cluster_centres, imitation_target
from project.tasks.view_synthesis.inpainting.loss import InpaintingWeights, inpainting_loss
from project.tasks.view_synthesis.inpainting.network import InpaintingGAN
from project.tasks.view_synthesis.metrics import mean_scores, psnr, ssim_map, without_border
from project.tasks.view_synthesis.network import Prediction
from project.tasks.view_synthesis.rendering.camera import invert
from project.tasks.view_synthesis.rendering.planes import Planes
from project.tasks.view_synthesis.vgg import frozen_vgg
from tests.tasks.view_synthesis.formulas import Case


def images(case):
    return 0.7 * case.target + 0.3 * case.a, case.target


def test_ssim():
    case = Case("ssim")
    similarity = ssim_map(*images(case))
    case.check(map=similarity, mean=similarity.mean())


def test_psnr():
    case = Case("psnr")
    case.check(psnr=psnr(*images(case)).mean(), masked_psnr=psnr(*images(case), (case.b > 0.7).float()).mean())


def test_empty_masks_are_skipped_but_broken_scores_show():
    image, mask = torch.zeros(2, 3, 4, 4), torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 1, 4, 4)
    rows = {"occlusion_psnr": psnr(image, image + 0.1, mask), "hole_psnr": psnr(image, image, 0 * mask)}
    assert mean_scores(rows | {"psnr": psnr(image, image)}) == pytest.approx({"occlusion_psnr": 20, "psnr": 100})
    assert np.isnan(mean_scores({"psnr": torch.tensor([1, torch.nan])})["psnr"])


def test_focal_frequency():
    case = Case("focal_frequency")
    image, truth = images(case)
    value = loss.focal_frequency(image.requires_grad_(), truth).mean()
    value.backward()
    case.check(loss=value, gradient=image.grad, loss_identical=loss.focal_frequency(truth, truth).mean())


def test_smoothness_rank_and_assignment():
    case = Case("smoothness")
    case.check(loss=loss.smoothness(case.disparity, case.image).mean())
    case = Case("rank")
    case.check(loss=loss.rank(case.plane_disparity).mean())
    case = Case("assignment")
    case.check(loss=loss.assignment(case.logits.softmax(1), case.plane_disparity, case.disparity).mean())


def test_imitation_target():
    case = Case("imitation_target")
    case.check(target=imitation_target(case.levels.numpy(), case.S))
    for constant in (0, 0.5, 1):
        assert (np.diff(imitation_target(np.full((4, 4), constant, np.float32), 8)) < 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_clusters_are_the_best_of_all_partitions(seed):
    rng = np.random.default_rng(seed)
    values, weights, count = np.sort(rng.random(10)), rng.integers(1, 50, 10).astype(float), seed + 1

    def error(centres):
        return (weights * ((values[:, None] - centres) ** 2).min(1)).sum()

    partitions = (np.split(np.arange(10), cuts) for cuts in itertools.combinations(range(1, 10), count - 1))
    best = min(error([np.average(values[run], weights=weights[run]) for run in runs]) for runs in partitions)
    assert error(cluster_centres(values, weights, count)) == pytest.approx(best)


def objective(name, vgg=None):
    case = Case(name)
    places = case.plane_disparity.requires_grad_()
    colours = getattr(case, "rgb_by_scale", [torch.full((2, 4, 3, 32, 48), 0.5)])
    densities = getattr(case, "sigma_by_scale", [torch.full((2, 4, 1, 32, 48), 0.5)])
    scales = [Planes(c.requires_grad_(), sigma[:, :, 0], places) for c, sigma in zip(colours, densities, strict=True)]
    pair = {
        "source": case.source_image,
        "source_disparity": case.source_disparity,
        "target": case.target_image,
        "target_disparity": case.target_disparity,
        "occlusion": (case.b > 0.8).float(),
        "pose": invert(case.target_to_source),
        "imitation": case.imitation_target,
    }
    prediction = Prediction(scales, case.mask_logits.softmax(1))
    return case, pair, *loss.synthesis_loss(prediction, pair, loss.LossWeights(), vgg, "validation" in name)


@pytest.mark.parametrize("name", ["objective", "objective_validation", "objective_phase1"])
def test_objective(name):
    with torch.autocast("cpu", torch.bfloat16):  # which the objective must leave
        case, pair, terms, view = objective(name)
    terms, wanted = {key: term.mean() for key, term in terms.items()}, case.outputs
    terms["loss"].backward()
    case.check(**{key: terms[key] for key in ("l1", "ssim", "rank", "assignment", "imitation")})
    case.check(total=terms["loss"], disp=terms["disparity"], focal_frequency=terms["frequency"])
    case.compare(terms["occlusion"], wanted["occ_l1"] + wanted["occ_ssim"] + wanted["occ_disp"])
    case.compare(terms["smoothness"], wanted["smooth_source"] + wanted["smooth_target"])
    case.check(d_total_d_plane_disparity=case.plane_disparity.grad)
    scored = [without_border(x) if "validation" in name else x for x in (view.image, pair["target"], pair["occlusion"])]
    case.check(psnr=psnr(*scored[:2]).mean(), occ_psnr=psnr(*scored).mean())


def test_the_perceptual_term_trains():
    case, _, terms, _ = objective("objective", frozen_vgg(False, torch.device("cpu")))
    case.compare((terms["loss"] - 0.1 * terms["perceptual"]).mean(), case.outputs["total"])
    terms["perceptual"].sum().backward()
    assert case.rgb_by_scale[0].grad.abs().sum() > 0


@pytest.mark.slow
def test_perceptual_and_lpips_with_the_published_vgg():
    case, vgg = Case("perceptual_and_lpips"), frozen_vgg(True, torch.device("cpu"))
    case.check(perceptual=vgg.perceptual(*images(case)), lpips=vgg.lpips(*images(case)))


def test_one_backward_pass_keeps_generators_and_critics_apart():
    torch.manual_seed(0)
    net = InpaintingGAN(2, 1)
    batch = {name: torch.rand(2, 1, 32, 32).round() for name in ("true_disparity", "edges", "hole", "true_edges")}
    batch["true_image"] = torch.rand(2, 3, 32, 32)
    guess = net.inpainter(batch["true_image"], batch["true_disparity"], batch["edges"], batch["hole"])
    terms = inpainting_loss(
        guess, batch, net.critics, InpaintingWeights(edge_pixel=1), frozen_vgg(False, torch.device("cpu"))
    )
    parts = dict(net.inpainter.named_children()) | {"critics": net.critics}
    owners = {name: name for name in parts} | {"perceptual": "colour", "style": "colour"}
    for name, owner in owners.items():
        net.zero_grad()
        terms[name].backward(retain_graph=True)
        reached = {key for key, part in parts.items() if any(p.grad is not None for p in part.parameters())}
        assert reached == {owner}, name
    assert terms["loss"].item() == pytest.approx(sum(terms[name].item() for name in owners))
