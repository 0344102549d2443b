"""The package as users get it: without extras, in a clean environment outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.examples import ROOT, run_page, shell
from tests.support import write_photos
from tests.workloads import PREDICT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    yield folder / "venv/bin/python"
    subprocess.run(["rm", "-rf", folder], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_every_demo_trains_and_predicts(python, source):
    requirement = next(python.parents[2].glob("*.whl")) if source == "wheel" else f"git+file://{ROOT}"
    shell(f"python -m pip uninstall -qy quintet-vision; python -m pip install -q {requirement}", python)
    assert str(python.parents[1]) in shell("python -c 'import project; print(project.__file__)'", python)
    write_photos(".", 1, name="photo.jpg")
    for task, flags in PREDICT.items():
        output = shell(f"python -m project.train task={task} run.dir={task}", python)
        # After three steps, the run rightly says that the model has learned nothing. No other warning may appear.
        assert "Warning" not in output.replace("Warning: This model is no better than a trivial method", ""), output
        ending = Path(output.rpartition("--output ")[2].split()[0]).suffix
        command = ["python", "-m", "project.predict", task, "photo.jpg", *flags, "--output", task + ending]
        assert "demo" in shell(subprocess.list2cmdline(command), python)
        assert Path(task + ending).stat().st_size
    assert 'pip install ".[export]"' in shell("! python -m project.export simclr --output model.onnx", python)
    if source == "wheel":
        assert "val/accuracy" in run_page("docs/architecture.md", python)
