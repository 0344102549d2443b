import math
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import project
from benchmarks.polygon import decode_plainly
from project.engine.batch_norm import synchronise_norms
from project.engine.checkpoint.weights import strip_prefix
from project.tasks.polygon import Polygon
from project.tasks.polygon.convert import from_original
from project.tasks.polygon.decoding.decode import Decoded, decode
from project.tasks.polygon.decoding.greedy import legal
from project.tasks.polygon.loss import link_loss, sinkhorn, token_loss
from project.tasks.polygon.network import ScoreNet
from project.tasks.polygon.tokens import Vocabulary
from tests import support
from tests.tasks.polygon.maps import cases, small_model

REFERENCE = support.reference("polygon")


def close(ours, theirs, tolerance):
    np.testing.assert_allclose(ours.detach(), theirs, atol=tolerance, rtol=0)


def formula(shape, c):
    k = np.arange(10007)
    values = 2 * ((31 * k * k + (17 + 2 * c) * k + 101 * c) % 10007) / 10007 - 1
    return torch.from_numpy(np.resize(values.astype(np.float32), shape))


def formula_tensor(name, shape):
    values = formula(shape, sum(name.encode()))
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    if name.endswith("running_var") or (name.endswith("weight") and len(shape) == 1):
        return 1 + 0.2 * values
    if name in ("decoder.embedding.weight", "decoder.decoder_pos_embed"):
        return values
    return values * (math.sqrt(3 / math.prod(shape[1:])) if name.endswith("weight") else 0.1)


def published_layout(slots):
    layout = REFERENCE["checkpoint_layout"]["N192"]["output"] | {"decoder.decoder_pos_embed": [1, 2 * slots + 1, 256]}
    for old, new, numbers in (
        ("blocks.0", "blocks.", range(12)),
        ("layers.0", "layers.", range(6)),
        ("net1", "net", [2]),
    ):
        layout |= {name.replace(old, f"{new}{n}"): shape for name, shape in layout.items() for n in numbers}
    return layout


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A file in the published layout, through `project.convert`."""
    folder = tmp_path_factory.mktemp("published")
    state = {f"module.{name}": formula_tensor(name, shape) for name, shape in published_layout(6).items()}
    torch.save({"state_dict": state, "epochs_run": 499}, folder / "epoch_499.pth")
    support.run("convert", folder / "epoch_499.pth", "--task", "polygon", "-o", folder / "model.ckpt").succeeded()
    return project.load(folder / "model.ckpt", "cpu").requires_grad_(False)


def test_the_whole_network_is_the_originals(converted):
    net, (forced, greedy) = converted.net, REFERENCE["full_model"].values()
    given, expected, tolerance = forced["input"], forced["output"], forced["abs_tol"]
    image, tokens = (formula((1, 3, 224, 224), given["c"]) + 1) / 2, torch.tensor([given["tokens"]])
    memory = net.encode(image)
    close((memory - net.positions)[0, 0, :6], expected["encoder_patch0_first6"], tolerance)
    close((memory - net.positions)[0, -1, -6:], expected["encoder_patch783_last6"], tolerance)
    logits, scores = net(image, tokens[:, :-1])
    close(logits[0, :, :4], expected["logits_first4_per_position"], tolerance)
    close(scores[0], expected["S"], tolerance)
    close(sinkhorn(scores, net.dustbin, 100)[0, :-1, :-1].softmax(1), expected["P"], tolerance)
    losses = converted.losses(
        {"image": image, "tokens": tokens, "successors": torch.tensor([given["target_successor"]])}
    )
    for ours, theirs in (("tokens", "cross_entropy"), ("links", "bce"), ("loss", "loss")):
        close(losses[ours], expected[theirs], tolerance)

    (tile,), expected = decode(net, image), greedy["output"]
    assert tile.tokens.tolist() == [*expected["tokens"][:-1], 225]  # the original's last is half a vertex
    np.testing.assert_allclose(tile.confidence, expected["confidences"][:-1], atol=tolerance)
    np.testing.assert_allclose(tile.links, expected["S"], atol=tolerance)
    totals = [np.array(expected["S"])[range(6), choice].sum() for choice in (tile.successors(), expected["successor"])]
    assert totals[0] == pytest.approx(totals[1], abs=tolerance)


@cases("parameters")
def test_parameter_counts(converted, given, expected, tolerance):
    def count(module):
        return sum(parameter.numel() for parameter in module.parameters())

    net, more = converted.net, 2 * (given["N"] - 6) * 256
    assert count(net.backbone) == expected["encoder"]
    assert count(net.decoder) + net.positions.numel() + more == expected["decoder"]
    assert count(net.decoder.layers[0]) == expected["decoder_layer"]
    assert count(net.successor) == count(net.predecessor) == expected["score_net_each"]
    assert count(net) + more == expected["total"]


@cases("channel_pool")
def test_channel_pooling(converted, given, expected, tolerance):
    pooled = formula((384,), given["c"]) @ converted.net.pool
    close(pooled[[0, 1, 2, 3, 4, 5, -2, -1]], expected["first"] + expected["last"], tolerance)


def test_converting_another_network_is_refused():
    torch.save({"state_dict": {"weight": torch.ones(2)}}, "other.pth")
    support.run("convert", "other.pth", "--task", "polygon", "-o", "model.ckpt").refused("other.pth", "Pix2Poly")


@cases("score_net")
def test_score_net_is_the_originals(given, expected, tolerance):
    shapes = strip_prefix(published_layout(4), "scorenet1.")
    tensors = from_original({f"scorenet1.{name}": formula_tensor(name, shape) for name, shape in shapes.items()})
    net = ScoreNet(256, [256, 128, 64])
    net.load_state_dict(strip_prefix(tensors, "successor."))
    states = formula((2, 9, 256), given["c"])
    slots = (states[:, 1::2] + states[:, 2::2]) / 2
    close(net.eval()(slots), expected["eval"], tolerance)
    close(net.train()(slots), expected["train"], tolerance)
    close(net.norms[0].running_mean[:4], expected["bn1_running_mean_first4"], tolerance)
    close(net.norms[0].running_var[:4], expected["bn1_running_var_first4"], tolerance)


def score_net_and_slots(widths):
    torch.manual_seed(0)
    return ScoreNet(6, widths).double(), torch.randn(4, 5, 6, dtype=torch.double, requires_grad=True)


def test_the_split_first_layer_has_the_gradients_of_the_plain_one():
    net, slots = score_net_and_slots([8, 4])
    pairs = torch.cat(torch.broadcast_tensors(slots[:, :, None], slots[:, None]), 3).flatten(0, 2)
    for layer, norm in zip(net.layers, net.norms, strict=False):
        pairs = norm(layer(pairs)).relu()

    def with_gradients(result):
        return result, *torch.autograd.grad(result.sin().sum(), [slots, *net.parameters()])

    torch.testing.assert_close(with_gradients(net.layers[-1](pairs).view(4, 5, 5)), with_gradients(net(slots)))


def test_the_first_layers_statistics_are_shared_between_devices():
    def rank():
        dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
        net, slots = score_net_and_slots([8])
        synchronise_norms(net)(slots.chunk(2)[dist.get_rank()]).sin().sum().backward()
        return slots.grad, net.norms[0].running_var

    first, second = support.Forked(rank, 2).wait()
    net, slots = score_net_and_slots([8])
    net(slots).sin().sum().backward()
    torch.testing.assert_close((first[0] + second[0], first[1]), (slots.grad, net.norms[0].running_var))


@cases("sinkhorn")
def test_sinkhorn_is_the_originals(given, expected, tolerance):
    scores = torch.tensor([given["S"]], dtype=torch.double, requires_grad=True)
    dustbin = torch.tensor(given["alpha"], dtype=torch.double, requires_grad=True)
    plan = sinkhorn(scores, dustbin, given["iterations"])
    loss = link_loss(plan, torch.tensor([given["target_successor"]]))
    loss.backward()
    ours = {"Z": plan[0], "P": plan[0, :-1, :-1].softmax(1), "bce": loss, "grad_S": scores.grad[0]}
    for name, value in (ours | {"grad_alpha": dustbin.grad}).items():
        close(value, expected[name], tolerance)


def log_domain(scores, dustbin, steps):
    count = scores.shape[1]
    costs = F.pad(scores - dustbin, (0, 1, 0, 1)) + dustbin
    marginal = (torch.tensor([1] * count + [count], dtype=scores.dtype) / (2 * count)).log()
    v = torch.zeros_like(costs[:, :1])
    for _ in range(steps):
        u = marginal[:, None] - (costs + v).logsumexp(2, keepdim=True)
        v = marginal - (costs + u).logsumexp(1, keepdim=True)
    return costs + u + v + math.log(2 * count)


@pytest.mark.parametrize("largest", [1, 10, 100])
@pytest.mark.parametrize("pattern", ["random", "one column", "permutation", "triangle"])
def test_fast_sinkhorn_in_float32_matches_the_log_domain_in_float64(largest, pattern):
    torch.manual_seed(0)
    count = 192 if largest == 100 else 24
    noise, eye = 2 * torch.rand(1, count, count) - 1, torch.eye(count)
    high = {"one column": eye[:1], "permutation": eye[torch.randperm(count)], "triangle": torch.ones_like(eye).triu()}
    scores = largest * (noise if pattern == "random" else 0.95 * (2 * high[pattern] - 1) + 0.05 * noise)
    successors, results = torch.randperm(count)[None], []
    for function, kind in ((sinkhorn, torch.float32), (log_domain, torch.float64)):
        inputs = scores.to(kind).clone().requires_grad_(), torch.tensor(1.0, dtype=kind, requires_grad=True)
        plan = function(*inputs, 100)
        gradients = torch.autograd.grad(plan[0, torch.arange(count), successors[0]].mean(), inputs)
        results.append([value.detach().double() for value in (plan, *gradients)])
        assert torch.autograd.grad(link_loss(function(*inputs, 7), successors), inputs)[0].isfinite().all()
    errors = [(ours - theirs).abs().max().item() for ours, theirs in zip(*results, strict=True)]
    print(f"largest errors of the plan and its two gradients: {errors}")
    assert errors[0] < 1e-3 and max(errors[1:]) < 1e-4


def test_losses_are_pytorchs_and_pass_on_a_divergence():
    torch.manual_seed(0)
    plan, successors = 3 * torch.randn(2, 7, 7), torch.stack([torch.randperm(6), torch.randperm(6)])
    plain = F.binary_cross_entropy(plan[:, :-1, :-1].softmax(2), F.one_hot(successors).float())
    torch.testing.assert_close(link_loss(plan, successors), plain)
    assert link_loss(plan * math.nan, successors).isnan()
    assert token_loss(torch.zeros(1, 3, 4), torch.tensor([[0, 1, 3]]), 3).item() == pytest.approx(math.log(4))


@cases("assignment")
def test_assignment(given, expected, tolerance):
    assert Decoded(None, None, np.array(given["S"])).successors().tolist() == expected["successor"]


@cases("schedule")
def test_schedule(given, expected, tolerance, monkeypatch):
    model = Polygon()
    monkeypatch.setattr(Polygon, "total_steps", given["total_steps"])
    rates = [model.optimizer_settings.lr * model.lr_factor(step) for step in given["t"]]
    np.testing.assert_allclose(rates, expected["lr"], atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_cached_decoding_gives_the_tokens_of_uncached_decoding(seed):
    torch.manual_seed(seed)
    net = small_model(slots=12).net.eval().requires_grad_(False)
    net.backbone[-2].weight *= 200  # so that the image matters,
    net.decoder.positions *= 50  # and the position,
    images = torch.rand(24, 3, 32, 32) * torch.rand(24, 3, 1, 1)
    net.decoder.output.bias[net.vocabulary.eos] -= 1
    for _ in range(100):  # and tiles end at many different steps
        tiles = decode(net, images)
        if len({len(net.vocabulary.vertices(tile.tokens)) for tile in tiles}) > 2:
            break
        net.decoder.output.bias[net.vocabulary.eos] += 0.05
    else:
        pytest.fail("all tiles end together")
    for ours, theirs in zip(tiles, decode_plainly(net, images), strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        np.testing.assert_allclose(ours.confidence, theirs.confidence, atol=1e-5)
        np.testing.assert_allclose(ours.links, theirs.links, atol=1e-5)


def test_illegal_tokens_are_never_chosen():
    logits = torch.tensor([[0.0, 1, 0, 9, 5, 9], [0, 0, 2, 9, 1, 9]])  # three coordinates, BOS, EOS, PAD
    assert [legal(logits, place, Vocabulary(8, 3, 4)).tolist() for place in (0, 1)] == [[4, 2], [1, 2]]


@pytest.mark.parametrize(
    ("backbone", "arguments"),
    [
        ("test_vit", {}),
        ("test_vit3", {}),
        ("test_convnext", {}),
        ("mobilenetv3_small_050", {}),
        ("resnet10t", {"output_stride": 8}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1], "num_heads": [1, 2]}),
    ],
)
def test_any_trunk_trains_all_that_it_should(backbone, arguments):
    model = small_model(64, backbone=backbone, backbone_args=arguments, sinkhorn_steps=2)
    batch = {
        "image": torch.rand(2, 3, 64, 64),
        "tokens": torch.ones(2, 18).long(),
        "successors": torch.ones(2, 8).long(),
    }
    model.losses(batch)["loss"].backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad == (p.grad is None)] == []
    assert next(model.net.backbone.parameters()).requires_grad


@pytest.mark.slow
def test_onnx_graphs_decode_as_the_network_does():
    import onnxruntime

    torch.manual_seed(0)
    model = small_model(slots=4)
    model.net.decoder.output.bias.data[model.net.vocabulary.eos] = -9
    model.save("model.ckpt")
    support.run("export", "model.ckpt", "-o", "model.onnx").succeeded()
    encoder, step, scores = (onnxruntime.InferenceSession(f"model{part}.onnx") for part in ("", "_step", "_scores"))
    for count in (1, 3):
        images = torch.rand(count, 3, 32, 32)
        with model.predicting():
            tiles, tokens = decode(model.net, images), [np.full(count, model.net.vocabulary.bos)]
        memory, image_cache = encoder.run(None, {"images": images.numpy()})
        cache = np.zeros((count, 2, 2, 2, 9, 8), np.float32)
        for place in range(8):
            inputs = {"token": tokens[-1], "position": np.full(count, place), "image_cache": image_cache}
            logits, cache = step.run(None, inputs | {"cache": cache})
            tokens.append(legal(torch.from_numpy(logits), place, model.net.vocabulary).numpy())
        assert np.stack(tokens, 1).tolist() == [tile.tokens[:-1].tolist() for tile in tiles]
        (links,) = scores.run(None, {"memory": memory, "tokens": np.stack(tokens, 1)})
        np.testing.assert_allclose(links, [tile.links for tile in tiles], atol=1e-5)
