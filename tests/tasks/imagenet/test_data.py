import csv
import io
import json
import shutil
import tarfile
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io

from project.errors import UserError
from project.tasks.imagenet import ImageNetData
from project.tasks.imagenet.wordnet import imagenet_ids
from tests.support import metrics, run, write_photos
from tests.tasks.imagenet.tiny import TINY

TINY = TINY["imagenet"]
CLASSES = imagenet_ids()[:30:10]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run on class folders, and the (file, class) pairs of each split."""
    root, samples = tmp_path_factory.mktemp("folders"), {}
    for seed, split in enumerate(["train", "val"]):
        samples[split] = [
            (path, name)
            for number, name in enumerate(CLASSES)
            for path in write_photos(root / split / name, 4 + number, seed=3 * seed + number)
        ]
    folder = tmp_path_factory.mktemp("run")
    run("train", *TINY, f"data.root={root}", f"run.dir={folder}").succeeded()
    return folder, samples


def flat(folder, pairs):
    Path(folder).mkdir(parents=True)
    names = [f"ILSVRC2012_val_{number:08}.JPEG" for number in range(1, len(pairs) + 1)]
    for name, (path, _) in zip(names, pairs, strict=True):
        shutil.copy(path, Path(folder, name))
    return names


def kaggle(samples):
    shutil.copytree(samples["train"][0][0].parents[1], "root/ILSVRC/Data/CLS-LOC/train")
    names = flat("root/ILSVRC/Data/CLS-LOC/val", samples["val"])
    rows = [
        f"{name[:-5]},{label} 1 2 3 4 {label} 5 6 7 8 " for name, (_, label) in zip(names, samples["val"], strict=True)
    ]
    Path("root/LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *reversed(rows)]))


def devkit(samples):
    shutil.copytree(samples["train"][0][0].parents[1], "root/train")
    flat("root/val", samples["val"])
    kit, order = Path("root/ILSVRC2012_devkit_t12/data"), [CLASSES[2], CLASSES[0], CLASSES[1]]
    kit.mkdir(parents=True)
    synsets = [(number, name, 0) for number, name in enumerate(order, 1)] + [(4, "n00001740", 3)]
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("num_children", "O")]
    scipy.io.savemat(kit / "meta.mat", {"synsets": np.array(synsets, fields)})
    truth = "".join(f"{order.index(label) + 1}\n" for _, label in samples["val"])
    (kit / "ILSVRC2012_validation_ground_truth.txt").write_text(truth)


def one_table(samples):
    rows = ["My labels", "", "File;LABEL;Split"]
    for split, pairs in samples.items():
        names = flat(f"root/{split} images", pairs)
        rows += [
            f"{split} images\\{name};{label};{split.title()}" for name, (_, label) in zip(names, pairs, strict=True)
        ]
    Path("root/Labels.CSV").write_bytes(("\ufeff" + "\r\n".join([*rows, ";;"])).encode())


def two_tables(samples):
    for split, pairs in samples.items():
        rows = [f"{name}\t{label}" for name, (_, label) in zip(flat(f"root/{split}", pairs), pairs, strict=True)]
        Path(f"root/{split}.tsv").write_text("\n".join(["path\tlabel", *rows]))


def table_of_split_folders(samples):
    rows = ["path,label"]
    for split, pairs in samples.items():
        rows += [
            f"{split}/{name},{label}" for name, (_, label) in zip(flat(f"root/{split}", pairs), pairs, strict=True)
        ]
    Path("root/labels.csv").write_text("\n".join(rows))


def table_for_validation_only(samples):
    two_tables({"val": samples["val"]})
    shutil.copytree(samples["train"][0][0].parents[1], "root/train")


def parquet(samples):
    Path("root/data").mkdir(parents=True)
    names = CLASSES[::-1]
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    for split, pairs in [("train", samples["train"]), ("validation", samples["val"]), ("test", samples["val"])]:
        rows = [
            {
                "image": {"bytes": path.read_bytes(), "path": path.name},
                "label": -1 if split == "test" else names.index(label),
            }
            for path, label in pairs
        ]
        for shard, part in enumerate([rows[:7], rows[7:]]):
            table = pa.Table.from_pylist(part).replace_schema_metadata(features)
            pq.write_table(table, f"root/data/{split}-{shard:05}-of-00002.parquet")


def webdataset(samples):
    Path("root").mkdir()
    for split, pairs in [("train", samples["train"]), ("validation", samples["val"])]:
        with tarfile.open(f"root/imagenet1k-{split}-00.tar", "w") as archive:
            for number, (path, label) in enumerate(pairs):
                for ending, data in [("cls", str(imagenet_ids().index(label)).encode()), ("jpg", path.read_bytes())]:
                    member = tarfile.TarInfo(f"{number:04}.{ending}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize(
    "write",
    [kaggle, devkit, one_table, two_tables, table_of_split_folders, table_for_validation_only, parquet, webdataset],
)
def test_each_input_form_gives_the_same_scores(trained, write):
    folder, samples = trained
    write(samples)
    run("evaluate", f"checkpoint={folder}/checkpoints/last.ckpt", "data.root=root", "run.dir=scores").succeeded()
    assert metrics("scores") == metrics(folder)
    run("train", *TINY, "data.root=root", "run.dir=again").succeeded()
    assert metrics("again") == metrics(folder)


def test_a_root_with_only_some_validation_classes(trained):
    folder, samples = trained
    shutil.copytree(samples["val"][-1][0].parent, f"root/val/{CLASSES[2]}")
    run("evaluate", f"checkpoint={folder}/checkpoints/last.ckpt", "data.root=root", "run.dir=scores").succeeded()
    assert read_csv("scores/per_class.csv") == read_csv(folder / "per_class.csv")[2:]
    run("train", *TINY, "data.root=root").refused("train", "project.evaluate")
    write_photos("root/val/zebra", 1, seed=9)
    run("evaluate", f"checkpoint={folder}", "data.root=root").refused("zebra")


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read(**settings):
    data = ImageNetData("root", **settings)
    data.setup("fit")
    return data


def test_missing_and_empty_classes_shift_no_label(messages):
    write_photos("root/train/a", 2), write_photos("root/train/c", 2, seed=1), write_photos("root/val/c", 2, seed=2)
    Path("root/train/b").mkdir(), Path("root/val/empty").mkdir()
    data = read()
    assert data.classes == ["a", "b", "c"] and data.validation.labels.tolist() == [2, 2]
    assert "no training images: b" in messages[-1]
    write_photos("root/val/d", 1, seed=3)
    with pytest.raises(UserError, match=r"does not: d, as in d/000\.jpg"):
        read()


def test_a_made_split_is_recorded_and_kept_out_of_evaluation():
    write_photos("root/a", 30), write_photos("root/b", 10, seed=1)
    assert "recipe=imagenet/finetune" in run("train", *TINY, "data.root=root", "run.dir=run").succeeded().text
    held = json.loads(Path("run/validation_split.json").read_text())["val"]
    assert sorted(held) == sorted("/".join(Path(row["path"]).parts[-2:]) for row in read_csv("run/predictions.csv"))
    assert metrics("run")["val/top5"] == 1
    shutil.move("root", "moved"), write_photos("moved/b", 9, seed=2, name="new{}.jpg")
    run("evaluate", "checkpoint=run/checkpoints/last.ckpt", "data.root=moved", "run.dir=same").succeeded()
    assert metrics("same") == metrics("run")
    write_photos("other/a", 30, 40, 40, seed=3)
    run("evaluate", "checkpoint=run", "data.root=other", "run.dir=all").succeeded()
    assert len(read_csv("all/predictions.csv")) == 30


def test_accents_and_stray_punctuation_make_no_new_class_or_split():
    write_photos("root", 3)
    rows = "000.jpg,caf\u00e9,train\n001.jpg,tea,Train.\n002.jpg,cafe\u0301,val"
    Path("root/labels.csv").write_text(f"path,label,split\n{rows}", encoding="utf-8")
    assert (len(read().training), read().validation.labels.tolist()) == (2, [0])


def test_every_class_keeps_a_training_image():
    for number in range(30):
        write_photos(f"root/{number}", 1 + number % 2, seed=number)
    data = read(val_fraction=0.5)
    assert len(set(data.training.labels)) == 30 and len(data.validation) > 5


@pytest.mark.parametrize("labels", [["1", "1,000", "10.000", "5"], ["1.0", "1.1", "1.10", "2"]])
def test_labels_that_only_look_alike_stay_apart(labels):
    write_photos("root", 4)
    Path("root/labels.csv").write_text("path,label\n" + "".join(f'00{n}.jpg,"{x}"\n' for n, x in enumerate(labels)))
    assert read().classes == labels


@pytest.mark.parametrize(("table", "disk"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_in_paths_match_in_either_form(table, disk):
    write_photos(normalize(disk, "root/crème"), 4, name=normalize(disk, "é{}.jpg"))
    rows = "".join(f"crème/é{number}.jpg,{number % 2}\n" for number in range(4))
    Path("root/labels.csv").write_text(normalize(table, f"path,label\n{rows}"))
    assert len(read(val_fraction=0).training) == 4


def test_a_class_that_loses_all_its_files_stops_the_run():
    write_photos("root/a", 110, 8, 8), write_photos("root/b", 2, seed=1)
    write_photos("root/rare", 1)[0].write_text("broken")
    with pytest.raises(UserError, match="class rare"):
        read()


def test_numbered_labels_sort_as_numbers_and_take_names():
    write_photos("root", 4)
    Path("root/labels.csv").write_text("path,label\n000.jpg,10\n001.jpg,2.0\n002.jpg,2\n003.jpg,0\n")
    assert read().classes == ["0", "2", "10"]
    assert read(class_file="imagenet").classes == [imagenet_ids()[number] for number in (0, 2, 10)]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("000.jpg,cat\n001.jpg,Cat", "line 3.*only in case"),
        ("000.jpg,cat\n001.jpg,", "line 3: the label is empty"),
        ("000.jpg,cat\n./000.jpg,dog", "line 3.*line 2"),
        ("000.jpg,cat\nabsent.jpg,dog", r"absent\.jpg"),
        ("000.jpg,cat\n001.jpg,cat", "1 classes"),
    ],
)
def test_doubtful_table_names_the_cause(rows, cause):
    write_photos("root", 2)
    Path("root/labels.csv").write_text(f"path,label\n{rows}\n")
    with pytest.raises(UserError, match=cause):
        read()


def test_wrong_folder_level():
    write_photos("data/set/train/a", 2), write_photos("data/set/train/b", 2)
    run("train", *TINY, "data.root=data/set/train/a").refused("folder above")
    run("train", *TINY, "data.root=data").refused("1 classes (set)", "data.root")
