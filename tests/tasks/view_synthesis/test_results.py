"""The slow checks behind the figures in docs/view_synthesis.md. Run them with -s to see those."""

import base64
import csv
import io
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import project
from project.data.formats import video
from project.tasks.view_synthesis import ViewSynthesis, ViewSynthesisData, write
from project.tasks.view_synthesis.disparity import maps
from project.tasks.view_synthesis.disparity.agreement import aligned
from project.tasks.view_synthesis.disparity.estimator import ADAMPI_ESTIMATOR, Estimator
from project.tasks.view_synthesis.rendering.camera import Cameras
from project.tasks.view_synthesis.rendering.writers import pointer_cameras
from tests import support
from tests.tasks.view_synthesis.scenery import box_scene, decibels, red_centre

pytestmark = pytest.mark.slow


def shown(title, folder):
    scores = {name.removeprefix("val/"): value for name, value in support.metrics(folder).items()}
    print(f"\n{title}:", ", ".join(f"{name} {value:.4f}" for name, value in scores.items() if "loss" not in name))
    return scores


def test_the_demo_beats_the_unmoved_source():
    text = support.run("train", "task=view_synthesis", "run.dir=run").succeeded().text
    assert re.findall(r"Phase (\d)", text) == ["1", "2", "3"] and "Warning" not in text
    scores = shown("Demo", "run")
    assert scores["psnr"] > scores["unmoved_psnr"] + 3

    # What `predict` makes of the planes is what training scored.
    model, data, _ = project.build("task=view_synthesis", "model.weights=run")
    pair = data.fetch(data.validation, [0])
    with model.predicting():
        pictures = model._evaluate_pair(pair)[1]
        real = model._evaluate_pair({name: part for name, part in pair.items() if name != "imitation"})[1]
    assert (pictures["rendered"] - real["rendered"]).abs().mean() < 0.01


def test_the_inpainting_demo_learns_and_feeds_view_synthesis():
    text = support.run("train", "task=inpainting", "run.dir=run").succeeded().text
    errors, scores = list(map(float, re.findall(r": val/hole_l1 ([\d.]+)", text))), shown("Inpainting demo", "run")
    print("Error in holes at each validation:", errors)
    assert errors[-1] < errors[0] and "Warning" not in text
    assert scores["hole_l1"] < min(0.8 * scores["mean_colour_hole_l1"], scores["background_hole_l1"])
    assert scores["disparity_hole_l1"] < 0.6 * scores["background_disparity_hole_l1"]
    command = ["task=view_synthesis", "data.inpainter_checkpoint=run", "trainer.max_epochs=2", "run.dir=fed"]
    support.run("train", *command).succeeded()
    scores = shown("Two epochs on its pairs", "fed")
    assert scores["psnr"] > scores["unmoved_psnr"] + 3


def test_planes_without_training_on_stereo_pairs(real_data):
    root = f"data.root={real_data / 'view_synthesis/middlebury'}"
    support.run("evaluate", "checkpoint=view_synthesis", root, "model.lpips=false", "run.dir=run").succeeded()
    assert shown("Without training", "run")["psnr"] > 27.1
    rows = list(csv.DictReader(Path("run/scores.csv").read_text().splitlines()))
    assert len(rows) == 3 and all(float(row["psnr"]) > float(row["warp_psnr"]) for row in rows)


def test_training_on_photos_improves_stereo_pairs(real_data):
    source = real_data / "view_synthesis"
    command = ["task=view_synthesis", f"data.root={source / 'coco_noncommercial'}", "trainer.max_steps=80"]
    support.run("train", *command, "trainer.val_check_interval=80", "run.dir=run").succeeded()
    trained = "checkpoint=run/checkpoints/last.ckpt"  # best.ckpt may be the start
    support.run("evaluate", trained, f"data.root={source / 'stereo'}", "run.dir=stereo").succeeded()
    scores = shown("Stereo pairs", "stereo")
    assert scores["psnr"] >= scores["untrained_psnr"] and scores["occlusion_psnr"] > scores["untrained_occlusion_psnr"]


def test_real_maps_are_told_from_turned_and_foreign_ones(real_data):
    files = sorted((real_data / "view_synthesis").glob("coco_*/images/*.jpg"))
    photos = [np.array(Image.open(file)) for file in files]
    given = [maps.read_values(file.parents[1] / f"disparity/{file.stem}.png") for file in files]
    assert not any(aligned(photo, one)[1] for photo, one in zip(photos, given, strict=True))
    turned = [aligned(photo, one[::-1, ::-1])[0] for photo, one in zip(photos, given, strict=True)]
    assert sum(map(np.array_equal, turned, given)) >= 10
    assert sum(bool(aligned(photo, one)[1]) for photo, one in zip(photos, given[1:], strict=False)) >= 8


def test_estimates_agree_with_the_originals_maps(real_data):
    folder = real_data / "view_synthesis/coco_open"
    given = maps.read_values(folder / "disparity/000000049259.png")
    estimate = Estimator(ADAMPI_ESTIMATOR)(np.array(Image.open(folder / "images/000000049259.jpg")))
    assert np.corrcoef(given.ravel(), estimate.ravel())[0, 1] > 0.95


def test_twelve_megapixels_become_a_video_within_8_gb():
    """The full-size network and the largest depth model, through the real command line."""
    torch.manual_seed(0)
    ViewSynthesis().create(ViewSynthesisData(estimator=ADAMPI_ESTIMATOR).facts()).save("full.ckpt")
    Image.fromarray(box_scene(4000, 3000)[0]).save("photo.jpg")
    command = [sys.executable, "-m", "project.predict", "full.ckpt", "photo.jpg", "-o", "a.mp4", "--frames", "12"]
    _, status, usage = os.wait4(subprocess.Popen([*command, "--device", "cpu"]).pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\nPeak memory: {peak / 1e9:.2f} GB")
    assert status == 0 and peak < 8e9
    assert [pixels().shape for _, pixels in video.frames("a.mp4")] == [(1280, 960, 3)] * 12


@pytest.fixture
def browser(tmp_path):
    chromium, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += [
        "disable-component-update",
        "disable-sync",
        "enable-unsafe-swiftshader",  # WebGL without a GPU
        f"user-data-dir={tmp_path / 'profile'}",
        "window-size=900,700",
    ]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_follows_the_pointer_as_the_renderer_would(browser):
    from selenium.webdriver import ActionChains, Keys
    from selenium.webdriver.support.wait import WebDriverWait

    image, near = box_scene(240, 320)
    slope = np.linspace(0, 0.6, 240, dtype=np.float32)[:, None]
    photo = project.load("view_synthesis").predict(image, disparity=np.maximum(near, slope))[0]
    write(photo, "photo.html", strength=2, focus=0.2)
    browser.get(Path("photo.html").absolute().as_uri())
    canvas = browser.find_element("tag name", "canvas")
    WebDriverWait(browser, 60).until(lambda _: canvas.get_attribute("aria-busy") == "false")

    def picture():
        script = "requestAnimationFrame(() => arguments[1](arguments[0].toDataURL()))"
        data = base64.b64decode(browser.execute_async_script(script, canvas).partition(",")[2])
        return np.array(Image.open(io.BytesIO(data)).convert("RGB"))

    def rendered(x, y):
        """The cameras are linear in the pointer's place."""
        shares = torch.tensor([0, (1 - x) * (1 - y), (1 + x) * (1 - y), (1 - x) * (1 + y), (1 + x) * (1 + y)]) / 4
        cameras = (torch.tensordot(shares, part, 1)[None] for part in pointer_cameras(photo, 2, 0.2, None))
        return next(photo.views(Cameras(*cameras)))

    still = picture()
    assert decibels(still, rendered(0, 0)) > 33
    for x, y in ((0.95, 0), (-0.6, 0.9), (0.3, -0.7)):
        offset = round(x * canvas.size["width"] / 2), round(y * canvas.size["height"] / 2)
        ActionChains(browser).move_to_element_with_offset(canvas, *offset).perform()
        seen, wanted = picture(), rendered(x, y)
        print(
            f"\nPointer at {x}, {y}: {decibels(seen, wanted):.1f} dB to the view, {decibels(seen, still):.1f} to rest"
        )
        assert decibels(seen, wanted) > 32 and decibels(seen, still) < 22
        assert np.abs(red_centre(seen) - red_centre(wanted)).max() < 0.6
    ActionChains(browser).send_keys(Keys.ARROW_LEFT).perform()
    assert red_centre(picture())[0] > red_centre(seen)[0] + 3
    # Reading the canvas back, as this test does, draws a note on performance.
    assert [entry for entry in browser.get_log("browser") if "ReadPixels" not in entry["message"]] == []
