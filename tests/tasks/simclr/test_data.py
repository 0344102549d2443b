import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import project
from project.errors import UserError
from project.tasks.simclr import SimCLRData
from tests.support import metrics, photo, run, write_photos
from tests.tasks.simclr.tiny import TINY

SMALL = [*TINY["simclr"], "trainer.max_epochs=1"]


def write_video(path, frames=40, rate=10):
    """Frame n has the grey level 5n, and a small mark that is this video's own."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate, width=64, height=48, bit_rate=10**6)
        for number in range(frames):
            frame = np.full((48, 64, 3), 5 * number, np.uint8)
            frame[:4, :4] = np.random.default_rng(list(str(path).encode())).integers(256, size=3)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())


def read(root="root", **settings):
    data = SimCLRData(root, image_size=16, **settings)
    data.setup("fit")
    return data


def names(views, column=0):
    return [views.crops.pack.name(row) for row in views.pairs[:, column]]


def test_nested_images_have_no_labels_unless_asked():
    write_photos("root/2025", 10), write_photos("root/2026/may", 10, seed=1)
    data = read()
    assert len(data.training) + len(data.validation) == 20 and data.validation and data.classes == []
    assert not set(names(data.training)) & set(names(data.validation))
    assert read(layout="classes").classes == ["2025", "2026"]


@pytest.mark.parametrize("held_out", ["val", "Test"])
def test_a_class_missing_from_validation_shifts_no_label(held_out):
    for seed, name in enumerate("abc"):
        write_photos(f"root/train/{name}", 2, seed=seed)
    write_photos(f"root/{held_out}/c", 2, seed=3)
    assert read(validate_on_test=True).validation.labels.tolist() == [2, 2]
    write_photos(f"root/{held_out}/z", 1, seed=4)
    with pytest.raises(UserError, match=r"z/000\.jpg"):
        read(validate_on_test=True)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_recordings_are_split_whole_by_seed(count):
    for number in range(count):
        write_photos(f"root/drive{number}/images", 4, seed=number, name="frame_{:05}.png")
    splits = set()
    for seed in range(6):
        data = read(frame_interval=0, seed=seed)
        listed = {Path(root).name for root in data.records["test_roots.json"]["test_roots"]}
        assert listed == {name.partition("/")[0] for name in names(data.validation)} and 0 < len(listed) < count
        assert len(data.training) == 4 * (count - len(listed))
        splits.add(frozenset(listed))
    assert len(splits) > 1


def test_frames_follow_their_numbers_and_a_lone_recording_gives_up_its_end():
    write_photos("root", 24, name="frame{}.png")
    data = read(fps=4, frame_interval=0.5)
    assert names(data.training) == [f"frame{number}.png" for number in range(0, 18, 2)]
    assert names(data.validation) == ["frame18.png", "frame20.png", "frame22.png"]


def test_pairs_in_time_stay_inside_their_video():
    write_video("root/a.mp4"), write_video("root/b/clip.MOV")
    data = read(frame_interval=1.0, sec_interval=0.3)
    for views in (data.training, data.validation):
        pack = views.crops.pack
        assert pack.time[views.pairs] == pytest.approx(np.array([[0, 0.3], [1, 1.3], [2, 2.3], [3, 3.3]]))
        assert names(views, 0) == names(views, 1)
        assert [pack.image(row).mean() for row in views.pairs[1]] == pytest.approx([50, 65], abs=3)


def test_extracted_frames_are_used_in_place_of_their_video():
    for drive in ("a", "b"):
        write_video(f"root/{drive}/video_1.mp4")
        write_photos(f"root/{drive}/images", 5, seed=ord(drive), name="frame_{:05}.png")
        Path(f"root/{drive}/pos_pairs_sec_0.5_mean.pkl").write_bytes(b"never opened")
    assert all(name.endswith(".png") for name in names(read(frame_interval=0).training))


def test_views_differ_and_follow_the_seed():
    write_photos("root", 20)
    first, again, other = (next(iter(read(batch_size=8, seed=seed).train_dataloader())) for seed in (0, 0, 1))
    assert torch.equal(first["views"], again["views"]) and not torch.equal(first["views"], other["views"])
    assert first["views"].shape == (16, 3, 16, 16) and len(first["views"].unique(dim=0)) == 16


def test_a_users_pipeline_replaces_the_built_in_one():
    write_photos("root", 20, 16, 16, name="{}.png")
    data = read(batch_size=8, augment=[{"HorizontalFlip": {"p": 1}}])
    batch = data.fetch(data.validation, [0, 1])
    assert torch.equal(batch["views"][:2], batch["image"].flip(-1))
    run("train", *SMALL, "data.root=root", "data.augment=[Normalize]").refused("uint8", "Normalize")


def test_videos_train_and_predict():
    for name in "abc":
        write_video(f"root/{name}.mp4")
    run("train", *SMALL, "data.root=root", "run.dir=run").succeeded()
    assert len(json.loads(Path("run/test_roots.json").read_text())["test_roots"]) in (1, 2)
    write_photos("photos", 1)
    run("predict", "run", "root/a.mp4", "photos", "--output", "out.npz", "--frame-interval", 1).succeeded()
    result = np.load("out.npz")
    assert result["paths"].tolist() == ["root/a.mp4"] * 4 + ["photos/000.jpg"]
    assert result["times"] == pytest.approx([0, 1, 2, 3, np.nan], nan_ok=True)
    alone = project.load("run").predict(Image.open("photos/000.jpg")).embeddings
    np.testing.assert_allclose(result["embeddings"][4:], alone, atol=1e-4)
    Path("root/b.mp4").write_bytes(b"broken")
    run("train", *SMALL, "data.root=root").refused("b.mp4")
    assert "b.mp4" in run("predict", "run", "root", "--output", "rest.npz").succeeded().text
    assert set(np.load("rest.npz")["paths"]) == {"root/a.mp4", "root/c.mp4"}
    run("predict", "run", "root/b.mp4", "--output", "none.npz").refused("b.mp4")


def test_files_as_people_have_them_train():
    paths = write_photos("my données/train", 110, 96, 96)
    for name, mode in [("a.JPG", "CMYK"), ("b.png", "P"), ("c.webp", "RGBA"), ("d.heic", "RGB"), ("e.tif", "I;16")]:
        Image.fromarray(photo()).convert("L" if mode == "I;16" else "RGB").convert(mode).save(
            f"my données/train/{name}"
        )
    paths[0].write_bytes(paths[0].read_bytes()[:1500])
    paths[1].write_bytes(b"broken")
    held = write_photos("my données/val", 3, seed=1)
    result = run("train", *SMALL, "data.root=my données", "run.dir=run, 1").succeeded()
    assert "114 training" in result.text and "Skipping 1 unreadable" in Path("run, 1/train.log").read_text()
    listed = Path("run, 1/damaged_files.csv").read_text()
    assert "000.jpg,truncated" in listed and "001.jpg,skipped" in listed
    assert set(metrics("run, 1")) == {"val/loss", "val/chance_loss", "val/spread"}
    held[2].write_bytes(b"")
    run("train", *SMALL, "data.root=my données").refused("val/002.jpg")
