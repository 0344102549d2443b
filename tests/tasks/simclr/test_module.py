import tarfile
from pathlib import Path

import lightning
import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

import project
from project.data.windows import centre_view
from project.tasks.simclr import SimCLRData
from tests.support import Forked, launch, metrics, photo, run, weights, write_photos
from tests.tasks.simclr.tiny import TINY

TINY = [*TINY["simclr"], "trainer.precision=32-true"]
NO_BATCH_NORM = ["+model.backbone_args.norm_layer=groupnorm1", "model.head_norm=false"]


def first_step(devices, *overrides):
    """The loss and gradients of one step, as the optimiser gets them."""
    settings = ["trainer.max_steps=1", "trainer.limit_val_batches=0", "trainer.enable_checkpointing=false"]
    model, data, trainer = project.build(*TINY, *NO_BATCH_NORM, *settings, f"trainer.devices={devices}", *overrides)
    gradients = {}
    model.after_step = lambda: gradients.update({name: p.grad.clone() for name, p in model.named_parameters()})
    trainer.fit(model, data)
    return model.loss_log.means["nt_xent"], gradients


def test_two_ranks_give_the_loss_and_gradients_of_one():
    loss, gradients = first_step(1, "run.dir=one")
    for shared_loss, shared in Forked(lambda: first_step(2, "run.dir=two"), 2).wait():
        assert shared_loss == pytest.approx(loss, rel=1e-5)
        torch.testing.assert_close(shared, gradients, rtol=1e-3, atol=1e-5)
    assert gradients["net.backbone.conv1.weight"].abs().max() > 1e-3
    local_loss, _ = Forked(lambda: first_step(2, "run.dir=local", "model.gather_negatives=false"), 2).wait()[0]
    assert local_loss < loss - 0.5


def test_labels_do_not_reach_the_backbone():
    clipped = ["trainer.gradient_clip_val=0.1", "trainer.max_epochs=1"]
    run("train", *TINY, *clipped, "run.dir=labelled").succeeded()
    run("train", *TINY, *clipped, "run.dir=plain", "data.layout=images").succeeded()
    labelled, plain = weights("labelled"), weights("plain")
    assert all(torch.equal(labelled[name], plain[name]) for name in plain if name.startswith("net."))
    assert labelled["net.probe.weight"].abs().max() > 0
    assert "val/knn_top1" in metrics("labelled") and "val/knn_top1" not in metrics("plain")


def test_a_loaded_model_trains_on_without_labels():
    run("train", *TINY, "run.dir=run", "trainer.max_steps=2").succeeded()
    write_photos("photos", 20)
    model = project.load("run")
    probe = model.net.probe.weight.detach().clone()
    lightning.Trainer(max_epochs=1).fit(model, SimCLRData("photos", image_size=16, batch_size=6))
    assert set(model.scores) == {"val/loss", "val/chance_loss", "val/spread"} and torch.equal(
        model.net.probe.weight, probe
    )


def test_compiled_step_is_whole_and_equal(traced):
    blurred = [*TINY, "data.blur=0.5", "optimizer=sgd"]
    run("train", *blurred, "run.dir=eager").succeeded()
    run("train", *blurred, "run.dir=compiled", "run.compile=true").succeeded()
    steps = [graph for graph in traced if "cross_entropy" in graph.code]
    assert len(steps) == 1 and len(traced) <= 4  # the others distort a batch, a validation batch and its last one
    torch.testing.assert_close(weights("compiled"), weights("eager"), rtol=1e-3, atol=1e-3)


def test_collapse_is_reported():
    run("train", *TINY, "run.dir=run", "trainer.max_epochs=1").succeeded()
    assert "collapsed" not in run("evaluate", "checkpoint=run").succeeded().text
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    checkpoint["state_dict"]["net.backbone.conv1.weight"].zero_()
    torch.save(checkpoint, "flat.ckpt")
    assert "collapsed" in run("evaluate", "checkpoint=flat.ckpt").succeeded().text


def test_any_backbone_and_its_export_loads_into_timm():
    name, size = "test_vit", 32
    settings = [f"model.backbone={name}", "model.backbone_args=null", f"data.image_size={size}"]
    run("train", *TINY, *settings, "run.dir=run", "trainer.max_steps=2").succeeded()
    run("export", "run", "--output", "encoder.safetensors").succeeded()
    plain = timm.create_model(name, num_classes=0, img_size=size).eval()
    plain.load_state_dict(load_file("encoder.safetensors"))
    image = photo(size, size)
    expected = plain(torch.from_numpy(image).permute(2, 0, 1)[None] / 127.5 - 1).detach().numpy()
    np.testing.assert_allclose(project.load("run").predict(image).embeddings, expected, atol=1e-4)
    run("train", *TINY, "model.backbone=resnet19").refused("resnet19", "Did you mean")


def test_onnx_matches_at_another_batch_size():
    run("train", *TINY, "run.dir=run", "trainer.max_steps=2").succeeded()
    run("export", "run", "--output", "model.onnx").succeeded()
    images = torch.rand(5, 3, 16, 16)
    (found,) = onnxruntime.InferenceSession("model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(found, project.load("run")(images).detach(), atol=1e-4)


def test_convert_reads_the_originals_encoder():
    original = torchvision.models.resnet18().eval()
    torch.save({f"module.{name}": tensor for name, tensor in original.state_dict().items()}, "encoder_5.pt")
    run("convert", "encoder_5.pt", "--task", "simclr", "--output", "model.ckpt").succeeded()
    Image.fromarray(photo()).save("a.png")
    original.fc = torch.nn.Identity()
    view = torch.from_numpy(centre_view(photo(), 480, frame=(480, 640))).permute(2, 0, 1)[None] / 127.5 - 1
    found = project.load("model.ckpt").predict("a.png").embeddings
    np.testing.assert_allclose(found, original(view).detach().numpy(), rtol=1e-3, atol=1e-4)
    write_photos("root", 4)
    run("evaluate", "checkpoint=model.ckpt", "data.root=root", "data.image_size=32", "run.dir=scores").succeeded()
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "other.pt")
    run("convert", "other.pt", "--task", "simclr", "--output", "other.ckpt").refused("other.pt")


@pytest.mark.slow
def test_demo_on_four_devices_beats_the_untrained_network():
    launch("train", "task=simclr", "trainer.devices=4", "run.dir=run", timeout=1200).succeeded()
    scores = metrics("run")
    print(scores)
    assert scores["val/knn_top1"] > scores["val/untrained_knn_top1"] + 0.25


@pytest.mark.slow
def test_cifar10_rises_above_the_untrained_network(real_data):
    for split, kept in (("train", 1000), ("test", 200)):
        with tarfile.open(real_data / f"classification/cifar10_{split}.tar.xz") as archive:
            members = (m for m in archive if m.isfile() and int(Path(m.name).stem) < kept)
            archive.extractall("cifar", members, filter="data")
    run("train", "recipe=simclr/demo", "data.root=cifar", "trainer.max_epochs=5", "run.dir=run").succeeded()
    scores = metrics("run")
    print(scores)
    assert scores["val/knn_top1"] > scores["val/untrained_knn_top1"] + 0.03
