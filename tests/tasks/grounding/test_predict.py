"""Predicting and exporting."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

import project
from project.tasks.grounding.drawing import GREEN, RED, outlined
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import PADDING
from tests import support
from tests.tasks.grounding.formulas import close
from tests.tasks.grounding.test_module import SHORT, lines

PHRASES = ["the red square", "the circle on the left", "the blue shape"]


def test_the_command_line_writes_a_line_per_pair_and_draws(trained):
    paths = [*support.write_photos("a", 2, 90, 200), *support.write_photos("b é", 1, 300, 100)]
    odd = 'the "red", square=big'
    flags = "--phrase", odd, "--phrase", "the circle", "--top-k", "3", "--draw", "drawn"
    result = support.launch("predict", trained, "a", paths[2], *flags, "--output", "found.jsonl").succeeded()
    found = lines("found.jsonl")
    assert [(row["image"], row["phrase"]) for row in found] == [(str(p), t) for p in paths for t in (odd, "the circle")]
    assert "'big'" in result.text
    for row in found:
        boxes = torch.tensor([entry["box"] for entry in [row, *row["others"]]])
        scores = [entry["score"] for entry in [row, *row["others"]]]
        assert len(boxes) == 3 and scores == sorted(scores, reverse=True) and 0 < sum(scores) <= 1
        assert (boxes >= 0).all() and (boxes <= torch.tensor(2 * Image.open(row["image"]).size)).all()
        assert box_iou(boxes, boxes).nan_to_num().triu(1).max() < 0.51
    assert sorted(os.listdir("drawn")) == ["000_boxes.png", "000_boxes2.png", "001_boxes.png"]


def test_labels_of_neighbouring_boxes_do_not_cover_each_other():
    blank, box = np.zeros((200, 200, 3), np.uint8), np.array([50, 100, 52, 102])
    alone = outlined(blank, [(box, RED, "a long label")])
    both = outlined(blank, [(box, RED, "a long label"), (box + np.array([20, 0, 20, 0]), GREEN, "another")])
    label = alone[:98].any(2)
    assert label.sum() > 500 and np.array_equal(both[:98][label], alone[:98][label]) and both.sum() > alone.sum()


def test_batched_answers_are_those_of_the_plain_network_in_the_images_own_pixels(trained):
    model, images = project.load(trained), [support.photo(200, 90, 1), support.photo(33, 70, 2), support.photo(64, 64)]
    matches = iter(model.predict(images, PHRASES, batch_size=2))
    for image in images:
        letterbox = Letterbox(*image.shape[:2], 64)
        view = torch.from_numpy(letterbox.pad(letterbox.resize(image), model.facts["fill"])).movedim(2, 0)[None]
        for phrase, match in zip(PHRASES, matches, strict=False):
            with model.predicting():
                box, score = model(view, model.tokeniser([phrase]))
            close(match.box, letterbox.to_image(box[0].numpy()), 0.01)
            close(match.score, score[0], 1e-5)


def test_a_table_keeps_its_order_and_its_paths_start_from_its_folder(trained):
    paths = support.write_photos("set/images", 2)
    rows = list(zip((1, 0, 1), PHRASES, strict=True))
    Path("set/asked.csv").write_text("File;Phrase\r\n" + "".join(f"images/00{n}.jpg;{text}\r\n" for n, text in rows))
    support.run("predict", trained, "set/asked.csv", "--image-column", "file", "-o", "found.jsonl").succeeded()
    model = project.load(trained)
    for row, (number, phrase) in zip(lines("found.jsonl"), rows, strict=True):
        assert list(row) == ["image", "phrase", "box", "score"]
        assert (row["image"], row["phrase"]) == (str(paths[number]), phrase)
        close(row["box"], model.predict(paths[number], phrase)[0].box, 0.011)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["000.jpg"], ["--phrase"]),
        (["000.jpg", "--phrase", " "], ["--phrase", "empty"]),
        (["000.jpg", "--phrase", "."], ["--phrase", "no word"]),
        (["000.jpg", "--phrase", "red " * 128], ["129 tokens", "128"]),
        (["000.jpg", "--phrase", "red", "--top-k", "0"], ["--top-k"]),
        (["asked.csv", "--phrase", "red"], ["its own phrases"]),
        (["asked.csv"], ["line 3", "gone.jpg"]),
    ],
)
def test_mistakes(trained, arguments, words):
    support.write_photos(".", 1)
    Path("asked.csv").write_text("image,phrase\n000.jpg,red\ngone.jpg,red\n")
    support.run("predict", trained, *arguments, "--output", "found.jsonl").refused(*words)
    assert not Path("found.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["lstm", "bert"])
def test_onnx_gives_the_same_boxes_at_another_batch_size(trained, encoder, request):
    runtime = pytest.importorskip("onnxruntime")
    if encoder == "bert":
        settings = f"model.text_encoder={request.getfixturevalue('tiny_bert')}", "model.context=p4x"
        support.run("train", *SHORT, *settings, f"run.dir={(trained := 'run')}").succeeded()
    support.run("export", trained, "--output", "model.onnx").succeeded()
    model, session = project.load(trained), runtime.InferenceSession("model.onnx")
    for count in (1, 3):
        images = torch.from_numpy(np.stack([support.photo(64, 64, seed) for seed in range(count)])).movedim(3, 1) / 255
        tokens = model.tokeniser(PHRASES[:count])
        padded = np.pad(tokens, ((0, 0), (0, 128 - tokens.shape[1])), constant_values=PADDING)
        boxes, scores = session.run(["boxes", "scores"], {"images": images.contiguous().numpy(), "tokens": padded})
        with model.predicting():
            expected = model(images, tokens)
        close(expected[0], boxes, 1e-3)
        close(expected[1], scores, 1e-5)


def test_boxes_below_the_minimum_score_are_left_out(trained):
    (path,) = support.write_photos(".", 1)
    (match,) = (model := project.load(trained)).predict(path, PHRASES[0], top=3)
    (fewer,) = model.predict(path, PHRASES[0], top=3, min_score=match.others[0]["score"])
    assert fewer == match._replace(others=match.others[:1])
    flags = "--phrase", PHRASES[0], "--top", "3", "--min-score", "0.999", "--draw", "drawn"
    support.run("predict", trained, path, *flags, "-o", "found.jsonl").succeeded()
    assert lines("found.jsonl") == [match._replace(box=None, others=[])._asdict()]
