import itertools

import numpy as np
import pytest
import torch
from torch import nn

from project.engine.backbones import Normalise
from project.errors import UserError
from project.tasks.grounding import Grounding
from project.tasks.grounding.network.anchors import PUBLISHED, Anchors
from project.tasks.grounding.network.context import POOLS, create_context, pool
from project.tasks.grounding.network.darknet import YOLOv3
from project.tasks.grounding.network.lbyl import LBYLNet, coordinates, instance_norm
from project.tasks.grounding.network.text import BiLSTM, Transformer, describe_transformer
from project.tasks.grounding.words import PADDING, SPECIAL, Tokeniser
from tests.tasks.grounding.formulas import as_maps, case, check_summary, close, filled, wave

CONTEXTS = ["P1", "P2", "P2x", "P4", "P4x", "P8", "Dilated", "Nonlocal"]


def count(*modules):
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def full_size(context="p4"):
    with torch.device("meta"):
        text = BiLSTM(12107, 512, 512, 512)
        return LBYLNet(Normalise(), YOLOv3(), text, Anchors(PUBLISHED["coco"], 64), 256, context)


def small(backbone, size=64, **settings):
    facts = {
        "bgr": False,
        "image_size": size,
        "anchors": PUBLISHED["coco"],
        "text": {"name": "lstm", "vocabulary": SPECIAL},
    }
    return Grounding(backbone, width=8, text_width=4, **settings).create(facts).net


@pytest.mark.parametrize("name", ["TL", "TR", "BL", "BR", *(f"O{number}" for number in range(1, 9))])
def test_pools_and_their_gradients_match_the_original_kernels(name):
    given, expected, _ = case("landmark_pools")
    maps = torch.tensor([[given["x"]]], dtype=torch.float32, requires_grad=True)
    pooled = pool(maps, name)
    pooled.backward(torch.tensor([[given["upstream"]]], dtype=torch.float32))
    assert pooled[0, 0].tolist() == expected[name]["y"]
    assert maps.grad[0, 0].tolist() == expected[name]["grad"]


@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 9), (7, 3), (16, 16), (17, 5)])
def test_pools_follow_their_recurrence_on_any_map(height, width):
    maps = torch.randn(1, 1, height, width, generator=torch.Generator().manual_seed(height))
    for name, steps in POOLS.items():
        slow, before = maps[0, 0].numpy().copy(), None
        while not np.array_equal(slow, before):
            before = slow.copy()
            for row, column, (down, right) in itertools.product(range(height), range(width), steps):
                if 0 <= row + down < height and 0 <= column + right < width:
                    slow[row, column] = max(slow[row, column], slow[row + down, column + right])
        assert np.array_equal(pool(maps, name)[0, 0], slow), name


@pytest.mark.parametrize("name", CONTEXTS)
def test_context_modules_match_the_original(name):
    _, expected, tolerance = case("context_modules")
    module = filled(create_context(name.lower(), 4, 3))
    if name == "Nonlocal":
        module.branches.weight.copy_(torch.cat([wave((4, 4, 3, 3), 1 / 3, 0.37, 0.3 + i) for i in (1, 2, 3)]))
        module.branches.bias.copy_(wave((4,), 0.1, 0.91, 0.3).repeat(3))
    elif name not in ("P1", "Dilated"):
        kernels = [wave((3, 4, 3, 3), 1 / 3, 0.37, 1.3 + i) for i in range(len(module.pools))]
        module.branches[0].weight.copy_(torch.cat(kernels))
    close(module(wave((1, 4, 4, 5), 1, 0.53, 0.3))[0], expected[name], tolerance)
    with torch.device("meta"):
        assert count(create_context(name.lower(), 256, 128)) == case("parameters")[1]["context"][name]


def test_parameter_counts_are_the_originals_without_the_unused_layers():
    expected, net = case("parameters")[1], full_size()
    assert count(net.backbone.stem, net.backbone.stages) == expected["darknet53"]
    assert count(net.backbone) == expected["yolov3_all"] - expected["yolov3_unused"]
    parts = {
        "lstm_encoder": [net.text],
        "visual_projections": [net.fusion.projections],
        "text_mlp": [net.mapping],
        "film": [net.fusion.scales, net.fusion.shifts],
        "fusion_convs": [net.fusion.joins],
        "refine": [net.fusion.refine],
        "context_P4_128": [net.fusion.context],
        "heads": [net.heads],
    }
    assert {name: count(*modules) for name, modules in parts.items()} == {name: expected[name] for name in parts}
    assert count(net) == expected["total_original"] - expected["yolov3_unused"]
    assert count(full_size(None)) == 75_586_826 - expected["yolov3_unused"]


def test_coordinates_match_the_original():
    _, expected, tolerance = case("coord_2x2")
    close(coordinates(torch.zeros(1, 1, 2, 2))[0], expected["map"], tolerance)


def test_instance_norm_is_pytorchs():
    maps = 3 + torch.randn(2, 5, 4, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(instance_norm(maps), nn.functional.instance_norm(maps))


def test_trunk_matches_the_original():
    _, expected, tolerance = case("trunk")
    levels = filled(YOLOv3())(wave((1, 3, 64, 64), 1, 0.11, 0.3))
    for level, summary in zip(levels[::-1], expected["levels"], strict=True):
        check_summary(level, summary, tolerance * summary["std"])


def test_fusion_and_heads_match_the_original():
    _, expected, tolerance = case("fusion_to_heads")
    trunk = YOLOv3(4, [0] * 5)
    trunk.channels = [256, 512, 1024]
    net = filled(LBYLNet(Normalise(), trunk, BiLSTM(4, 2, 2, 512), Anchors(PUBLISHED["coco"], 64), 256, "p4"))
    net.fusion.context.branches[0].weight.copy_(filled(nn.Conv2d(256, 128, 3)).weight.repeat(4, 1, 1, 1))
    for level in range(3):
        net.fusion.scales[level].weight.copy_(wave((264, 256), 1, 0.37, 0.3 + level))
        net.fusion.shifts[level].weight.copy_(wave((264, 256), 1, 0.37, 3.3 + level))
    levels = [wave((2, 1024 >> level, 2 << level, 2 << level), 1, 0.29, 0.3 + level) for level in range(3)]
    outputs = net.score_candidates(net.fusion.project(levels), wave((2, 1024), 1, 0.47, 0.3))
    for level, summary in zip(as_maps(outputs, 64), expected["levels"], strict=True):
        check_summary(level, summary, tolerance)


def test_lstm_matches_the_original_packed_one():
    given, expected, tolerance = case("lstm_encoder")
    encoder = filled(BiLSTM(12, 4, 5, 3))
    encoder.embedding.weight.copy_(wave((12, 4), 1, 0.61, 0.3))
    for number, parameter in enumerate([*encoder.forwards.parameters(), *encoder.backwards.parameters()]):
        parameter.copy_(wave(parameter.shape, 0.5, 0.43, 0.3 + number))
    tokens = torch.tensor(given["ids"])
    close(encoder(tokens.where(tokens > 0, PADDING)), expected["sentence"], tolerance)


@pytest.mark.slow
def test_pretrained_bert_matches_the_original():
    given, expected, tolerance = case("bert_sentence")
    text = describe_transformer("google-bert/bert-base-uncased")
    tokeniser = Tokeniser(text)
    assert list(map(tokeniser.ids, given["phrases"])) == expected["ids"]
    sentences = Transformer(text, pretrained=True).eval()(tokeniser(given["phrases"], few_lengths=True))
    close(sentences[:, :8], expected["first8"], tolerance)
    close(sentences.norm(dim=1), expected["l2_norm"], tolerance)


@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "mpnet", "gpt2", "t5", "bart", "clip_text_model"])
def test_hugging_face_encoders_ignore_padding_and_use_every_parameter(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes).to_dict()
    encoder = Transformer({"config": config}, pretrained=False).eval()
    together = encoder(torch.tensor([[3, 4, 5, 6], [7, 8, PADDING, PADDING]]))
    torch.testing.assert_close(together[1:], encoder(torch.tensor([[7, 8]])))
    together.sum().backward()
    assert [name for name, parameter in encoder.named_parameters() if parameter.grad is None] == []


@pytest.mark.parametrize(
    ("backbone", "arguments"),
    [
        ("yolov3", {"width": 2, "blocks": [1, 1, 1, 1, 1]}),
        ("test_efficientnet", {}),
        ("test_convnext", {}),
        ("test_vit", {}),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 6, "depths": [1, 1, 1, 1], "num_heads": [1, 1, 1, 1]}),
    ],
)
def test_any_trunk_gives_three_levels_and_uses_every_parameter(backbone, arguments):
    net = small(backbone, 96, backbone_args=arguments)
    outputs = net.score_candidates(
        net.encode_image(torch.rand(2, 3, 96, 96)), net.text(torch.tensor([[3, 2], [2, PADDING]]))
    )
    assert outputs.shape == (2, 3 * (3**2 + 6**2 + 12**2), 5)
    outputs.sum().backward()
    assert [name for name, parameter in net.named_parameters() if parameter.grad is None] == []


def test_a_trunks_unknown_argument_is_refused():
    with pytest.raises(UserError, match=r"model\.backbone=yolov3 .*'depth'"):
        small("yolov3", backbone_args={"depth": 3})
