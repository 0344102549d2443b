import pytest

from tests import support
from tests.tasks.view_synthesis.tiny import REFINE, TINY


@pytest.fixture(scope="session")
def inpainting_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inpainting")
    support.run("train", *TINY["inpainting"], f"run.dir={folder}").succeeded()
    return folder


@pytest.fixture(scope="session")
def synthesis_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("view_synthesis")
    support.run("train", *TINY["view_synthesis"], f"run.dir={folder}").succeeded()
    return folder


@pytest.fixture(scope="session")
def refine_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refine")
    support.run("train", *REFINE, f"run.dir={folder}").succeeded()
    return folder


@pytest.fixture(scope="session")
def depth_model(tmp_path_factory):
    """The folder of a real Hugging Face depth model, tiny and random."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("depth_model")
    config = transformers.DPTConfig(
        hidden_size=8,
        num_hidden_layers=4,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=32,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[4, 4, 4, 4],
        fusion_hidden_size=8,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    model = transformers.DPTForDepthEstimation(config)
    model.head.head[-2].weight.data.abs_()  # or the closing ReLU could leave a constant
    model.save_pretrained(folder)
    transformers.DPTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder
