import logging
import os
from pathlib import Path

import cv2
import pytest
import torch

from project import compiling
from tests import support

# One thread each, because tests run side by side and fork, which OpenMP's and OpenCV's threads do not survive.
os.environ["OMP_NUM_THREADS"] = "1"
cv2.setNumThreads(0)
torch.set_num_threads(1)


def pytest_configure(config):
    if not config.option.markexpr.startswith("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the other tests fork, and expect a CPU's results
    # Autograd counts devices once. After a trace it would count pretend GPUs, start their threads and refuse to fork.
    torch.ones(1, requires_grad=True).backward()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["QUINTET_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images and labels that QUINTET_TEST_DATA names."""
    folder = os.environ.get("QUINTET_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set QUINTET_TEST_DATA (see docs/architecture.md)")
    return Path(folder)


@pytest.fixture
def messages():
    """The text of all that the package logs during the test."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("project")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture
def traced(monkeypatch):
    """Make `run.compile=true` trace whole graphs without generating code, and collect them.

    A graph break or a value read back to the host then fails the test.
    """
    graphs = []
    real = torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        for node in graph.graph.nodes:
            assert node.target not in support.HOST_SYNCS, f"{node.target} makes the host wait for the device"
        return graph.forward

    def compile_whole(function, **options):
        return real(function, backend=backend, fullgraph=True, dynamic=options.get("dynamic"))

    monkeypatch.setattr(torch, "compile", compile_whole)
    monkeypatch.setattr(compiling, "report_failure", pytest.fail)
    yield graphs
    support.forget_compiled()
