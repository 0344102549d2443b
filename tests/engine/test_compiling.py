"""Compilation never ends a run."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from project import compiling
from project.engine.compile import Compiler
from tests.support import Forked, forget_compiled, launch, run, run_on, weights
from tests.workloads import TINY

SIMCLR = [*TINY["simclr"], "trainer.max_steps=3"]


def broken(graph, inputs):
    raise AssertionError("2 v.s. 6")


def plain(graph, inputs):
    return graph.forward


@pytest.fixture
def backend(monkeypatch):
    """Put a backend in inductor's place."""
    real = torch.compile
    compiling.forget_failures()
    yield lambda chosen: monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, options: real(function, backend=chosen, dynamic=dynamic)
    )
    forget_compiled()


@pytest.mark.parametrize(
    "failing", [broken, aot_autograd(fw_compiler=plain, bw_compiler=broken)], ids=["forward", "backward"]
)
def test_a_compiler_that_raises_gives_the_eager_run_and_one_message(backend, failing):
    run("train", *SIMCLR, "run.dir=eager").succeeded()
    backend(failing)
    text = run("train", *SIMCLR, "run.compile=true", "run.dir=run").succeeded().text
    assert text.count("Compilation failed") == 1 and "2 v.s. 6" in text and "Compiling the training step" in text
    torch.testing.assert_close(weights("run"), weights("eager"), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_failure_on_one_rank_makes_all_eager(backend):
    def train():
        backend(broken if os.environ["LOCAL_RANK"] == "1" else "aot_eager")
        return run("train", *SIMCLR, "run.compile=true", "run.dir=run", "trainer.devices=2")

    first, second = Forked(train, 2).wait()
    assert first.succeeded().text.count("Compilation failed") == 1 and second.succeeded()
    run_on(2, "train", *SIMCLR, "run.dir=eager").succeeded()
    name = "net.backbone.conv1.weight"
    torch.testing.assert_close(weights("run")[name], weights("eager")[name], rtol=1e-3, atol=1e-3)


def test_the_recompile_limit_falls_back(backend, messages):
    backend(plain)
    double = compiling.Compiled(lambda values: 2 * values)
    assert [double(torch.ones(size)).sum().item() for size in range(2, 40)] == list(range(4, 80, 2))
    assert "Recompile" in double.failure and len(messages) == 1


def test_the_functions_own_error_is_not_blamed_on_the_compiler(backend, messages):
    backend(plain)
    with pytest.raises(RuntimeError, match="must match"):
        compiling.Compiled(lambda values: values + torch.ones(3))(torch.ones(2))
    assert not messages


@pytest.mark.slow
def test_no_c_compiler(tmp_path):
    environment = os.environ | {"CXX": "/absent/g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    text = launch("train", *SIMCLR, "run.compile=true", env=environment).succeeded().text
    assert text.count("Compilation failed") == 1 and "Traceback" not in text


@pytest.mark.parametrize(
    ("setting", "ranks", "accumulated", "mode"),
    [
        ("auto", 1, 1, "reduce-overhead"),
        ("auto", 2, 1, "default"),
        ("reduce-overhead", 2, 1, "default"),
        ("max-autotune", 1, 2, "max-autotune-no-cudagraphs"),
        ("max-autotune", 1, 1, "max-autotune"),
        (False, 1, 1, None),
    ],
)
def test_cuda_graphs_only_on_one_device_without_accumulation(setting, ranks, accumulated, mode):
    strategy = SimpleNamespace(root_device=torch.device("cuda"))
    compiler = Compiler(setting)
    compiler.start(SimpleNamespace(strategy=strategy, world_size=ranks, accumulate_grad_batches=accumulated), 5000)
    assert compiler.mode == mode
