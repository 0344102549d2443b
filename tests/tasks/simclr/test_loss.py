import pytest
import torch

from project.data.decode import read_image
from project.data.windows import centre_view
from project.tasks.simclr.loss import nt_xent, unit
from project.tasks.simclr.metrics import Neighbours, held_out_loss, spread
from project.tasks.simclr.network import projection_head
from tests.support import reference

CASES = reference("simclr_imagenet")["cases"]


def cases(kind):
    return pytest.mark.parametrize("case", [case for case in CASES if case["kind"] == kind], ids=lambda c: c["id"])


def double(values):
    return torch.tensor(values, dtype=torch.float64)


@cases("nt_xent")
def test_nt_xent_reference(case):
    raw = double(case["z1"] + case["z2"]).requires_grad_()
    loss = nt_xent(unit(raw), unit(raw), 0, case["temperature"])
    loss.backward()
    torch.testing.assert_close(loss, double(case["loss"]), rtol=1e-7, atol=1e-9)
    torch.testing.assert_close(raw.grad, double(case["grad_z1"] + case["grad_z2"]), rtol=1e-7, atol=1e-9)
    with torch.autocast("cpu"):
        low = nt_xent(unit(raw.bfloat16()), unit(raw.bfloat16()), 0, case["temperature"])
    assert low.dtype == torch.float32 and low.item() == pytest.approx(case["loss"], rel=0.05, abs=0.01)


@cases("nt_xent_sharded")
def test_local_and_gathered_negatives(case):
    shards = [
        unit(torch.cat(pair)) for pair in zip(double(case["z1"]).chunk(2), double(case["z2"]).chunk(2), strict=True)
    ]
    local = [nt_xent(shard, shard, 0, case["temperature"]) for shard in shards]
    gathered = [nt_xent(shard, torch.cat(shards), 6 * rank, case["temperature"]) for rank, shard in enumerate(shards)]
    assert sum(local).item() / 2 == pytest.approx(case["local_loss"], rel=1e-7)
    assert sum(gathered).item() / 2 == pytest.approx(case["global_loss"], rel=1e-7)
    pairs = torch.stack([double(case["z1"]), double(case["z2"])], 1)
    assert held_out_loss(pairs, 6, case["temperature"]) == pytest.approx(case["global_loss"], rel=1e-7)


@cases("knn")
@pytest.mark.parametrize("chunk", [3, 16])
def test_knn_reference(case, chunk):
    bank, labels = double(case["bank"]), torch.tensor(case["bank_labels"])
    for result in case["results"]:
        neighbours = Neighbours(double(case["queries"]), result["k"])
        for part in zip(bank.split(chunk), labels.split(chunk), strict=True):
            neighbours.add(*part)
        assert neighbours.vote(result["temperature"]).tolist() == result["top1"]


@cases("parameter_counts")
def test_heads(case):
    for name, features, norm in [
        ("simclr_head_1000_2048_128", 1000, False),
        ("lightly_head_2048_2048_128", 2048, True),
    ]:
        assert sum(p.numel() for p in projection_head(features, 2048, 128, norm).parameters()) == case["counts"][name]


@cases("eval_transform")
def test_the_originals_plain_view(case, real_data):
    image = read_image(real_data / "classification/imagenet_sample" / case["file"], exif=False)
    view = centre_view(image, 480, frame=(480, 640)) / 127.5 - 1
    assert view.mean((0, 1)) == pytest.approx(case["simclr"]["channel_mean"], abs=0.01)
    assert view[:240, :240].mean((0, 1)) == pytest.approx(case["simclr"]["top_left_quadrant_mean"], abs=0.01)


def test_spread():
    assert spread(torch.ones(5, 8)) < 1e-6
    assert spread(torch.cat([torch.eye(4), -torch.eye(4)])) == pytest.approx(1)
