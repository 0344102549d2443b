"""Files of the original programs."""

import json
import shutil

import numpy as np
import pytest
import torch

import project
from project.errors import UserError
from project.tasks.grounding.network.darknet import YOLOv3, load_darknet
from project.tasks.grounding.words import PADDING, SPECIAL
from tests import support
from tests.tasks.grounding.formulas import PUBLISHED, as_maps, check_summary, cycle, published_tensors
from tests.tasks.grounding.test_data import table, write_corpus


def check_published(model, network):
    given, expected = PUBLISHED[network]["input"], PUBLISHED[network]["expected"]
    net, found = model.net, {}
    stem_input = torch.from_numpy(np.resize(2 * cycle(given["image_c"]), (1, 3, 256, 256))).float()
    image = stem_input.flip(1) * net.normalise.std + net.normalise.mean
    tokens = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, given["token_ids"])), True, PADDING)
    net.backbone.register_forward_hook(
        lambda _, __, maps: found.update({f"trunk_level{n}": maps[2 - n] for n in range(3)})
    )
    net.fusion.context.register_forward_hook(lambda _, __, maps: found.update(context=maps))
    with model.predicting():
        found["text"] = net.text(tokens)
        outputs = net.score_candidates([maps[[0, 0]] for maps in net.encode_image(image)], found["text"])
    found |= {f"head_level{level}": maps for level, maps in enumerate(as_maps(outputs, 256))}
    for name, digest in expected.items():
        check_summary(found[name], digest, digest["tolerance"])


def test_a_published_lstm_checkpoint_gives_the_originals_outputs(tmp_path):
    tensors = {f"module.{name}": tensor for name, tensor in published_tensors("lstm").items()}
    torch.save({"params": tensors, "optimizer": {"state": {}}}, "lbyl.pkl", _use_new_zipfile_serialization=False)
    write_corpus("corpus.pth", [*SPECIAL, *(f"word{number}" for number in range(12103))])
    command = "lbyl.pkl", "--task", "grounding", "--output", "model.ckpt"
    support.run("convert", *command).refused("--vocabulary", "corpus.pth")
    support.run("convert", *command, "--vocabulary", "corpus.pth").succeeded()
    check_published(project.load("model.ckpt"), "lstm")
    root = table(tmp_path / "table")
    support.run("evaluate", "checkpoint=model.ckpt", f"data.root={root}", "run.dir=run").succeeded()
    assert "val/pr50" in support.metrics("run")


@pytest.mark.slow
def test_a_published_bert_checkpoint_gives_the_originals_outputs(tiny_bert):
    shutil.copytree(tiny_bert, "bert")
    with open("bert/config.json", "w") as file:
        json.dump({"model_type": "bert"}, file)  # the defaults are bert-base's
    torch.save({f"module.{name}": tensor for name, tensor in published_tensors("bert").items()}, "lbyl.pkl")
    support.run("convert", "lbyl.pkl", "--task", "grounding", "--vocabulary", "bert", "-o", "model.ckpt").succeeded()
    check_published(project.load("model.ckpt"), "bert")


def test_another_networks_file_is_refused():
    torch.save({"conv.weight": torch.zeros(1)}, "other.pkl")
    support.run("convert", "other.pkl", "--task", "grounding", "-o", "model.ckpt").refused("not a checkpoint of LBYL")


@pytest.mark.slow
def test_yolov3_weights_fill_the_trunk_and_the_original_recipe_trains(tmp_path):
    tensors = published_tensors("lstm")
    with open("yolov3.weights", "wb") as file:
        file.write(bytes(20))
        for number in range(106):
            norm, conv = (f"visu_encoder.module_list.{number}.{kind}_{number}" for kind in ("batch_norm", "conv"))
            names = [f"{norm}.{part}" for part in ("bias", "weight", "running_mean", "running_var")]
            for name in filter(tensors.__contains__, [*names, f"{conv}.bias", f"{conv}.weight"]):
                file.write(tensors[name].numpy().tobytes())
        assert file.tell() == 248_007_048
    recipe = "recipe=grounding/original", f"data.root={table(tmp_path / 'table')}"
    support.run("train", *recipe).refused("model.weights=yolov3.weights")
    settings = "model.weights=yolov3.weights", "data.image_size=64", "trainer.max_epochs=2", "run.dir=run"
    model, data, trainer = project.build(*recipe, *settings)
    given, expected = PUBLISHED["lstm"]["input"], PUBLISHED["lstm"]["expected"]
    with model.predicting():
        levels = model.net.backbone(torch.from_numpy(np.resize(2 * cycle(given["image_c"]), (1, 3, 256, 256))).float())
    for level, maps in enumerate(levels[::-1]):
        check_summary(maps, expected[f"trunk_level{level}"], expected[f"trunk_level{level}"]["tolerance"])
    trainer.fit(model, data)
    assert json.loads((tmp_path / "run/best.json").read_text())["step"] == trainer.global_step == 2
    assert len(project.load("run").facts["darknet_sha256"]) == 64


def test_a_weights_file_of_another_size_is_refused(tmp_path):
    (tmp_path / "tiny.weights").write_bytes(bytes(1000))
    with pytest.raises(UserError, match="has 1,000 bytes, and YOLOv3's weights have 248,007,048"), torch.device("meta"):
        load_darknet(YOLOv3(), tmp_path / "tiny.weights")
