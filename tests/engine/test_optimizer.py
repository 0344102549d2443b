import pytest
import torch
from torch import nn

from project.engine.optim.lars import LARS
from project.engine.optim.optimizer import OptimizerSettings, ParameterGroup, clip_gradients
from project.engine.optim.schedule import Schedule
from tests.support import reference

CASES = reference("simclr_imagenet")["cases"]


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] == "lars"], ids=lambda case: case["id"])
def test_lars_reference(case):
    hyper, layer = case["hyper"], nn.Module()
    layer.weight = nn.Parameter(torch.tensor(case["weight"], dtype=torch.float64))
    optimizer = OptimizerSettings(
        "lars",
        momentum=hyper["momentum"],
        weight_decay=hyper["weight_decay"],
        trust=hyper.get("trust_coefficient") or hyper["eta"],
        nesterov=hyper.get("nesterov", False),
        clip=hyper.get("clip_lr", False),
    ).create([ParameterGroup(layer)], fused=False)
    assert isinstance(optimizer, LARS)
    for rate, gradient, expected in zip(
        case["lr_per_step"], case["grads"], case["weight_after_each_step"], strict=True
    ):
        optimizer.param_groups[0]["lr"] = rate
        layer.weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
        torch.testing.assert_close(layer.weight.data, torch.tensor(expected, dtype=torch.float64), rtol=1e-7, atol=1e-9)


def test_cosine_reference():
    (case,) = (case for case in CASES if case["kind"] == "schedule")
    factors = [Schedule(warmup_epochs=2).factor(step, case["total_steps"], 2) for step in range(case["total_steps"])]
    assert factors == pytest.approx(case["factor"], rel=1e-7)


def test_other_schedules():
    def factors(**settings):
        return [Schedule(**settings).factor(step, 8, 2) for step in range(8)]

    assert factors(name="step", milestones=(1, 0.75), gamma=0.5) == [1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25]
    assert factors(name="linear", warmup_fraction=0.375, warmup_start=0.1, final=0) == pytest.approx(
        [0.1, 0.4, 0.7, 1, 0.75, 0.5, 0.25, 0]
    )
    assert factors(name="constant", warmup_epochs=10) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(("norms", "biases", "decayed"), [(0, 0, 1), (1, 0, 3), (0, 1, 2), (1, 1, 4)])
def test_what_decays(norms, biases, decayed):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    settings = OptimizerSettings(weight_decay=0.1, decay_norms=norms, decay_biases=biases)
    groups = settings.create([ParameterGroup(net)], fused=False).param_groups
    assert sum(len(group["params"]) for group in groups if group["weight_decay"]) == decayed
    assert sum(len(group["params"]) for group in groups) == 4


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw"])
def test_fused_steps_are_the_plain_ones(name):
    results = []
    for fused in (False, True):
        torch.manual_seed(0)
        net = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        optimizer = OptimizerSettings(name, 0.1, 0.01).create([ParameterGroup(net)], fused)
        for _ in range(3):
            optimizer.zero_grad()
            net(torch.randn(2, 3, 5, 5)).square().mean().backward()
            optimizer.step()
        results.append(net.state_dict())
    torch.testing.assert_close(*results)


def test_clip_sets_do_not_affect_each_other():
    small, large = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    small.weight.grad, large.weight.grad = torch.full((1, 1), 0.5), torch.full((1, 1), 100.0)
    clip_gradients(
        OptimizerSettings().create([ParameterGroup(small), ParameterGroup(large, clip_set="b")], False), 1.0, False
    )
    assert [small.weight.grad.item(), large.weight.grad.item()] == pytest.approx([0.5, 1.0])
