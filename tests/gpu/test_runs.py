"""Each task's defaults for a few steps, through the command line. `make test-gpu` runs these."""

import math
import os
import re

import numpy as np
import pytest
import torch

from tests.gpu.jobs import (
    DEVICE,
    PRECISIONS,
    SMALL_SET,
    STEPS,
    STOP_AT,
    WORKLOADS,
    Job,
    SmallSet,
    StopResumePredict,
    Train,
    TwoRanks,
)
from tests.gpu.scheduler import Scheduler
from tests.support import metrics, weights
from tests.workloads import TINY

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE != "cpu" and not torch.cuda.is_available(), reason="needs a GPU"),
]

# Compiled code rounds differently, which shows in 16 bits.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.05, 0.25
# A barely trained model's accuracy jumps with rounding, and these scores do not.
STEADY_SCORES = {
    "view_synthesis": "psnr",
    "polygon": "iou",
    "grounding": "mean_iou",
    "simclr": "loss",
    "imagenet": "loss",
}


def cases(names, rows):
    """Parametrise a test by jobs. Those of all selected tests start together."""
    return pytest.mark.parametrize(names, [pytest.param(*row, id=row[0].name) for row in rows])


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    parameters = [item.callspec.params for item in request.session.items if hasattr(item, "callspec")]
    jobs = {value for values in parameters for value in values.values() if isinstance(value, Job)}
    order = sorted(jobs, key=lambda job: (not job.compiled, list(WORKLOADS).index(job.task), job.name))
    gigabytes = math.inf if DEVICE == "cpu" else torch.cuda.mem_get_info()[0] // 2**30
    scheduler = Scheduler(order, tmp_path_factory.mktemp("jobs"), len(os.sched_getaffinity(0)), gigabytes)
    yield scheduler.result
    scheduler.close()


def check_finished(run, *results):
    for result in results:
        result.succeeded()
    for result in run.results:
        assert "Compilation failed" not in result.text and "capture failed" not in result.text, result.text
    assert run.column("step").tolist() == list(range(1, STEPS + 1))
    assert set(run.column("device")) == {DEVICE} and np.isfinite(run.column("loss")).all()
    assert len(set(run.column("weight_sum"))) > 1, "no step changed the weights"
    assert all(tensor.isfinite().all() for tensor in weights(run.folder / "run").values())
    scores = [score for name, score in metrics(run.folder / "run").items() if name.startswith("val/")]
    assert scores and np.isfinite(scores).all()


def check_same_steps(run, expected):
    np.testing.assert_allclose(run.column("loss"), expected.column("loss"), rtol=LOSS_TOLERANCE)
    norms = np.stack([run.column("gradient_norm"), expected.column("gradient_norm")])
    norms = norms[:, np.isfinite(norms).all(0)]  # float16 overflows until its loss scale has settled
    assert norms.size
    np.testing.assert_allclose(*norms, rtol=GRADIENT_TOLERANCE)


def test_every_task_is_covered():
    assert WORKLOADS.keys() == TINY.keys()


@cases(["job"], [[Train(task, precision)] for task in WORKLOADS for precision in PRECISIONS])
def test_eager_training_and_validation(job, outcome):
    run = outcome(job)
    check_finished(run, *run.results)
    if job.task == "view_synthesis":
        assert re.findall(r"Phase (\d) of 3", run.results[0].text) == ["1", "2", "3"]


@cases(["job", "eager"], [[Train(task, p, True), Train(task, p)] for task in WORKLOADS for p in PRECISIONS])
def test_compiling_changes_no_step(job, eager, outcome):
    run = outcome(job)
    check_finished(run, *run.results)
    assert len(set(run.column("graphs")) - {0}) >= (3 if job.task == "view_synthesis" else 1)
    check_same_steps(run, outcome(eager))


@cases(["job", "uninterrupted"], [[StopResumePredict(task), Train(task)] for task in WORKLOADS])
def test_a_stopped_run_resumes(job, uninterrupted, outcome):
    run = outcome(job)
    stopped, resumed, _ = run.results
    assert stopped.code == 143 and f"Stopped at step {STOP_AT}." in stopped.text, stopped.text
    check_finished(run, resumed)
    check_same_steps(run, outcome(uninterrupted))


@cases(["job"], [[SmallSet(task)] for task in SMALL_SET])
def test_a_small_sets_model_scores_as_on_a_cpu(job, outcome):
    run = outcome(job)
    check_finished(run, *run.results)
    found, expected = metrics(run.folder / "run"), metrics(run.folder / "on_cpu")
    name = f"val/{STEADY_SCORES[job.task]}"
    assert found[name] == pytest.approx(expected[name], rel=0.02, abs=0.02)


@cases(["job"], [*([StopResumePredict(task)] for task in WORKLOADS), *([SmallSet(task)] for task in SMALL_SET)])
def test_predict(job, outcome):
    run = outcome(job)
    assert "capture failed" not in run.results[-1].succeeded().text
    assert (run.folder / WORKLOADS[job.task].output).stat().st_size


@cases(["job"], [[TwoRanks("simclr", compiled=True)], [TwoRanks("imagenet")]])
def test_two_ranks_stop_together_and_resume(job, outcome):
    run = outcome(job)
    stopped, resumed = run.results[:2], run.results[2:]
    assert f"Stopped at step {STOP_AT}." in stopped[0].text, stopped[0].text
    for node in stopped:  # torchrun has an exit code of its own, and reports its rank's
        assert re.search(r"exitcode\s*: 143", node.text), node.text
    check_finished(run, *resumed)
    assert set(run.column("backend")) == {"gloo" if DEVICE == "cpu" else "nccl"}
    assert run.column("weight_sum", 0).tolist() == run.column("weight_sum", 1).tolist()
    assert run.column("graphs").all() or not job.compiled
