"""Anchors, the loss and the scores."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou_loss

from project.engine.intervals import share_interval
from project.tasks.grounding.loss import cell_loss, grounding_loss
from project.tasks.grounding.metrics import (
    PERCENTS,
    breakdown,
    fixed_box_precision,
    hits_interval,
    paired_iou,
    precisions,
)
from project.tasks.grounding.network.anchors import PUBLISHED, Anchors, fit_anchors, shape_iou
from project.tasks.grounding.network.frozen import cell_centres
from tests.tasks.grounding.formulas import as_outputs, case, close, wave


def waves(count, size):
    return [
        wave((count, 15, size // stride, size // stride), 2, 0.7, 0.3 + level).float()
        for level, stride in enumerate((32, 16, 8))
    ]


def random_boxes(count, size, seed=0):
    corners = np.sort(np.random.default_rng(seed).uniform(0, size - 2, (count, 2, 2)), axis=1)
    return corners.reshape(count, 4) + np.array([0, 0, 2, 2])


def test_published_anchors():
    expected = case("anchors")[1]
    assert [np.array(sizes).tolist() for sizes in PUBLISHED.values()] == list(expected.values())


@pytest.mark.parametrize("name", ["loss_256", "loss_64"])
def test_targets_loss_and_gradients_match_the_original(name):
    given, expected, tolerance = case(name)
    boxes, anchors = torch.tensor(given["boxes_xyxy"]).float(), Anchors(PUBLISHED["coco"], given["size"])
    positive, targets = anchors.assign(boxes)
    assert positive.tolist() == [target["flat"] for target in expected["targets"]]
    close(targets, [target["t"] for target in expected["targets"]], tolerance)
    maps = [level.requires_grad_() for level in waves(len(boxes), given["size"])]
    losses = grounding_loss(as_outputs(maps), boxes, anchors, 5)
    close(torch.stack(list(losses.values())), [expected[key] for key in ("total", "score_term", "box_term")], tolerance)
    losses["loss"].backward()
    close([level.grad.abs().sum() for level in maps], expected["grad_l1"], tolerance)


@pytest.mark.parametrize("name", ["loss_const_0.0", "loss_const_-12.0"])
def test_constant_outputs_match_the_original(name):
    given, expected, tolerance = case(name)
    outputs = torch.full((1, 4032, 5), float(given["value"]), requires_grad=True)
    losses = grounding_loss(outputs, torch.tensor(given["boxes_xyxy"]).float(), Anchors(PUBLISHED["coco"], 256), 5)
    close(torch.stack(list(losses.values())), [expected[key] for key in ("total", "score_term", "box_term")], tolerance)
    losses["loss"].backward()
    assert outputs.grad[..., :4].count_nonzero() == expected["nonzero_box_gradients"]


@pytest.mark.parametrize("name", ["decode_256", "decode_64"])
def test_decoding_matches_the_original(name):
    given, expected, tolerance = case(name)
    maps = waves(len(given["peaks"]), given["size"])
    for level, sample, anchor, row, column in given["peaks"]:
        maps[level][sample, 5 * anchor + 4, row, column] = 5
    boxes, _ = Anchors(PUBLISHED["coco"], given["size"]).decode(as_outputs(maps))
    close(boxes[:, 0], expected["boxes"], tolerance)


@pytest.mark.parametrize("size", [64, 160, 416])
def test_outputs_that_meet_their_targets_decode_to_the_box_at_no_loss(size):
    boxes = random_boxes(40, size)
    anchors = Anchors(fit_anchors(boxes[:, 2:] - boxes[:, :2]), size)
    boxes = torch.from_numpy(boxes).float()
    positive, targets = anchors.assign(boxes)
    outputs = torch.zeros(40, len(anchors.candidates), 5)
    outputs[range(40), positive] = torch.cat([targets[:, :2].logit(), targets[:, 2:], torch.full((40, 1), 30)], 1)
    decoded, scores = anchors.decode(outputs)
    close(decoded[:, 0], boxes, 0.01)
    assert scores.min() > 0.999 and grounding_loss(outputs, boxes, anchors, 5)["loss"] < 1e-5


def test_collapsed_boxes_and_bfloat16_outputs_give_a_finite_float32_loss():
    boxes = torch.tensor([[64.0, 64, 64, 64], [0, 0, 0, 0]])
    with torch.autocast("cpu", torch.bfloat16):
        loss = grounding_loss(torch.zeros(2, 252, 5).bfloat16(), boxes, Anchors(PUBLISHED["coco"], 64), 5)["loss"]
    assert loss.dtype == torch.float32 and math.isfinite(loss)


def test_fitted_anchors_suit_the_boxes_better_than_cocos_in_any_order():
    boxes = random_boxes(500, 256)
    sizes = boxes[:, 2:] - boxes[:, :2]
    fitted = fit_anchors(sizes)
    own, coco = (shape_iou(torch.tensor(sizes), torch.tensor(a)).amax(1).mean() for a in (fitted, PUBLISHED["coco"]))
    assert own > coco and fitted == fit_anchors(sizes[::-1])


@pytest.mark.parametrize(("side", "stride"), [(15, 8), (60, 16), (150, 32)])
def test_objects_of_one_size_get_one_anchor_on_the_level_that_suits_them(side, stride):
    sizes = side * np.random.default_rng(0).uniform(0.9, 1.1, (200, 2))
    anchors = Anchors(fit_anchors(sizes), 256)
    positive, _ = anchors.assign(torch.from_numpy(np.c_[np.zeros((200, 2)), sizes]).float())
    close(anchors.candidates[positive, 2:].unique(dim=0), [[stride, side, side]], 0.02 * side)


def test_iou_is_torchvisions_and_a_hit_lies_strictly_above_the_threshold():
    given, expected, tolerance = case("iou")
    ious = paired_iou(*np.array(given["pairs"]).swapaxes(0, 1))
    close(ious, expected["correct"], tolerance)
    assert precisions(ious)["pr50"] == 0
    first, second = random_boxes(99, 50, 1), random_boxes(99, 50, 2)
    close(box_iou(torch.tensor(first), torch.tensor(second)).diagonal(), paired_iou(first, second), 1e-12)
    assert paired_iou(np.zeros((1, 4)), np.zeros((1, 4))) == 0


@pytest.mark.parametrize("name", ["bert_refcoco_testB", "lstm_refcocoplus_testB", "lstm_referit_val"])
def test_the_authors_released_predictions_score_as_expected(real_data, name):
    folder = real_data / "grounding/predictions"
    expected = json.loads((folder / "expected.json").read_text())[name]
    table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
    scores = precisions(paired_iou(table[:, 5:], table[:, 1:5]))
    assert [round(scores[f"pr{percent}"] * expected["rows"]) for percent in PERCENTS] == [
        *expected["correct_hits"].values()
    ]
    close(scores["mean_iou"], expected["correct_mean_iou"], 1e-6)


def test_phrases_that_fail_together_count_once_in_the_interval():
    hits = [np.array([number < 6]) for number in range(10)]
    assert hits_interval(hits) == hits_interval([hit.repeat(5) for hit in hits]) == share_interval(0.6, 10)


def test_the_fixed_box_is_the_best_of_its_grid():
    low = np.random.default_rng(0).uniform(0, 0.5, (12, 2))
    boxes = np.c_[low, low + np.random.default_rng(1).uniform(0.2, 0.5, (12, 2))].repeat([3, *[1] * 11], 0)
    spans = list(itertools.combinations(np.linspace(0, 1, 21), 2))
    grid = torch.tensor([(x1, y1, x2, y2) for x1, x2 in spans for y1, y2 in spans])
    assert fixed_box_precision(boxes) == (box_iou(grid, torch.from_numpy(boxes)) > 0.5).sum(1).max().item() / 14


def test_scores_by_size_and_length():
    boxes = np.array([[0, 0, 0.2, 0.2], [0, 0, 1, 0.5], [0, 0, 1, 1]])
    expected = {"pr50_small": 1, "pr50_large": 0.5, "pr50_1_to_2_words": 0.5, "pr50_over_5_words": 1}
    assert breakdown(np.array([True, False, True]), boxes, np.array([2, 1, 6])) == expected


def test_the_cell_loss_is_the_obvious_sum():
    torch.manual_seed(0)
    cells, logits, true = cell_centres(3), torch.randn(1, 1, 9), torch.tensor([0.1, 0.2, 0.9, 0.7])
    proposed = torch.cat([cells - torch.rand(9, 2) / 3, cells + torch.rand(9, 2) / 3], 1)
    weights = (-1.5 * ((cells - torch.tensor([0.5, 0.45])) / torch.tensor([0.21, 0.135])).square().sum(1)).softmax(0)
    errors = generalized_box_iou_loss(proposed, true.expand(9, 4)) + (proposed - true).abs().sum(1)
    expected = torch.nn.functional.cross_entropy(logits[0], weights[None]) + 2 * weights @ errors
    close(cell_loss(logits, proposed[None], cells, true[None, None])["loss"], expected, 1e-5)
