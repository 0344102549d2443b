"""What holds for all tasks alike."""

import contextlib
import os
import socket
from dataclasses import replace
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import project
from project.data.samples import Request
from tests.support import Forked, metrics, run, run_on, weights, write_photos
from tests.workloads import PREDICT, TINY, each_task


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folders = {}

    def folder(task):
        if task not in folders:
            folders[task] = tmp_path_factory.mktemp(task)
            run("train", *TINY[task], f"run.dir={folders[task]}").succeeded()
        return folders[task]

    return folder


@each_task
@pytest.mark.slow
def test_scores_are_equal_on_one_and_three_devices(task, trained):
    checkpoint = f"checkpoint={trained(task)}/checkpoints/last.ckpt"
    run("evaluate", checkpoint, "run.dir=one").succeeded()
    run_on(3, "evaluate", checkpoint, "run.dir=three").succeeded()
    assert metrics("one") == metrics("three")
    assert metrics("one").items() <= metrics(trained(task)).items()
    assert Path("one/panel.png").exists()


@each_task
def test_a_checkpoint_is_enough_to_predict_and_export(task, trained, monkeypatch):
    checkpoint = trained(task) / "checkpoints/best.ckpt"
    monkeypatch.setenv("QUINTET_CACHE", "empty")
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was used"))
    model, (photo,) = project.load(checkpoint), write_photos(".", 1, name="photo.jpg")
    if task in PREDICT and model.outputs:
        run("predict", checkpoint, photo, *PREDICT[task], "--output", f"out{model.outputs[0]}").succeeded()
        assert os.path.getsize(f"out{model.outputs[0]}")
    run("export", checkpoint, "--output", "model.safetensors").succeeded()
    assert os.stat("model.safetensors").st_mode == photo.stat().st_mode
    torch.testing.assert_close(load_file("model.safetensors"), dict(model.export_tensors()), check_stride=False)


@each_task
def test_a_step_stays_on_its_device_and_reads_nothing_back(task, monkeypatch):
    """Meta tensors have no values to read, and refuse to mix with the host's, as a GPU's do."""
    model, data, trainer = project.build(*TINY[task], *(["data.blur=0.5"] if task == "simclr" else []))
    model.trainer, meta = trainer, torch.device("meta")
    request = Request(np.arange(6), epoch=0)
    batch = model.transfer_batch_to_device(data.training.load(request), meta, 0)
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: contextlib.nullcontext())
    loss = model.to(meta).losses(data.training.finish(batch, replace(request, device=meta)))["loss"]
    loss.backward()
    assert loss.is_meta and all(p.grad is not None for p in model.parameters() if p.requires_grad)


def stock_fit(task, **settings):
    """Fit fresh copies of the task's module and data module, made from plain arguments, with a stock Trainer."""
    built, feed, _ = project.build(*TINY[task])
    model, data = type(built)(**built.hparams), type(feed)(**feed.arguments)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", enable_progress_bar=False, **settings)
    trainer.fit(model, data)
    return model, trainer


@each_task
@pytest.mark.parametrize("devices", [1, 2])
def test_stock_trainer_gives_the_same_exact_scores(task, devices):
    def fit():
        model, trainer = stock_fit(task, devices=devices)
        return model.scores, trainer.checkpoint_callback.best_model_path

    scores, checkpoint = Forked(fit, devices).wait()[0]
    run("evaluate", f"checkpoint={checkpoint}", "run.dir=scores").succeeded()
    assert metrics("scores") and metrics("scores").items() <= scores.items()


def test_stock_trainer_resumes_and_reloads():
    model, trainer = stock_fit("simclr")
    checkpoint = trainer.checkpoint_callback.best_model_path
    torch.testing.assert_close(type(model).load_from_checkpoint(checkpoint).state_dict(), model.state_dict())
    longer = lightning.Trainer(max_epochs=2, enable_progress_bar=False)
    longer.fit(type(model)(**model.hparams), model.data, ckpt_path=checkpoint)
    assert longer.global_step == 2 * trainer.global_step


def test_seeds_differ_and_repeat():
    for folder, seed in [("a", 0), ("b", 0), ("c", 1)]:
        run("train", *TINY["simclr"], "trainer.max_steps=2", f"seed={seed}", f"run.dir={folder}").succeeded()
    first, again, other = (weights(folder)["net.backbone.conv1.weight"] for folder in "abc")
    assert torch.equal(first, again) and not torch.allclose(first, other, atol=0.01)
