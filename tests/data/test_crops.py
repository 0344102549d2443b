"""The GPU's routes, run on the CPU with torchvision's other decoder and, where there is one, on the GPU."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from project.data import crops, windows
from project.data.crops import Crops
from project.data.loader import Loader
from project.data.pack import Pack
from project.data.samples import Request, Samples
from project.data.scan import scan
from tests.support import forget_compiled, photo, write_photos

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Cropped(Samples):
    threaded = True

    def __init__(self, pack, share):
        self.crops, self.on_host = Crops(pack, share), []

    def __len__(self):
        return len(self.crops.pack)

    def load(self, request):
        rows = np.tile(request.indices, 2)
        draws = np.random.default_rng(0).random((len(rows), windows.RANDOM_DRAWS))
        staged = self.crops.load(rows, windows.random_windows(*self.crops.pack.sizes(rows), 40, draws), 40, request)
        self.on_host.append(len(staged["views"]))
        return staged

    def finish(self, batch, request):
        return {"views": Crops.finish(batch, request)}


@pytest.fixture
def root(tmp_path):
    write_photos("root", 8, 80, 100)
    write_photos("root", 2, 400, 300, name="large{}.jpg")
    write_photos("root", 1, 80, 80, name="other.png")
    Image.fromarray(photo(90, 70)).convert("L").save("root/grey.jpg")
    Image.fromarray(photo(90, 70)).convert("CMYK").save("root/cmyk.jpg")
    return tmp_path / "root"


def views(root, memory=0, share=1.0, device="cpu", compiled=False):
    samples = Cropped(Pack.of(scan(root), memory=memory), share)
    request = Request(np.arange(len(samples)), threads=2, device=torch.device(device), compiled=compiled)
    (batch,) = Loader(samples, lambda: [request], 1, workers=2)
    return batch["views"].cpu().int(), samples.on_host[0]


@pytest.mark.parametrize(("memory", "share"), [(0, 1.0), (0, 0.5), (1e9, 1.0)])
def test_device_routes_give_the_hosts_views(root, monkeypatch, traced, memory, share):
    expected, everything = views(root)
    monkeypatch.setattr(crops, "device_memory", lambda device: 10**10)
    found, on_host = views(root, memory, share, compiled=True)
    assert 0 < on_host < everything - 6 and len(traced) == 1
    assert (found - expected).abs().max() <= 2


def test_image_that_the_gpu_decoder_refuses_is_decoded_on_the_cpu(root, monkeypatch, traced):
    expected, _ = views(root)
    refused, decode, calls = Path("root/003.jpg").read_bytes(), crops.decode_jpegs, []

    def fussy(files, device):
        calls.append(len(files))
        if any(bytes(file.numpy()) == refused for file in files):
            raise RuntimeError("nvjpegDecodeBatched failed")
        return decode(files, device)

    monkeypatch.setattr(crops, "device_memory", lambda device: 10**10)
    monkeypatch.setattr(crops, "decode_jpegs", fussy)
    assert (views(root, compiled=True)[0] - expected).abs().max() <= 2
    assert 1 in calls


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_photos_are_decoded_smaller_only_for_training(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for number, side in enumerate([301, 603, 1207]):
        Image.fromarray(photo(side, side + 99, number)).save(f"{number}.jpg", quality=95, exif=exif)
    samples = Cropped(Pack.of(scan(tmp_path)), 0)
    plain, fast = (samples.load(Request(np.arange(3), epoch=epoch))["views"].int() for epoch in (-1, 0))
    assert 0 < (fast - plain).abs().float().mean() < 1.5 and (fast - plain).abs().max() < 12


@pytest.mark.slow
def test_generated_kernel_serves_any_batch(root, monkeypatch):
    expected, _ = views(root)
    monkeypatch.setattr(crops, "device_memory", lambda device: 10**10)
    assert (views(root, compiled=True)[0] - expected).abs().max() <= 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert (views(root, share=0.8, compiled=True)[0] - expected).abs().max() <= 2
    forget_compiled()


@cuda
@pytest.mark.parametrize("memory", [0, 1e9])
def test_gpu_and_cpu_agree_to_a_few_grey_levels(root, memory):
    found, on_host = views(root, memory, device="cuda:0", compiled=True)
    assert on_host < len(found) / 2
    assert (found - views(root)[0]).abs().float().mean() < 3
