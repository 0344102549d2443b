"""Data as it is downloaded, and labels that list several classes."""

import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch

import project
from project.errors import UserError
from project.tasks.imagenet import ImageNetData, multi_label
from project.tasks.imagenet.tags import find_separator
from tests.support import metrics, run, write_photos
from tests.tasks.imagenet.tiny import TINY

TRUTH = ["cat", "dog"] * 6
ROWS = [f"{number:03},{name}" for number, name in enumerate(TRUTH)]
FILES = [row.replace(",", ".jpg,") for row in ROWS]
TABLES = {
    "Kaggle": ("train", "train.csv", ["id,label", *ROWS]),
    "Kaggle, a folder of another name": ("train_images", "train.csv", ["image_id,label", *FILES]),
    "Kaggle, one table": ("train", "labels.csv", ["id,breed", *ROWS]),
    "Hugging Face": ("train", "train/metadata.csv", ["file_name,label", *FILES]),
    "Roboflow": (
        "train",
        "train/_classes.csv",
        ["filename, cat, dog", *(row.replace("cat", " 1, 0").replace("dog", " 0, 1") for row in FILES)],
    ),
    "Tiny ImageNet": ("train/images", "train/val_annotations.txt", [r.replace(",", "\t") + "\t0\t9" for r in FILES]),
}


def read(**settings):
    data = ImageNetData("root", **{"image_size": 16} | settings)
    data.setup("fit")
    return data


def labels_by_file(data):
    parts = (data.training, data.validation)
    return {Path(part.path(index)).name: part.labels[index] for part in parts for index in range(len(part))}


def write(folder, table, lines):
    write_photos(f"root/{folder}", 12)
    Path("root", table).write_text("\n".join(lines))


@pytest.mark.parametrize("layout", TABLES)
def test_tables_beside_an_unlabelled_test_folder(layout):
    write(*TABLES[layout])
    write_photos("root/test", 3, seed=1)
    data = read()
    assert data.classes == ["cat", "dog"] and not data.has_test and not data.has_tags
    assert labels_by_file(data) == {f"{number:03}.jpg": number % 2 for number in range(12)}


def test_the_data_module_can_be_printed():
    write(*TABLES["Kaggle"])
    assert "root='root'" in str(read())


def test_columns_of_other_names():
    write("train", "train.csv", ["photo,animal,age", *(f"{row},3" for row in ROWS)])
    with pytest.raises(UserError, match=r"data\.path_column"):
        read()
    assert read(path_column="photo", label_column="animal").classes == ["cat", "dog"]


def test_a_stray_cell_among_columns_of_classes_is_named():
    write("train", "train.csv", ["id,cat,dog", "000,1,0", "001,0,n/a"])
    with pytest.raises(UserError, match="line 3, dog is 'n/a'"):
        read()


def test_an_id_that_fits_two_files_is_refused():
    write(*TABLES["Kaggle"])
    write_photos("root/train", 1, seed=2, name="{:03}.png")
    with pytest.raises(UserError, match=r"000\.jpg and 000\.png"):
        read()


@pytest.mark.parametrize(
    "folders", [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("Training", "Testing")]
)
def test_split_folders_of_other_names(folders):
    for seed, (folder, name) in enumerate(itertools.product(folders, "xy")):
        write_photos(f"root/{folder}/{name}", 4, seed=seed)
    data = read()
    assert data.classes == ["x", "y"] and len(data.for_testing().validation) == 8


def test_classes_that_only_sound_like_splits():
    for seed, name in enumerate(["train_station", "test_tube"]):
        write_photos(f"root/{name}", 4, seed=seed)
    assert read().classes == ["test_tube", "train_station"]


@pytest.mark.parametrize(
    ("labels", "separator"),
    [
        (["rust", "scab", "rust scab", "scab rust"], " "),
        (["a;b", "a", "b", "c"], ";"),
        (["a|b", "c"], "|"),
        (["golden retriever", "labrador retriever", "golden eagle"], None),
        (["good", "very good", "bad", "very bad"], None),
        (["cancer", "no cancer"], None),
        ([f"{colour} {number}" for colour in "abcde" for number in "12345"], None),
        (["tench, Tinca tinca", "goldfish, Carassius auratus"], None),
    ],
)
def test_lists_of_classes_are_told_from_names(labels, separator):
    assert find_separator(labels, None) == separator


def test_a_row_for_each_of_an_images_classes():
    write("train", "train.csv", ["id,label", *ROWS[:-1], "000,dog", "011,"])
    with pytest.raises(UserError, match="multi_label=true"):
        read()
    found = labels_by_file(read(multi_label=True))
    assert [found[f"{number:03}.jpg"].tolist() for number in (0, 1, 11)] == [[1, 1], [0, 1], [0, 0]]


def test_multi_label_from_training_to_predictions():
    tags = ["rust", "scab", "rust scab"]
    for seed, split in enumerate(["train", "val"]):
        write_photos(f"root/{split}", 18, seed=seed)
        Path(f"root/{split}.csv").write_text("id,tags\n" + "\n".join(f"{n:03},{tags[n % 3]}" for n in range(18)))
    settings = ["data.root=root", "model.class_weights=balanced", "data.balanced=true"]
    run("train", *TINY["imagenet"], *settings, "run.dir=run").succeeded()
    assert metrics("run")["val/chance_map"] == pytest.approx(2 / 3)
    run("evaluate", "checkpoint=run/checkpoints/last.ckpt", "run.dir=again").succeeded()
    for name in ("val/map", "val/macro_f1", "val/micro_f1", "val/auc"):
        assert metrics("again")[name] == metrics("run")[name]
    model = project.load("run")
    limits = dict(zip(["rust", "scab"], model.facts["thresholds"], strict=True))
    assert 0.5 not in limits.values()
    found = model.predict("root/train")
    for result in found:
        assert result["labels"] == sorted(e["label"] for e in result["top"] if e["probability"] > limits[e["label"]])
    run("predict", "run", "root/train", "--output", "tags.csv").succeeded()
    written = csv.DictReader(Path("tags.csv").read_text().splitlines())
    assert [row["labels"] for row in written] == ["|".join(result["labels"]) for result in found]


@pytest.mark.parametrize("seed", range(5))
def test_multi_label_scores_against_the_obvious_way(seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.rand(40, 3, generator=generator) < 0.4
    shares = (0.3 * labels + 0.7 * torch.rand(40, 3, generator=generator)).round(decimals=1).clamp(0.1, 0.9)
    found = multi_label.f1_scores(shares > multi_label.best_thresholds(shares, labels), labels)
    precisions = multi_label.average_precisions(shares, labels)
    for number, (column, truth) in enumerate(zip(shares.T.numpy(), labels.T.numpy(), strict=True)):
        every = [2 * (truth & (column >= t)).sum() / (truth.sum() + (column >= t).sum()) for t in column]
        assert found[number] == pytest.approx(max(every))
        assert precisions[number] == pytest.approx(np.mean([truth[column >= t].mean() for t in column[truth]]))


def test_thresholds_are_not_judged_on_the_images_that_chose_them():
    generator = torch.Generator().manual_seed(0)
    shares, labels = torch.rand(60, 50, generator=generator), torch.rand(60, 50, generator=generator) < 0.2
    flattered = multi_label.f1_scores(shares > multi_label.best_thresholds(shares, labels), labels).mean()
    assert multi_label.f1_scores(multi_label.cross_fitted(shares, labels), labels).mean() < flattered - 0.05
