"""Letterboxing, augmentation and tokens."""

import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from project.data.samples import Request
from project.engine.backbones import Normalise
from project.errors import UserError
from project.files import write_json_lines
from project.tasks.grounding import GroundingData
from project.tasks.grounding.transforms.colour import DRAWS, colour_maps, random_colour_maps, recolour
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.transforms.warp import warp_box, warp_matrix
from project.tasks.grounding.words import PADDING, Tokeniser, build_vocabulary, mirrored
from tests.tasks.grounding.formulas import case, close, wave

WORDS = build_vocabulary(["left patch"])


@pytest.mark.parametrize("name", ["480x640", "427x640", "500x333", "101x512"])
def test_letterbox_matches_the_original(name):
    given, expected, tolerance = case(f"letterbox_{name}")
    letterbox = Letterbox(given["height"], given["width"], 256, whole_pixels=True)
    assert letterbox.inner == (expected["new_w"], expected["new_h"])
    assert letterbox.to_input(np.array(given["box"])).tolist() == expected["box_truncated"]
    close(letterbox.to_image(np.array(expected["box_float"])), given["box"], tolerance)
    close(letterbox.to_image(np.array(given["prediction"])), expected["prediction_in_image"], tolerance)
    padded = letterbox.pad(letterbox.resize(np.ones((given["height"], given["width"], 3), np.uint8)), (0, 0, 0))
    assert np.argwhere(padded)[0, :2].tolist() == [expected["top"], expected["left"]]


def test_exact_letterbox_puts_the_images_edges_on_its_pixels_and_maps_back():
    for height, width in [(1, 900), *np.random.default_rng(0).integers(1, 300, (30, 2)).tolist()]:
        letterbox, whole = Letterbox(height, width, 64), np.array([0, 0, width, height])
        padded = letterbox.pad(letterbox.resize(np.ones((height, width, 3), np.uint8)), (0, 0, 0))
        assert padded.shape == (64, 64, 3)
        close(letterbox.to_input(whole), Image.fromarray(padded).getbbox(), 1e-9)
        close(letterbox.to_image(letterbox.to_input(whole / 3)), whole / 3, 1e-9)


def test_evaluation_pixels_match_the_original():
    _, expected, tolerance = case("eval_pixels")
    bgr, letterbox = (37 * np.arange(216) % 256).astype(np.uint8).reshape(6, 12, 3), Letterbox(6, 12, 4, True)
    rgb = letterbox.pad(letterbox.resize(bgr[..., ::-1].copy()), (120, 114, 104))
    close(rgb[..., ::-1], expected["uint8"], 1)
    normalise = Normalise((0.47026115, 0.44719302, 0.40789654), (0.27809835, 0.27408164, 0.28863828))
    normalised = normalise(torch.from_numpy(rgb).movedim(2, 0)[None])[0]
    close(normalised.flip(0).movedim(0, 2), expected["normalised"], tolerance)


def test_colour_changes_match_the_original():
    given, expected, tolerance = case("colour")
    image = 255 * (0.5 + wave((2, 3, 3), 0.5, 0.9, 0.3)).movedim(2, 0).flip(0)[None]
    for noise, name in (([0, 0, 0], "after_jitter"), (given["lighting_draw"], "after_lighting")):
        maps = colour_maps(np.array([given["factors"]]), np.array([[0, 1, 2]]), np.array([noise]))
        close(recolour(image, maps)[0].flip(0).movedim(0, 2), expected[name], tolerance)


def test_colour_steps_in_any_order_are_one_linear_map():
    rng = np.random.default_rng(0)
    images, draws = torch.from_numpy(rng.integers(0, 256, (24, 3, 4, 4), np.uint8)), rng.random((24, DRAWS))
    for image, draw, fast in zip(images / 255, draws, recolour(images, random_colour_maps(draws, 0.4, 0)), strict=True):
        grey = 0.299 * image[0] + 0.587 * image[1] + 0.114 * image[2]
        for step in draw[3:6].argsort():
            factor = 0.6 + 0.8 * draw[step]
            image = factor * image + (1 - factor) * (0, grey.mean(), grey)[step]
        close(fast, image, 1e-6)


@pytest.mark.parametrize("name", ["affine_40", "affine_150"])
def test_warp_matches_the_original(name):
    given, expected, tolerance = case(name)
    box, angle, scale, x, y, *shears = given.values()
    matrix = warp_matrix(256, angle, scale, x / 256, y / 256, *shears)
    close(matrix, expected["matrix"], tolerance)
    close(warp_box(np.array(box), matrix, angle, 256), expected["box_float"], tolerance)


def test_flip_swaps_whole_words():
    given, expected, _ = case("flip")
    assert Letterbox(300, 400, 256, True).mirror(np.array(given["box"])).tolist() == expected["box"]
    assert list(map(mirrored, given["phrases"])) == expected["phrases"]
    assert mirrored("Left-hand leftovers, topright, rightest") == "right-hand leftovers, topleft, leftest"


def test_word_ids_match_the_original():
    given, expected, _ = case("lstm_tokens")
    tokens = Tokeniser({"vocabulary": given["vocabulary"]})(given["phrases"])
    assert tokens.where(tokens != PADDING, 0)[:, :8].tolist() == expected["ids"]


def test_vocabulary_has_the_words_that_flips_bring_and_keeps_known_ids():
    assert WORDS[4:] == ["left", "patch", "right"]
    assert build_vocabulary(["A patch"], WORDS) == [*WORDS, "a"]


def test_few_lengths_pads_to_a_power_of_two():
    tokeniser = Tokeniser({"vocabulary": WORDS})
    assert [tokeniser(["left " * n], few_lengths=True).shape[1] for n in (1, 7, 8, 40, 127)] == [8, 8, 16, 64, 128]


def patches(folder, phrase="left patch", **settings):
    """Training samples of one black image with a white patch on its left."""
    image = np.zeros((90, 150, 3), np.uint8)
    image[30:70, 20:60] = 255
    Image.fromarray(image).save(folder / "patch.png")
    row = {"image": "patch.png", "phrase": phrase, "bbox": [20, 30, 40, 40]}
    write_json_lines(folder / "annotations.jsonl", [row] * 24)
    data = GroundingData(folder, image_size=128, fill=(0, 0, 0), box_format="xywh", **settings)
    data.setup("fit")
    data.adopt({"image_size": 128, "text": {"vocabulary": WORDS}})
    return data.training


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"whole_pixels": True},
        {"augment": ["HorizontalFlip", {"RandomCrop": {"height": 80, "width": 140}}]},
        {"augment": [{"OneOf": {"transforms": [{"HorizontalFlip": {"p": 1}}]}}, {"Affine": {"scale": [0.8, 1.2]}}]},
    ],
)
def test_box_and_words_follow_the_pixels(tmp_path, settings):
    batch = patches(tmp_path, **settings).load(Request(np.arange(24), epoch=0))
    sides = [WORDS[token] for token in batch["tokens"][:, 0]]
    assert set(sides) == {"left", "right"} and len(batch["box"].unique(dim=0)) > 8
    for image, box, side in zip(batch["image"].numpy(), batch["box"], sides, strict=True):
        close(box, Image.fromarray(image[..., 0] > 127).getbbox(), 3 if "whole_pixels" in settings else 1.5)
        assert side == ("left" if box[0] + box[2] < 128 else "right")


def test_a_crop_that_always_loses_the_box_leaves_the_image_whole(tmp_path):
    samples = patches(tmp_path, augment=[{"Crop": {"x_min": 100, "y_min": 0, "x_max": 150, "y_max": 90}}])
    batch = samples.load(Request(np.arange(1), epoch=0))
    close(batch["box"][0], Letterbox(90, 150, 128).to_input(np.array([20, 30, 60, 70])), 1e-4)


def test_a_pipeline_that_normalises_is_refused(tmp_path):
    with pytest.raises(UserError, match="uint8"):
        patches(tmp_path, augment=["Normalize"]).load(Request(np.arange(1), epoch=0))


def test_phrases_of_another_language_are_not_flipped(tmp_path):
    assert patches(tmp_path, "der Fleck links").flip == 0
    assert patches(tmp_path, "der Fleck links", flip=0.3).flip == 0.3


def test_a_sample_depends_on_its_epoch_and_not_on_its_batch_the_cache_or_the_process(tmp_path):
    kept, plain = patches(tmp_path), pickle.loads(pickle.dumps(patches(tmp_path, cache_gb=0)))
    assert kept.split.images.bytes and not plain.split.images.bytes
    whole, part = kept.load(Request(np.arange(8), epoch=1)), plain.load(Request(np.array([5, 2]), epoch=1, threads=2))
    assert all(torch.equal(whole[key][[5, 2]], part[key]) for key in whole)
    later = kept.load(Request(np.arange(8), epoch=2))
    assert not any(torch.equal(whole[key], later[key]) for key in ("image", "box", "colour"))
