from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


def execute(notebook):
    NotebookClient(notebook, timeout=400, kernel_name="python3").execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_example_fits_predicts_and_shows_a_picture(devices):
    notebook = nbformat.read(Path(__file__).parents[1] / "examples/simclr.ipynb", 4)
    notebook.cells[1].source = notebook.cells[1].source.replace("DEVICES = 1", f"DEVICES = {devices}")
    same = "import project\nsaved = project.load(trainer.checkpoint_callback.best_model_path)\n"
    same += "assert (saved.predict(result.paths.tolist()).embeddings == result.embeddings).all()\n"
    notebook.cells.append(nbformat.v4.new_code_cell(same + "print(trainer.world_size, 'devices')"))
    outputs = execute(notebook)
    text = "".join(output.get("text", "") for output in outputs)
    assert float(text.partition("kNN accuracy: ")[2][:4]) > 0.3 and f"{devices} devices" in text
    assert float(text.partition("Top-1: ")[2][:4]) > 0.3
    assert any("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.slow
def test_a_built_run_forks_its_ranks():
    from tests.workloads import TINY

    build = (
        f"import project\nmodel, data, trainer = project.build(*{TINY['imagenet']}, 'trainer.devices=2', 'run.dir=run')"
    )
    check = "trainer.fit(model, data)\nsaved = project.load('run/checkpoints/last.ckpt')\n"
    check += "assert (saved.net.backbone.fc.weight == model.net.backbone.fc.weight).all()"
    execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(build), nbformat.v4.new_code_cell(check)]))
    assert "2 x cpu" in Path("run/train.log").read_text()
