"""Users' tables and the published layouts."""

import json
import os
import pickle
import re
import sys
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from project.data.formats.pickles import read_pickle
from project.data.seeding import hold_out
from project.data.split_record import SplitRecord
from project.errors import UserError
from project.files import write_json, write_json_lines, write_text
from project.tasks.grounding import GroundingData
from project.tasks.grounding.annotations import read_annotations
from project.tasks.grounding.convert import read_corpus
from project.tasks.grounding.words import SPECIAL
from tests import support

# Image, xywh box, phrases and split of each object. The images are 64 x 48.
OBJECTS = [
    (0, [4.5, 6.75, 20.75, 10.5], ["the left dog", "a café, small"], "train"),
    (0, [40, 20, 22, 25], ["-cat"], "train"),
    (1, [30, 30, 10, 12], ["the kite"], "train"),
    (2, [35.25, 2, 25, 40], ["tall man", "man on the right"], "val"),
    (3, [1, 30, 60, 9.5], ["grass"], "testA"),
    (4, [9, 9, 9, 9], ["ball"], "testB"),
]
ROWS = [
    {"image": f"{image}.jpg", "phrase": phrase, "bbox": box, "split": split}
    for image, box, phrases, split in OBJECTS
    for phrase in phrases
]


def xyxy(box, inclusive=False):
    return [box[0], box[1], box[0] + box[2] - inclusive, box[1] + box[3] - inclusive]


def photos(folder, count=5):
    return support.write_photos(folder, count, name="{}.jpg")


def opened(root, stage="fit", **settings):
    data = GroundingData(root, image_size=64, **settings)
    data.setup(stage)
    return data


def contents(samples):
    split = samples.split
    entries = zip(split.phrases, split.boxes.tolist(), split.rows, strict=True)
    return sorted((phrase, box, int(split.images.pack.image(row).sum())) for phrase, box, row in entries)


def table(root, rows=ROWS, count=5):
    photos(root, count)
    write_json_lines(root / "annotations.jsonl", rows)
    return root


def objects(split):
    return [(number, *entry[:3]) for number, entry in enumerate(OBJECTS) if entry[3] == split]


SPLITS = ("train", "val", "testA", "testB")


def write_refer(root, name="refcoco", by="unc", images="images/mscoco/images/train2014"):
    photos(root / images)
    instances = {
        "images": [{"id": image, "file_name": f"{image}.jpg"} for image in range(5)],
        "annotations": [{"id": number, "bbox": entry[1]} for number, entry in enumerate(OBJECTS)],
    }
    write_json(root / name / "instances.json", instances)
    refs = [
        {"ref_id": number, "ann_id": number, "image_id": image, "split": split, "file_name": f"{image}_{number}.jpg"}
        | {"sentences": [{"sent": phrase, "raw": "other words"} for phrase in phrases]}
        for number, (image, _, phrases, split) in enumerate(OBJECTS)
    ]
    (root / name / f"refs({by}).p").write_bytes(pickle.dumps(refs, protocol=0))


def write_index(root, name="unc", images="other/images/mscoco/images/train2014"):
    photos(root / images)
    (root / "data" / name).mkdir(parents=True)
    for split in SPLITS:
        entries = []
        for _, image, box, phrases in objects(split):
            box = np.array(xyxy(box, name == "referit")) if name in ("referit", "flickr") else box
            for text in phrases:
                entries.append((f"{image}.jpg", box, text) if name == "flickr" else (f"{image}.jpg", "", box, text, []))
        path = root / "data" / name / f"{name}_{split}.pth"
        torch.save(entries, path, _use_new_zipfile_serialization=split == "val")


def write_referit(root):
    photos(root / "images")
    boxes = {f"{image}_{number}": xyxy(box, True) for number, (image, box, _, _) in enumerate(OBJECTS)}
    write_json(root / "referit_bbox.json", boxes | {"17975_1": [0, 0, 5, 5]})
    for split in SPLITS:
        queries = {f"{image}_{number}": phrases for number, image, _, phrases in objects(split)}
        write_json(root / f"referit_query_{split}.json", queries | {"17975_1": ["a broken image"]})


def write_mdetr(root):
    photos(root / "train2014")
    for split in SPLITS:
        rows = list(enumerate(row for row in ROWS if row["split"] == split))
        images = [{"id": number, "file_name": row["image"], "caption": row["phrase"]} for number, row in rows]
        annotations = [{"image_id": number, "bbox": row["bbox"]} for number, row in reversed(rows)]
        write_json(root / f"mdetr/finetune_refcoco+_{split}.json", {"images": images, "annotations": annotations})


def write_parquet(root, embedded=False):
    files = photos(root.parent / "elsewhere" if embedded else root / "coco/train2014")
    (root / "data").mkdir(parents=True)
    for split, name in zip(SPLITS, SPLITS if embedded else ("train", "validation", "test", "testB"), strict=True):
        rows = [
            {"image": {"bytes": files[image].read_bytes(), "path": None}, "answer": phrases, "bbox": box}
            if embedded
            else {"image_path": f"coco/train2014/{image}.jpg", "captions": phrases, "bbox": xyxy(box)}
            for _, image, box, phrases in objects(split)
        ]
        pq.write_table(pa.Table.from_pylist(rows), root / f"data/{name}-00000-of-00001.parquet")


LAYOUTS = {
    "refer": (write_refer, {"dataset": "refcoco"}),
    "refer google": (
        lambda root: write_refer(root, "refcocog", "google"),
        {"dataset": "refcocog", "split_by": "google"},
    ),
    "refer umd": (lambda root: write_refer(root, "refcocog", "umd"), {"dataset": "refcocog"}),
    "refclef": (lambda root: write_refer(root, "refclef", "berkeley", "images/saiapr_tc-12"), {"dataset": "referit"}),
    "index": (write_index, {"dataset": "refcoco"}),
    "index gref": (lambda root: write_index(root, "gref"), {"dataset": "refcocog", "split_by": "google"}),
    "index referit": (lambda root: write_index(root, "referit", "referit/images"), {"dataset": "referit"}),
    "index flickr": (lambda root: write_index(root, "flickr", "Flickr30k/flickr30k_images"), {"dataset": "flickr"}),
    "referit": (write_referit, {"dataset": "referit"}),
    "mdetr": (write_mdetr, {"dataset": "refcoco+"}),
    "parquet": (write_parquet, {"dataset": "refcoco"}),
    "parquet with images": (lambda root: write_parquet(root, True), {"dataset": "refcoco"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_back_like_a_table(tmp_path, layout):
    write, settings = LAYOUTS[layout]
    write(tmp_path / "set")
    table(tmp_path / "table")
    for split in SPLITS[1:]:
        data, expected = opened(tmp_path / "set", split=split, **settings), opened(tmp_path / "table", split=split)
        assert contents(data.training) == contents(expected.training)
        assert contents(data.validation) == contents(expected.validation)
        if split != "val":
            assert contents(data.for_testing().validation) == contents(expected.for_testing().validation)
    assert [entry[:2] for entry in contents(data.training)] == sorted((r["phrase"], xyxy(r["bbox"])) for r in ROWS[:4])
    assert len(data.training.split.images.pack) == 2


@pytest.mark.parametrize("write", [write_refer, write_parquet])
def test_test_takes_in_both_halves_and_the_original_truncates_before_adding(tmp_path, write):
    write(tmp_path)
    data = opened(tmp_path, dataset="refcoco", split="test", whole_pixels=True)
    assert sorted(data.for_testing().validation.split.phrases) == ["ball", "grass"]
    assert data.training.split.boxes[0].tolist() == [4, 6, 24, 16]


def test_one_set_is_never_read_for_another(tmp_path):
    root = tmp_path / "refcoco"
    write_refer(root, "refcoco+")
    assert len(opened(root, dataset="refcoco+").training) == len(opened(root / "refcoco+", dataset="refcoco+").training)
    for folder in (root, root / "refcoco+"):
        with pytest.raises(UserError, match=r"no split train of refcoco by unc, in any of refs\(unc\)\.p, unc_train"):
            opened(folder, dataset="refcoco")
    with pytest.raises(UserError, match="split by umd or google"):
        opened(root, dataset="refcocog", split_by="unc")


def test_a_published_split_keeps_its_faulty_boxes(tmp_path, messages):
    write_referit(tmp_path)
    boxes = json.loads((tmp_path / "referit_bbox.json").read_text())
    write_json(tmp_path / "referit_bbox.json", boxes | {"2_9": [5, 5, 2, 2]})
    write_json(tmp_path / "referit_query_val.json", {"2_3": ["man"] * 100, "2_9": ["nothing"]})
    assert len(opened(tmp_path, "validate", dataset="referit").validation.split) == 101
    assert any("region 2_9" in line and "empty" in line for line in messages)


def test_the_real_referit_sample(real_data):
    split = opened(real_data / "grounding/referit", "validate", dataset="referit", split="test").validation.split
    assert (split.phrases[1], split.boxes[1].tolist()) == ("Sky above the bridge", [0, 0, 480, 230])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("form", ["pickle", "zip", "legacy"])
def test_a_pickle_that_names_another_class_is_refused_unrun(tmp_path, form):
    if form == "pickle":
        write_refer(tmp_path)
        (tmp_path / "refcoco/refs(unc).p").write_bytes(pickle.dumps([MakesAFolder()]))
    else:
        torch.save([MakesAFolder()], tmp_path / "unc_train.pth", _use_new_zipfile_serialization=form == "zip")
    support.run("train", "task=grounding", f"data.root={tmp_path}", "data.dataset=refcoco").refused("mkdir", "not run")
    assert not Path("ran").exists()


def test_python_2_pickles_and_damaged_ones(tmp_path):
    (tmp_path / "old.p").write_bytes(b"(lp0\n(dp1\nS'sent'\np2\nVcaf\xe9\np3\nsa.")
    assert read_pickle(tmp_path / "old.p") == [{"sent": "café"}]
    (tmp_path / "old.p").write_bytes(b"(lp0\n(dp1\nS'se")
    with pytest.raises(UserError, match="cut short"):
        read_pickle(tmp_path / "old.p")


def write_corpus(path, words):
    module = sys.modules["word_utils"] = types.ModuleType("word_utils")
    module.Corpus, module.Dictionary = (
        type(name, (), {"__module__": "word_utils"}) for name in ("Corpus", "Dictionary")
    )
    corpus = module.Corpus()
    corpus.dictionary = module.Dictionary()
    corpus.dictionary.idx2word, corpus.dictionary.word2idx = words, {word: n for n, word in enumerate(words)}
    torch.save(corpus, path, _use_new_zipfile_serialization=False)
    del sys.modules["word_utils"]


def test_a_corpus_is_read_without_its_classes(tmp_path):
    write_corpus(tmp_path / "corpus.pth", [*SPECIAL, "dog"])
    assert read_corpus(tmp_path / "corpus.pth", 5)[4] == "dog"
    with pytest.raises(UserError, match="has 5 words, and the checkpoint 8,803"):
        read_corpus(tmp_path / "corpus.pth", 8803)


def csv_text(header="image,phrase,x1,y1,x2,y2,split", separator=",", box=xyxy, number=str):
    lines = [[row["image"], f'"{row["phrase"]}"', *map(number, box(row["bbox"])), row["split"]] for row in ROWS]
    return "\n".join(separator.join(cells) for cells in [header.split(","), *lines]) + "\n"


JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "corners": ("annotations.csv", csv_text(), {}),
    "tabs": ("annotations.tsv", csv_text(separator="\t"), {}),
    "decimal commas": ("annotations.csv", csv_text(separator=";", number=lambda n: str(n).replace(".", ",")), {}),
    "windows": ("Annotations.CSV", "\ufeff" + csv_text("Image,PHRASE,X1,Y1,X2,Y2,Split").replace("\n", "\r\n"), {}),
    "title and gaps": ("annotations.csv", "My boxes\n\n" + csv_text().replace("\n", "\n,,,,,,\n\n"), {}),
    "split names": ("annotations.csv", csv_text().replace(",train", ",Training").replace(",val", ", VALID"), {}),
    "bbox cell": ("annotations.csv", csv_text("image,phrase,bbox,split", box=lambda box: [f'"{box}"']), {}),
    "sizes": ("annotations.csv", csv_text("image,phrase,x,y,width,height,split", box=list), {}),
    "own names": (
        "labels/mine.csv",
        csv_text("file,text,left,top,right,bottom,part"),
        {"file": "labels/mine.csv", "image_column": "file", "phrase_column": "text", "split_column": "part"}
        | {"box_columns": ("left", "top", "right", "bottom")},
    ),
    "windows jsonl": ("annotations.jsonl", "\ufeff" + JSONL.replace("bbox", "BBox").replace("\n", "\r\n\r\n"), {}),
    "backslashes": ("annotations.jsonl", JSONL.replace('"image": "', '"image": ".\\\\'), {}),
}


@pytest.mark.parametrize("way", SAVED)
def test_tables_as_people_save_them(tmp_path, way):
    name, text, settings = SAVED[way]
    photos(tmp_path / "saved")
    write_text(tmp_path / "saved" / name, text)
    data, expected = opened(tmp_path / "saved", **settings), opened(table(tmp_path / "clean"))
    assert (contents(data.training), contents(data.validation)) == (
        contents(expected.training),
        contents(expected.validation),
    )


def changed(row, **values):
    return [entry | values if number == row else entry for number, entry in enumerate(ROWS)]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (changed(1, bbox=[1, 2, 3]), {}, "line 2: the box [1, 2, 3] is not four numbers"),
        (changed(1, bbox=[1, 2, "1,234", 4]), {}, "line 2: the box"),
        (changed(1, bbox=[1, 2, float("nan"), 4]), {}, "line 2: the box"),
        (changed(2, phrase=" "), {}, "line 3: the phrase is empty"),
        (changed(2, phrase=["a", 7]), {}, "line 3: the phrase is 7, not text"),
        (changed(2, bbox=[0.1, 0.1, 0.5, 0.5]), {}, "line 3: the box is within 0..1, unlike the others"),
        (changed(2, split=""), {}, "line 3: the split is empty"),
        (changed(2, bbox=[5, 5, 0, 9]), {}, "line 3 (the box [5.0, 5.0, 5.0, 14.0] is empty)"),
        (changed(4, bbox=[70, 5, 9, 9]), {}, "line 5 (the box [70.0, 5.0, 79.0, 14.0] is off the image of 64 x 48)"),
        (changed(4, image="gone.jpg"), {}, "gone.jpg"),
        ([row | {"image": "x/" + row["image"]} for row in ROWS], {}, "Check data.image_folder"),
        ([row | {"bbox": xyxy(row["bbox"])} for row in ROWS], {}, "Set data.box_format=xyxy"),
        (ROWS, {"box_format": "xyxy"}, "Set data.box_format=xywh"),
        ([ROWS[0] | {"bbox": [n, 2, 25, 20]} for n in range(20)], {}, "all of them fit both"),
        ([row | {"bbox": [0.1, 0.1, 0.5, 0.5]} for row in ROWS], {}, "within 0..1"),
        (ROWS, {"phrase_column": "text"}, "line 1 has no text. It has: image, phrase, bbox, split"),
        (ROWS, {"box_columns": "box"}, "data.box_columns"),
        (ROWS, {"split": "dev"}, "data.split=dev"),
        (ROWS[4:], {}, "no rows whose split is train"),
        ([], {}, "has no rows"),
    ],
)
def test_faulty_tables_get_a_message_that_names_the_cause(tmp_path, rows, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        opened(table(tmp_path, rows), **settings)


def test_a_rare_faulty_training_box_is_skipped_and_listed_and_a_small_overhang_clipped(tmp_path):
    rows = [ROWS[0] | {"bbox": [70, 5, 9, 9]}, ROWS[0] | {"bbox": [-1, 5, 66, 9]}, *ROWS * 30]
    data = opened(table(tmp_path, rows))
    assert len(data.training) == 121 and data.training.split.boxes[0].tolist() == [0, 5, 64, 14]
    assert list(data.problems) == [f"{tmp_path / 'annotations.jsonl'}, line 1"]


def test_without_a_split_column_images_are_held_out_whatever_the_order_of_rows(tmp_path):
    rows = [{"image": f"{n % 20}.jpg", "phrase": f"thing {n}", "bbox": [30, 30, 9, 9]} for n in range(60)]
    data = opened(table(tmp_path, rows, 20), val_fraction=0.25)
    held = data.validation.split.names()
    assert held and len(data.training) == 60 - 3 * len(held) and not held & data.training.split.names()
    assert opened(table(tmp_path, rows[::-1], 20), val_fraction=0.25).validation.split.names() == held
    assert len(opened(tmp_path, "validate", split="all").validation.split) == 60


def test_images_in_both_splits_are_reported(tmp_path, messages):
    data = opened(table(tmp_path, changed(4, image="./0.jpg")))
    assert data.records == {"shared_images.json": {"images": ["0.jpg"]}}
    assert any("in both train and val" in line for line in messages) and data.training.split.names() == {"1.jpg"}


def test_test_rows_do_not_stand_in_for_val(tmp_path):
    rows = [ROWS[3] | {"image": f"{n}.jpg", "split": "train" if n < 16 else "test"} for n in range(20)]
    data, tested = opened(table(tmp_path, rows, 20)), {f"{n}.jpg" for n in range(16, 20)}
    assert data.has_test and not tested & (data.validation.split.names() | data.training.split.names())
    assert data.for_testing().validation.split.names() == tested


def test_format_1_keeps_its_split_by_position(tmp_path):
    rows = [{"image": f"{n % 20}.jpg", "phrase": f"thing {n}", "bbox": [30, 30, 9, 9]} for n in range(60)]
    data = GroundingData(table(tmp_path, rows, 20), image_size=64)
    data.honour(SplitRecord(positional={"val_fraction": 0.25, "seed": 3, "size": 45, "root": str(tmp_path)}))
    data.setup("validate")
    assert data.validation.split.names() == set(np.sort([f"{n}.jpg" for n in range(20)])[hold_out(20, 0.25, 3)])


def test_a_decimal_comma_in_one_number_settles_the_others(tmp_path):
    (tmp_path / "a.csv").write_text("image;phrase;x1;y1;x2;y2\na.png;dog;34,125;10,5;80;44,375\n")
    (expression,), _ = read_annotations(tmp_path / "a.csv", "image", "phrase", "split", None)
    assert expression.numbers == [34.125, 10.5, 80, 44.375]
