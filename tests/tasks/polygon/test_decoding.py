"""The GPU's way of decoding, run on the CPU: static shapes, graph capture and the background thread."""

import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.polygon import decode_plainly
from project.tasks.polygon import predict
from project.tasks.polygon.decoding import cuda_graphs
from project.tasks.polygon.decoding.cuda_graphs import GraphCache
from project.tasks.polygon.decoding.decode import decode
from project.tasks.polygon.decoding.greedy import greedy
from project.tasks.polygon.decoding.static_greedy import StaticGreedy
from tests import support
from tests.tasks.polygon.maps import assert_same_tiles, small_model, varied_network


class Recording(TorchDispatchMode):
    """The operators that run, with their arguments and results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs, result))
        return result


def test_static_shapes_give_the_tokens_of_uncached_decoding():
    net, images = varied_network(slots=70, count=40)
    search, expected = StaticGreedy(net), decode_plainly(net, images)
    for part in (slice(3), slice(40), slice(20, 37)):  # the buffers grow, and are then reused
        assert_same_tiles(decode(net, images[part], search), expected[part])


def test_a_batch_of_nans_does_not_reach_the_next():
    net, images = varied_network(slots=20, count=8)
    search = StaticGreedy(net)
    decode(net, images * torch.nan, search)
    assert_same_tiles(decode(net, images, search), decode(net, images))


def test_steps_with_one_key_differ_only_in_the_buffers_values(monkeypatch):
    """A CUDA graph repeats the same operators, shapes and scalars, and cannot read a value back."""
    net, images = varied_network(slots=70, count=40)
    programs = {}

    def run(self, key, step):
        with Recording() as recording:
            step()
        program = tree_map_only(torch.Tensor, lambda t: (t.shape, t.stride(), t.storage_offset()), recording.calls)
        assert programs.setdefault(key, program) == program

    monkeypatch.setattr(GraphCache, "run", run)
    decode(net, images, StaticGreedy(net))
    assert {rows for rows, _ in programs} >= {64, 16} and {length for _, length in programs} == {128, 140}
    operators = {call[0].overloadpacket.__name__ for program in programs.values() for call in program}
    assert "index_copy_" in operators and not operators & {"_local_scalar_dense", "nonzero", "lift_fresh"}


def test_any_batch_size_gives_few_attention_shapes_and_no_cudnn(monkeypatch):
    net, images = varied_network(slots=70, count=40)
    search, shapes, attention = StaticGreedy(net), set(), F.scaled_dot_product_attention

    def spy(queries, keys, *args):
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        shapes.add((len(queries), queries.shape[2], keys.shape[2]))
        return attention(queries, keys, *args)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    net.backbone.register_forward_hook(lambda _, inputs, __: shapes.add((len(inputs[0]),)))
    for count in (1, 2, 7, 16, 17, 23, 33, 40):
        decode(net, images[:count], search)
    passes = [(), (1, 128), (1, 140), (1, 16), (141, 141), (141, 16)]  # the encoder, the steps, the link scores
    assert shapes and shapes <= {(rows, *lengths) for rows in (16, 32, 64) for lengths in passes}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_the_host_waits_once_in_sixteen_steps():
    net = small_model(slots=24).net.eval().requires_grad_(False)
    net.decoder.output.bias[net.vocabulary.eos] = -99
    memory = net.encode(torch.rand(3, 3, 32, 32))
    with Recording() as recording:
        StaticGreedy(net)(memory)
    names = [call[0].overloadpacket.__name__ for call in recording.calls]
    assert (names.count("nonzero"), names.count("_local_scalar_dense")) == (3, 0)


def test_static_shapes_work_under_autocast():
    net, images = varied_network(slots=20, count=8)
    search = StaticGreedy(net)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        tiles = decode(net, images, search)
    assert search.cache.dtype == torch.bfloat16 and all(np.isfinite(tile.links).all() for tile in tiles)


@pytest.fixture
def fake_cuda(monkeypatch):
    """Stand-ins for CUDA's streams and graphs, which list what is asked of them."""
    cuda = SimpleNamespace(events=[], failing=False)

    class Graph:
        def capture_begin(self, **options):
            cuda.events.append("begin")

        def capture_end(self):
            cuda.events.append("end")
            if cuda.failing:
                raise RuntimeError("operation not permitted when stream is capturing\nand advice")

        def replay(self):
            cuda.events.append("replay")

    stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=lambda: None)
    monkeypatch.setattr(GraphCache, "capture_failed", False)
    monkeypatch.setattr(cuda_graphs, "_capture_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: (0, 1))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *_: cuda.events.append("release"), raising=False)
    cuda.step = lambda: cuda.events.append("step" if torch.is_autocast_cache_enabled() else "uncached step")
    return cuda


def test_each_key_is_run_and_captured_once_and_then_replayed(fake_cuda):
    graphs, first = GraphCache(torch.device("cuda", 0)), ["uncached step", "begin", "uncached step", "end"]
    for key in "aaba":
        graphs.run(key, fake_cuda.step)
    assert fake_cuda.events == [*first, "replay", *first, "replay"] and torch.is_autocast_cache_enabled()


def test_a_failed_capture_warns_once_and_decoding_goes_on(fake_cuda, messages):
    fake_cuda.failing = True
    for key in "aab":
        GraphCache(torch.device("cuda", 0)).run(key, fake_cuda.step)
    assert fake_cuda.events[4:] == ["release", "begin", "end", "step", "step"]
    (message,) = messages
    assert "capture failed (operation not permitted when stream is capturing)" in message


@pytest.fixture
def model():
    torch.manual_seed(0)
    model = small_model(slots=12, min_area=0)
    model.net.decoder.positions.data *= 50
    model.net.decoder.output.bias.data[model.net.vocabulary.eos] = -99
    return model


def test_the_background_thread_changes_no_result(model, monkeypatch):
    photos = [support.photo(100, 120), support.photo(40, 70)]
    expected = model.predict(photos, batch_size=3)
    monkeypatch.setattr(predict, "decodes_in_background", lambda device: True)
    for ours, theirs in zip(model.predict(photos, batch_size=3), expected, strict=True):
        assert len(theirs.shapes) and list(ours.shapes) == list(theirs.shapes)
        assert ours.confidence.tolist() == theirs.confidence.tolist()


def test_a_batch_is_decoded_while_earlier_ones_are_assembled_and_ends_before_an_error_is_raised(model, monkeypatch):
    batches, decoding, assembling = [], threading.Event(), threading.Event()
    monkeypatch.setattr(predict, "decodes_in_background", lambda device: True)
    monkeypatch.setattr(predict, "stream_map", lambda function, items, chunk: map(function, items))

    def waiting_decode(net, images, search):
        if batches:
            decoding.set()
        overlapped = bool(batches) and assembling.wait(60)
        tiles = decode(net, images, search)
        batches.append((overlapped, net.training, torch.is_grad_enabled()))
        return tiles

    def assemble(*_):
        assert decoding.wait(60)
        assembling.set()
        raise OSError("the disk is full")

    monkeypatch.setattr(predict, "decode", waiting_decode)
    monkeypatch.setattr(predict.ScenePredictor, "_assemble", assemble)
    with pytest.raises(OSError, match="disk is full"):
        model.train().predict(support.photo(100, 120), batch_size=3)
    assert batches == [(False, False, False), (True, False, False)]


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.gpu
@needs_gpu
def test_replayed_graphs_give_the_tokens_of_the_growing_cache(messages):
    net, images = varied_network(slots=70, count=40)
    search, memory = StaticGreedy(net.cuda()), net.encode(images.cuda())
    for part in (memory, memory[20:37], memory):
        torch.testing.assert_close(search(part), greedy(net, part), atol=1e-4, rtol=0)
    assert not messages and not GraphCache.capture_failed


@pytest.mark.gpu
@needs_gpu
def test_the_gpu_is_usable_after_a_failed_capture(monkeypatch, messages):
    monkeypatch.setattr(GraphCache, "capture_failed", False)
    count, seen = torch.zeros((), device="cuda"), []
    graphs = GraphCache(count.device)
    for _ in range(3):
        graphs.run("key", lambda: seen.append(count.add_(1).item()))  # a capture cannot read a value back
    assert seen == [1, 2, 3] and len(messages) == 1
    torch.cuda.empty_cache()
    assert F.dropout(torch.ones(1000, device="cuda")).unique().tolist() == [0, 2]
