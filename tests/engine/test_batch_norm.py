import copy
import os

import lightning
import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d
from torch import nn

import project
from project.engine.batch_norm import SyncBatchNorm, revert_norms, synchronise_norms
from tests.support import Forked, run, run_on, weights, write_photos
from tests.workloads import TINY


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), BatchNormAct2d(4), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, affine=False, momentum=None)),
        *(nn.Flatten(), nn.Linear(36, 5), nn.BatchNorm1d(5)),
    )


def on_two_ranks(function):
    def rank():
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
        return function(dist.get_rank())

    return Forked(rank, 2).wait()


def step(net, images):
    images = images.clone().requires_grad_()
    outputs = net(images)
    outputs.sin().sum().backward()
    return outputs.detach(), images.grad, [parameter.grad for parameter in net.parameters()], net.state_dict()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_two_ranks_give_one_batchs_outputs_gradients_and_statistics(backend):
    images = torch.randn(8, 3, 5, 5, dtype=torch.double, generator=torch.Generator().manual_seed(1))

    def half(rank):
        net = synchronise_norms(network().double())
        if backend:
            net.compile(backend=backend, fullgraph=True)
        return step(net, images.chunk(2)[rank])

    first, second = on_two_ranks(half)
    outputs, input_gradient, gradients, state = step(network().double(), images)
    torch.testing.assert_close(torch.cat([first[0], second[0]]), outputs)
    torch.testing.assert_close(torch.cat([first[1], second[1]]), input_gradient)
    torch.testing.assert_close([a + b for a, b in zip(first[2], second[2], strict=True)], gradients)
    torch.testing.assert_close(first[3], state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_mean_costs_no_precision(dtype):
    values = (100 + torch.randn(64, 3, generator=torch.Generator().manual_seed(0))).to(dtype)
    found = on_two_ranks(lambda rank: SyncBatchNorm(nn.BatchNorm1d(3))(values.chunk(2)[rank]).detach())
    expected = nn.BatchNorm1d(3).double()(values.double()).detach()
    assert found[0].dtype == dtype
    torch.testing.assert_close(torch.cat(found).double(), expected, rtol=0, atol=2e-5 if dtype.itemsize == 4 else 0.02)


def test_converting_and_reverting_keep_the_network_as_it_is():
    net, images = network().eval(), torch.randn(2, 3, 5, 5)
    before = copy.deepcopy(net)
    for change, count in ((synchronise_norms, 3), (revert_norms, 0)):
        assert torch.equal(change(net)(images), before(images))
        assert list(net.state_dict()) == list(before.state_dict())
        assert sum(isinstance(layer, SyncBatchNorm) for layer in net.modules()) == count


def test_one_and_two_ranks_reach_the_same_weights():
    write_photos("photos", 40)
    settings = [*TINY["simclr"], "data.root=photos", "trainer.precision=32-true", "optimizer=sgd", "optimizer.lr=0.01"]
    run("train", *settings, "run.dir=one").succeeded()
    run_on(2, "train", *settings, "trainer.sync_batchnorm=true", "run.dir=two").succeeded()
    run_on(2, "train", *settings, "trainer.sync_batchnorm=false", "run.dir=apart").succeeded()
    torch.testing.assert_close(weights("two"), weights("one"), rtol=1e-3, atol=1e-4)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(weights("apart"), weights("one"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("task", "batch", "synchronised"), [("simclr", 64, True), ("imagenet", 64, False), ("imagenet", 62, True)]
)
def test_default(task, batch, synchronised):
    def fit():
        settings = [f"data.batch_size={batch}", "data.demo=100", "trainer.max_steps=1", "trainer.devices=2"]
        model, data, trainer = project.build(*TINY[task], *settings, "run.dir=run")
        seen = []
        model.after_step = lambda: seen.append(any(isinstance(layer, SyncBatchNorm) for layer in model.modules()))
        trainer.fit(model, data)
        return seen, any(isinstance(layer, SyncBatchNorm) for layer in model.modules())

    assert Forked(fit, 2).wait()[0] == ([synchronised], False)


@pytest.mark.parametrize(("task", "synchronised"), [("simclr", True), ("imagenet", False)])
def test_a_stock_trainer_synchronises_only_where_the_method_needs_it(task, synchronised):
    def fit():
        model, data, _ = project.build(*TINY[task], "run.dir=unused")
        seen = []
        model.after_step = lambda: seen.append(any(isinstance(layer, SyncBatchNorm) for layer in model.modules()))
        options = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
        lightning.Trainer(accelerator="cpu", devices=2, max_steps=1, **options).fit(model, data)
        return seen

    assert Forked(fit, 2).wait()[0] == [synchronised]


def test_the_step_on_several_devices_is_one_graph(traced):
    def steps():
        run("train", *TINY["simclr"], "trainer.devices=2", "run.compile=true", "run.dir=run").succeeded()
        return [graph.print_readable(False) for graph in traced if "conv2d" in graph.code]

    for (graph,) in Forked(steps, 2).wait():
        assert "cross_entropy" in graph and graph.count("all_reduce") > 10
