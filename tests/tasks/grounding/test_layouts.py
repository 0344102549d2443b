"""Each layout of a user's own labels gives the same samples as a clean table. The images are 64 x 48."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from project.errors import UserError
from project.files import write_json, write_json_lines, write_text
from project.tasks.grounding.annotations.tables import phrases_of
from tests import support
from tests.tasks.grounding.test_data import OBJECTS, ROWS, contents, opened, photos, table, xyxy
from tests.tasks.grounding.test_module import SHORT, lines

SIDES = np.array([64, 48, 64, 48])


def rows_of(split, rows=ROWS):
    return [{key: row[key] for key in ("image", "phrase", "bbox")} for row in rows if row["split"] == split]


def by_image(split):
    images = sorted({entry[0] for entry in OBJECTS if entry[3] == split})
    return {f"{image}.jpg": [entry[1:3] for entry in OBJECTS if entry[0] == image] for image in images}


def percent(box):
    return dict(zip(("x", "y", "width", "height"), (100 * np.array(box) / SIDES).tolist(), strict=True))


def per_split(name, write, images=""):
    def write_both(root):
        for split in ("train", "val"):
            photos(root / images.format(split))
            (path := root / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
            write(path, split)

    return write_both


def jsonl(path, split):
    write_json_lines(path, rows_of(split))


def lists(path, split):
    rows = [
        {"image": name, "phrases": texts, "bbox": box} for name, part in by_image(split).items() for box, texts in part
    ]
    if path.suffix == ".csv":
        write_text(
            path, "image,phrase,bbox\n" + "".join('{image},"{phrases}","{bbox}"\n'.format(**row) for row in rows)
        )
    else:
        path.write_text(json.dumps(rows, indent=2))


def parquet(path, split):
    def inside(name):
        return {"bytes": (path.parents[1] / "elsewhere" / name).read_bytes(), "path": "image.jpg"}

    pq.write_table(pa.Table.from_pylist([row | {"image": inside(row["image"])} for row in rows_of(split)]), path)


def index(path, split):
    torch.save([(row["image"], "", np.array(row["bbox"]), row["phrase"], []) for row in rows_of(split)], path)


def odvg(path, split):
    def regions(part):
        plural = {"bbox": [[1, 1, 9, 9], [20, 1, 29, 9]], "phrase": "two things"}
        return [plural, *({"bbox": xyxy(box), "phrase": text} for box, texts in part for text in texts)]

    sides = {"width": 64, "height": 48}
    rows = [
        {"filename": name, **sides, "grounding": {"regions": regions(part)}} for name, part in by_image(split).items()
    ]
    write_json_lines(path, rows)


def label_studio(path, split):
    def task(name, part):
        results = [
            {"id": f"r{number}", "original_width": 64, "original_height": 48, "value": percent(box) | value}
            for number, (box, texts) in enumerate(part)
            for value in ({"rectanglelabels": ["object"]}, {"text": texts})
        ]
        annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
        return {"data": {"image": f"/data/upload/3/0a1b2c3d-{name}"}, "annotations": annotations}

    unlabelled = {"data": {"image": "other.jpg"}, "annotations": []}
    path.write_text(json.dumps([unlabelled, *(task(*entry) for entry in by_image(split).items())]))


def label_studio_minimal(path, split):
    tasks = [
        {"image": f"/data/local-files/?d=images%2F{name}", "transcription": [texts for _, texts in part]}
        | {"label": [percent(box) | {"original_width": 64, "original_height": 48} for box, _ in part]}
        for name, part in by_image(split).items()
    ]
    path.write_text(
        json.dumps([t | {"transcription": t["transcription"][0]} if len(t["label"]) == 1 else t for t in tasks])
    )


LAYOUTS = {
    "two files": per_split("{}.jsonl", jsonl),
    "split folders": per_split("{}/metadata.jsonl", jsonl, "{}"),
    "arrays with several phrases": per_split("refs_{}.json", lists, "images"),
    "lists in cells": per_split("{}.csv", lists, "images/{}"),
    "parquet": per_split("data/{}-00000-of-00001.parquet", parquet, "elsewhere"),
    "index": per_split("{}.pth", index),
    "odvg": per_split("annotations/{}_odvg.jsonl", odvg, "{}"),
    "label studio": per_split("{}.json", label_studio, "images"),
    "label studio minimal": per_split("{}.json", label_studio_minimal, "images"),
}


def assert_same(data, expected):
    for part in ("training", "validation"):
        found, wanted = (contents(getattr(side, part)) for side in (data, expected))
        assert [(entry[0], entry[2]) for entry in found] == [(entry[0], entry[2]) for entry in wanted]
        np.testing.assert_allclose([entry[1] for entry in found], [entry[1] for entry in wanted], atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_written_phrases(tmp_path, layout):
    LAYOUTS[layout](tmp_path / "set")
    assert_same(data := opened(tmp_path / "set"), opened(table(tmp_path / "clean")))
    assert not data.training.split.by_rule.any()


# Image, class, xywh box, and the phrases that the rules give.
DETECTIONS = {
    "train": [
        (0, "dog", [2, 10, 12, 12], ["the dog on the left"]),
        (0, "dog", [24, 10, 12, 12], ["the dog in the middle"]),
        (0, "dog", [40, 8, 20, 16], ["the dog on the right", "the largest dog"]),
        (0, "fire_hydrant", [5, 30, 8, 16], ["the fire hydrant"]),
        (1, "dog", [30, 30, 10, 10], []),
        (1, "dog", [32, 31, 10, 10], []),
    ],
    "valid": [
        (2, "dog", [40, 2, 10, 10], ["the dog at the top"]),
        (2, "dog", [41, 30, 10, 10], ["the dog at the bottom"]),
    ],
}
CLASSES = ["dog", "fire_hydrant"]


def coco(split, width=64):
    return {
        "images": [{"id": n, "file_name": f"{n}.jpg", "width": width, "height": 48} for n in range(5)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": [
            {"id": n, "image_id": image, "category_id": CLASSES.index(name), "bbox": box}
            for n, (image, name, box, _) in enumerate(DETECTIONS[split])
        ],
    }


def roboflow(root, split):
    photos(root / split)
    write_json(root / split / "_annotations.coco.json", coco(split))


def official(root, split):
    photos(root / f"{split}2017")
    write_json(root / f"annotations/instances_{split}2017.json", coco(split))
    write_json(root / f"annotations/captions_{split}2017.json", {})


def yolo(root, split, place="{split}/{kind}"):
    photos(root / place.format(split=split, kind="images"))
    write_text(root / "data.yaml", f"names: {CLASSES}")
    (labels := root / place.format(split=split, kind="labels")).mkdir(parents=True)
    for image, name, (x, y, w, h), _ in DETECTIONS[split]:
        with (labels / f"{image}.txt").open("a") as file:
            print(CLASSES.index(name), *np.array([x + w / 2, y + h / 2, w, h]) / SIDES, file=file)


@pytest.mark.parametrize("write", [roboflow, official, yolo, lambda *place: yolo(*place, "{kind}/{split}")])
def test_detection_labels_get_phrases_by_rule(tmp_path, write, messages):
    for split in DETECTIONS:
        write(tmp_path / "set", split)
    rows = [
        {"image": f"{image}.jpg", "phrase": phrase, "bbox": box, "split": split}
        for split, objects in DETECTIONS.items()
        for image, _, box, phrases in objects
        for phrase in phrases
    ]
    assert_same(data := opened(tmp_path / "set"), opened(table(tmp_path / "clean", rows)))
    assert data.training.split.by_rule.all()
    assert any("5 phrases are made by rule" in line and "2 boxes are left out" in line for line in messages)


def test_predictions_mark_phrases_that_are_made_by_rule(tmp_path):
    for split in DETECTIONS:
        roboflow(tmp_path / "set", split)
    support.run("train", *SHORT, f"data.root={tmp_path / 'set'}", "run.dir=run").succeeded()
    assert [row["phrase_by_rule"] for row in lines("run/predictions.jsonl")] == [True, True]


def test_labels_for_images_of_another_size_are_refused(tmp_path):
    photos(tmp_path)
    write_json(tmp_path / "instances.json", coco("train", width=128))
    with pytest.raises(UserError, match=re.escape("is for an image of 128 x 48, but 0.jpg is 64 x 48")):
        opened(tmp_path)


def test_a_turned_rectangle_gets_the_box_around_it(tmp_path):
    photos(tmp_path)
    value = percent([30, 10, 20, 8]) | {"rotation": 90, "rectanglelabels": ["the pen"]}
    result = {"original_width": 64, "original_height": 48, "value": value}
    write_json_lines(tmp_path / "project-1.json", [{"data": {"image": "0.jpg"}, "annotations": [{"result": [result]}]}])
    split = opened(tmp_path, "validate", split="all").validation.split
    assert (split.phrases.tolist(), split.boxes.tolist()) == (["the pen"], [[22, 10, 30, 30]])


@pytest.mark.parametrize(("units", "whole"), [("shares", 1), ("percent", 100)])
def test_shares_and_percent_are_never_taken_for_pixels(tmp_path, units, whole):
    support.write_photos(tmp_path, 5, 240, 320, name="{}.jpg")
    rows = [row | {"bbox": (whole * np.array(row["bbox"]) / SIDES).tolist()} for row in ROWS]
    write_json_lines(tmp_path / "annotations.jsonl", rows)
    with pytest.raises(UserError, match=f"Set data.box_units={units}"):
        opened(tmp_path, box_format="xywh")
    with pytest.raises(UserError, match=r"Set data\.box_format"):
        opened(tmp_path, box_units=units)
    boxes = opened(tmp_path, box_units=units, box_format="xywh").training.split.boxes
    np.testing.assert_allclose(boxes, [5 * np.array(xyxy(row["bbox"])) for row in ROWS[:4]])


def test_what_is_left_out_or_ambiguous_is_named(tmp_path, messages):
    LAYOUTS["two files"](tmp_path)
    write_json_lines(tmp_path / "test.jsonl", [{"image": "4.jpg", "phrase": "no box"}])
    write_text(tmp_path / "more.csv", "")
    assert not opened(tmp_path).has_test
    assert all(any(words in line for line in messages) for words in ("test split is left out", "Passed over more.csv"))
    write_text(tmp_path / "train.csv", "")
    with pytest.raises(UserError, match=r"train\.csv.*train\.jsonl\. Choose one"):
        opened(tmp_path)


def test_spreadsheet_spaces_in_a_list_and_a_class_without_a_name(tmp_path):
    assert phrases_of("['a\u00a0dog',\u00a0'it']", "line 2") == ["a dog", "it"]
    photos(tmp_path)
    write_json(tmp_path / "instances.json", coco("valid") | {"categories": [{"id": 0, "name": None}]})
    with pytest.raises(UserError, match="annotation 0: the class name is empty"):
        opened(tmp_path)
