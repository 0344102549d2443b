"""The GPU's routes, run on the CPU with torchvision's other decoder and, where there is one, on the GPU."""

import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from project.data import windows
from project.data.formats import gpu_jpeg
from project.data.loader import Loader
from project.data.samples import Request, Samples
from project.data.scan import scan
from project.data.store.pack import Pack
from project.data.store.packing import Source
from project.data.transforms import crops
from project.data.transforms.crops import Crops
from tests.support import forget_compiled, photo, write_photos

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Cropped(Samples):
    threaded = True

    def __init__(self, pack, share, size=40):
        self.crops, self.size, self.on_host = Crops(pack, share), size, []

    def __len__(self):
        return len(self.crops.pack)

    def load(self, request):
        rows = np.tile(request.indices, 2)
        draws = np.random.default_rng(0).random((len(rows), windows.RANDOM_DRAWS))
        chosen = windows.random_windows(*self.crops.pack.sizes(rows), self.size, draws)
        return {"crops": self.crops.load(rows, chosen, self.size, request)}

    def finish(self, batch, request):
        self.on_host.append(len(batch["crops"]["views"]))
        return {"views": Crops.finish(batch["crops"], request)}


@pytest.fixture(autouse=True)
def _new_decoder(monkeypatch):
    monkeypatch.setattr(gpu_jpeg, "DECODER", gpu_jpeg.Decoder())


def use_device_route(monkeypatch):
    monkeypatch.setattr(crops, "device_memory", lambda device: 10**10)


@pytest.fixture
def root(tmp_path):
    write_photos("root", 8, 80, 100)
    write_photos("root", 2, 400, 300, name="large{}.jpg")
    write_photos("root", 1, 80, 80, name="other.png")
    Image.fromarray(photo(90, 70)).convert("L").save("root/grey.jpg")
    Image.fromarray(photo(90, 70)).convert("CMYK").save("root/cmyk.jpg")
    return tmp_path / "root"


@pytest.fixture
def tap_groups(monkeypatch):
    """The filter length of each call of the crop kernel."""
    calls, compiled = [], crops.compiled

    def recording(function, enabled):
        def kernel(buffer, table, pixels, taps):
            calls.append(taps)
            assert set(2 * np.ceil(windows.shrinkage(table.cpu().numpy()))) == {taps}
            return compiled(function, enabled)(buffer, table, pixels, taps)

        return kernel

    monkeypatch.setattr(crops, "compiled", recording)
    return calls


def views(root, memory=0, share=1.0, device="cpu", compiled=False, size=40):
    samples = Cropped(Pack.of(scan(root), memory=memory), share, size)
    request = Request(np.arange(len(samples)), threads=2, device=torch.device(device), compiled=compiled)
    (batch,) = Loader(samples, lambda: [request], 1, workers=2)
    return batch["views"].cpu().int(), samples.on_host[0]


@pytest.mark.parametrize(("memory", "share"), [(0, 1.0), (0, 0.5), (1e9, 1.0)])
@pytest.mark.slow
def test_device_routes_give_the_hosts_views(root, monkeypatch, traced, tap_groups, memory, share):
    expected, everything = views(root)
    use_device_route(monkeypatch)
    found, on_host = views(root, memory, share, compiled=True)
    assert 0 < on_host < everything - 6
    assert len(traced) == len(set(tap_groups)) == len(tap_groups) > 1
    assert (found - expected).abs().max() <= 2


def test_image_that_the_gpu_decoder_refuses_is_decoded_on_the_cpu(root, monkeypatch, traced, messages):
    expected, _ = views(root)
    refused, decode, calls = Path("root/003.jpg").read_bytes(), gpu_jpeg.decode_batch, []

    def fussy(files, device):
        calls.append(len(files))
        if any(bytes(file.numpy()) == refused for file in files):
            raise RuntimeError("nvjpegDecodeBatched failed")
        return decode(files, device)

    use_device_route(monkeypatch)
    monkeypatch.setattr(gpu_jpeg, "decode_batch", fussy)
    assert (views(root, compiled=True)[0] - expected).abs().max() <= 2
    assert 1 in calls
    assert gpu_jpeg.DECODER.enabled and not any("decoder" in line for line in messages)


@pytest.mark.parametrize("error", [RuntimeError, ImportError])
def test_decoder_that_always_fails_warns_once_and_is_switched_off(root, monkeypatch, traced, messages, error):
    expected, calls = views(root)[0], []

    def broken(files, device):
        calls.append(len(files))
        raise error("no nvJPEG")

    use_device_route(monkeypatch)
    monkeypatch.setattr(gpu_jpeg, "decode_batch", broken)
    first, *later = (views(root, compiled=True)[0] for _ in range(3))
    assert (first - expected).abs().max() <= 2
    assert all(torch.equal(first, again) for again in later)
    assert len(calls) == 2  # the first batch, and a file that is known to be good
    assert sum("no nvJPEG" in line for line in messages) == 1


def test_running_out_of_memory_is_not_blamed_on_the_decoder(root, monkeypatch):
    def full(files, device):
        raise torch.OutOfMemoryError

    use_device_route(monkeypatch)
    monkeypatch.setattr(gpu_jpeg, "decode_batch", full)
    with pytest.raises(torch.OutOfMemoryError):
        views(root, compiled=True)
    assert gpu_jpeg.DECODER.enabled


def test_many_crop_sizes_share_a_graph_for_each_filter_length(root, monkeypatch, traced, tap_groups):
    sizes = range(24, 120, 8)
    expected = [views(root, size=size)[0] for size in sizes]
    use_device_route(monkeypatch)
    for size, plain in zip(sizes, expected, strict=True):
        with torch.inference_mode(size % 16 == 0):
            found, on_host = views(root, compiled=True, size=size)
        assert on_host < len(found) and (found - plain).abs().max() <= 2
    assert len(traced) == 3 and set(tap_groups) == {2, 4, 6}


@pytest.mark.parametrize("in_place", [False, True])
def test_encoded_tensors_hold_the_files(root, in_place):
    source = Source.of_files(scan(root))
    source.packed = in_place
    pack, rows = Pack.of(source), np.array([0, 1, 4, 12])
    found = [bytes(file.numpy()) for file in pack.encoded_tensors(rows, 2)]
    assert found == [Path(pack.path(row)).read_bytes() for row in rows]


def test_device_route_makes_no_calls_for_each_image(tmp_path, monkeypatch):
    write_photos("root", 64, 64, 64)
    pack, image = Pack.of(scan(tmp_path / "root")), torch.zeros(3, 64, 64, dtype=torch.uint8)
    use_device_route(monkeypatch)
    monkeypatch.setattr(gpu_jpeg, "decode_batch", lambda files, device: [image] * len(files))

    def calls(count):
        request, events = Request(np.arange(count)), []
        loader = Loader(Cropped(pack, 1.0, size=64), lambda: [request], 1, workers=0)
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            list(loader)
        finally:
            sys.setprofile(None)
        assert loader.samples.on_host == [0]
        return len(events)

    calls(4)  # imports and caches
    assert calls(64) <= calls(4)


def test_gpu_decoding_overlaps_the_cpu_threads_of_the_next_batch(tmp_path, monkeypatch, traced):
    write_photos("root", 16, 80, 100)
    pack, decode, cut_later = Pack.of(scan(tmp_path / "root")), gpu_jpeg.decode_batch, threading.Event()
    image, overlapped = pack.image, []

    def on_cpu(row):
        if row >= 8:
            cut_later.set()
        return image(row)

    def on_gpu(files, device):
        overlapped.append(cut_later.wait(20))
        return decode(files, device)

    use_device_route(monkeypatch)
    monkeypatch.setattr(pack, "image", on_cpu)
    monkeypatch.setattr(gpu_jpeg, "decode_batch", on_gpu)
    requests = [Request(indices, threads=2, compiled=True) for indices in np.arange(16).reshape(2, 8)]
    ahead, in_turn = (list(Loader(Cropped(pack, 0.5), lambda: requests, 2, workers)) for workers in (2, 0))
    assert overlapped == [True] * 4
    assert all(torch.equal(a["views"], b["views"]) for a, b in zip(ahead, in_turn, strict=True))


@pytest.mark.parametrize("orientation", [1, 6])
def test_large_photos_are_decoded_smaller_only_for_training(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for number, side in enumerate([301, 603, 1207]):
        Image.fromarray(photo(side, side + 99, number)).save(f"{number}.jpg", quality=95, exif=exif)
    samples = Cropped(Pack.of(scan(tmp_path)), 0)
    plain, fast = (samples.load(Request(np.arange(3), epoch=epoch))["crops"]["views"].int() for epoch in (-1, 0))
    assert 0 < (fast - plain).abs().float().mean() < 1.5 and (fast - plain).abs().max() < 12


@pytest.mark.slow
def test_generated_kernel_serves_any_batch(root, monkeypatch, messages):
    expected, expected_smaller = views(root)[0], views(root, size=36)[0]
    use_device_route(monkeypatch)
    assert (views(root, compiled=True)[0] - expected).abs().max() <= 2
    with torch.compiler.set_stance("fail_on_recompile"):
        assert (views(root, share=0.8, compiled=True)[0] - expected).abs().max() <= 2
        smaller = views(root, compiled=True, size=36)[0]
    assert (smaller - expected_smaller).abs().max() <= 2
    assert not any("Compilation failed" in line for line in messages)
    forget_compiled()


@pytest.mark.gpu
@cuda
@pytest.mark.parametrize("memory", [0, 1e9])
def test_gpu_and_cpu_agree_to_a_few_grey_levels(root, memory):
    found, on_host = views(root, memory, device="cuda:0", compiled=True)
    assert on_host < len(found) / 2
    assert (found - views(root)[0]).abs().float().mean() < 3


@pytest.mark.gpu
@cuda
def test_gpu_batches_loaded_ahead_equal_those_loaded_in_turn(root):
    samples, device = Cropped(Pack.of(scan(root)), 0.7), torch.device("cuda:0")
    orders = np.random.default_rng(0).integers(len(samples), size=(100, 32))
    requests = [Request(indices, threads=4, device=device, compiled=True) for indices in orders]
    expected = [batch["views"].cpu() for batch in Loader(samples, lambda: requests, 100, workers=0)]
    found = []
    for batch in Loader(samples, lambda: requests, 100, workers=4):
        torch.cuda._sleep(10**7)  # the device lags behind the host, as it does in training
        found.append(batch["views"].clone())
    assert all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True))
    assert gpu_jpeg.DECODER.enabled
