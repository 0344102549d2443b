"""Trunks with parameters that the three levels do not depend on."""

import pytest
import torch

from project.engine.backbones import create_backbone
from project.tasks.grounding.network.lbyl import create_feature_backbone
from tests.support import run_on, weights
from tests.workloads import TINY

PIT = {"depth": [1, 1, 1], "base_dims": [4, 4, 4], "heads": [1, 1, 1]}


@pytest.mark.parametrize(("name", "arguments"), [("hrnet_w18_small", {}), ("pit_ti_224", PIT)])
def test_freezing_changes_no_tensor_and_no_random_number(name, arguments):
    torch.manual_seed(0)
    plain, state = create_backbone(name, False, 64, features_only=True, **arguments), torch.get_rng_state()
    torch.manual_seed(0)
    trunk = create_feature_backbone(name, False, 64, arguments)
    assert torch.equal(torch.get_rng_state(), state) and all(module.training for module in trunk.modules())
    torch.testing.assert_close(trunk.state_dict(), plain.state_dict(), rtol=0, atol=0)
    sum(maps.sum() for maps in plain(torch.rand(2, 3, 64, 64))[-3:]).backward()
    unused = [name for name, parameter in plain.named_parameters() if parameter.grad is None]
    assert unused and unused == [name for name, parameter in trunk.named_parameters() if not parameter.requires_grad]


@pytest.mark.parametrize(
    "trunk",
    [
        ["model.backbone=hrnet_w18_small"],
        ["model.backbone=pit_ti_224", "model.backbone_args={depth:[1,1,1],base_dims:[4,4,4],heads:[1,1,1]}"],
    ],
    ids=["hrnet", "pit"],
)
def test_two_ranks_train_a_trunk_with_unused_parameters(trunk):
    tiny = [setting for setting in TINY["grounding"] if not setting.startswith("model.backbone_args")]
    short = ["trainer.max_steps=3", "trainer.limit_val_batches=0", "run.dir=run"]
    run_on(2, "train", *tiny, "model.backbone_args=null", *trunk, *short).succeeded()
    assert all(tensor.isfinite().all() for tensor in weights("run").values())
