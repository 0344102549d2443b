import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from project.data.samples import Request
from project.data.seeding import hold_out
from project.data.split_record import SplitRecord
from project.data.store import cache
from project.errors import UserError
from project.tasks.view_synthesis import InpaintingData, ViewSynthesisData
from project.tasks.view_synthesis.disparity import estimator, maps
from tests import support
from tests.tasks.view_synthesis.formulas import Case
from tests.tasks.view_synthesis.scenery import box_scene, write_scenes, write_stereo


def opened(root="data", stage="fit", kind=ViewSynthesisData, **settings):
    data = kind(root, **{"image_size": (64, 96), "val_fraction": 0.0} | settings)
    data.setup(stage)
    return data


def batch_of(samples, *indices, epoch=0):
    return samples.load(Request(np.array(indices), epoch=epoch))


def names(samples):
    return [Path(samples.name(index)).name for index in range(len(samples))]


def test_sharpening():
    case = Case("sharpen")
    case.check(row=maps.prepared(case.row.repeat(3, 1).numpy(), (3, 12))[1])


def test_cover_size():
    case = Case("cover_size")
    case.check(sizes=[maps.cover_size(size, (256, 384)) for size in case.sizes.tolist()])


def test_odd_maps_stay_in_range():
    assert maps.normalised(np.float32([-1, 0, 1])).tolist() == [0, 0.5, 1]
    assert maps.normalised(np.float32([-3e38, 3e38])).tolist() == [0, 1]
    assert (maps.prepared(np.full((37, 51), 0.37, np.float32), (16, 20)) == 0.5).all()
    assert maps.to_disparity(np.float32([[2, 0, np.nan, np.inf, 4]]), depth=True)[0].tolist() == [0.5, 0.5, 0, 0, 0.25]


def write_pfm(path, values, order):
    header = f"Pf\n{values.shape[1]} {values.shape[0]}\n{-1.0 if order == '<' else 1.0}\n"
    Path(path).write_bytes(header.encode() + values[::-1].astype(f"{order}f4").tobytes())


def deep(values):
    return (values * 65535).round().astype(np.uint16)


FORMS = {
    "8.png": lambda path, d: Image.fromarray((d * 255).round().astype(np.uint8)).save(path),
    "16.PNG": lambda path, d: Image.fromarray(deep(d)).save(path),
    "rgb.png": lambda path, d: Image.fromarray((d * 255).round().astype(np.uint8)).convert("RGB").save(path),
    "rgba.png": lambda path, d: Image.fromarray((d * 255).round().astype(np.uint8)).convert("RGBA").save(path),
    "palette.png": lambda path, d: Image.fromarray((d * 255).round().astype(np.uint8)).convert("P").save(path),
    "rgb16.png": lambda path, d: cv2.imwrite(path, np.dstack([deep(d / 257)] * 3)),
    "lossless.webp": lambda path, d: Image.fromarray((d * 255).round().astype(np.uint8)).save(path, lossless=True),
    "float.tif": lambda path, d: Image.fromarray(7 * d).save(path),
    "plain.npy": lambda path, d: np.save(path, 40 * d.astype(np.float64) - 3),
    "batched.npy": lambda path, d: np.save(path, d[None, None].astype(np.float16)),
    "column.npy": lambda path, d: np.save(path, np.asfortranarray(d[..., None])),
    "little.pfm": lambda path, d: write_pfm(path, d, "<"),
    "big.pfm": lambda path, d: write_pfm(path, d, ">"),
}


@pytest.mark.parametrize("form", FORMS)
def test_maps_as_people_save_them(form):
    disparity = np.linspace(0, 1, 30 * 20, dtype=np.float32).reshape(30, 20)
    FORMS[form](form, disparity)
    np.testing.assert_allclose(maps.normalised(maps.read_values(Path(form))), disparity, atol=0.004)


def test_maps_pair_by_stem_at_any_size_and_as_depth():
    write_scenes("data", 3)
    wanted, disparity = batch_of(opened().training, 0, 1, 2), box_scene()[1]
    shutil.rmtree("data/disparity")
    Path("data/Depth").mkdir()
    depth = 1 / (0.1 + disparity)
    np.save("data/Depth/P0.npy", depth.repeat(3, 0).repeat(2, 1))
    np.save("data/Depth/p1.png.npy", depth)
    write_pfm("data/Depth/p2.pfm", depth, "<")
    torch.testing.assert_close(batch_of(opened().training, 0, 1, 2), wanted)
    Path("data/Depth").rename("data/disparity")
    torch.testing.assert_close(batch_of(opened(depth=True).training, 0, 1, 2), wanted)


def test_loose_photos_beside_their_maps_and_nothing_is_written_there():
    write_scenes("data", 3)
    for path in Path("data/images").iterdir():
        path.rename(Path("data") / path.name)
    Path("data/images").rmdir()
    before = sorted(Path("data").rglob("*"))
    assert names(opened().training) == ["p0.png", "p1.png", "p2.png"]
    assert sorted(Path("data").rglob("*")) == before


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: Path("data/disparity/p1.png").write_text("x"), "p1.png .not an image"),
        (lambda: Image.fromarray(support.photo()).save("data/disparity/p1.png"), "p1.png .in colour"),
        (lambda: Image.new("L", (64, 96)).save("data/disparity/p1.png"), "turn the map"),
        (lambda: np.save("data/disparity/p1.npy", np.ones((4, 4))), "could both be"),
        (lambda: Path("data/images/p1.png").write_text(""), "p1.png .empty file"),
        (lambda: Image.new("RGB", (400, 2)).save("data/images/p1.png"), "crop it"),
        (lambda: [p.rename(p.with_stem(f"{p.stem}_d")) for p in list(Path("data/disparity").iterdir())], "named like"),
        (lambda: shutil.rmtree("data/images"), "no photos"),
    ],
)
def test_bad_files_are_named(spoil, words):
    write_scenes("data", 3)
    spoil()
    with pytest.raises(UserError, match=words):
        opened()


@pytest.mark.parametrize(
    "values", [np.array([{}]), np.zeros(5), np.zeros((0, 3)), np.full((3, 3), np.nan), np.array([["a"]])]
)
def test_bad_arrays(values):
    np.save("map.npy", values)
    with pytest.raises(maps.MapError):
        maps.to_disparity(maps.read_values(Path("map.npy")))


@pytest.mark.parametrize("form", ["16.PNG", "plain.npy", "little.pfm", "float.tif"])
@pytest.mark.parametrize("length", [0, 7, 140])
def test_files_cut_short(form, length):
    FORMS[form](form, np.random.default_rng(0).random((30, 20), np.float32))
    Path(form).write_bytes(Path(form).read_bytes()[:length])
    with pytest.raises(maps.MapError):
        maps.read_values(Path(form))


def test_a_rare_bad_map_is_skipped_and_listed():
    write_scenes("data", 101, 8, 12)
    Path("data/disparity/p7.png").write_text("x")
    data = opened()
    assert len(data.training) == 100 and "p7.png" not in names(data.training)
    assert list(data.problems) == [str(Path("data/disparity/p7.png").absolute())]


def test_splits():
    write_scenes("data", 8), write_scenes("other", 5, first=8)
    write_scenes("both/train", 3), write_scenes("both/val", 2, first=3)
    data = opened(val_fraction=0.25)
    assert data.validation and len({*names(data.training), *names(data.validation)}) == 8
    data = opened(val_root="other", val_stride=2)
    assert len(data.training) == 8 and names(data.validation) == ["p0.png", "p2.png", "p4.png"]
    data = opened("both")
    assert (len(data.training), len(data.validation)) == (3, 2)
    assert len(opened("both", split="train", val_stride=2).training) == 3
    shutil.rmtree("both/train")
    for root, settings, words in [
        ("both", {}, "no train/"),
        ("data", {"val_root": "absent"}, "data.val_root"),
        ("data", {"val_root": "data"}, "trained on"),
        ("data", {"split": "night"}, "no split named night"),
        ("data", {"image_size": 100}, "multiples of 32"),
        ("data", {"translation": (0, 0, 0)}, "all 0"),
        ("data", {"inpainter_checkpoint": "absent.ckpt"}, "data.inpainter_checkpoint"),
    ]:
        with pytest.raises(UserError, match=words):
            opened(root, **settings)


@pytest.mark.parametrize("kind", [ViewSynthesisData, InpaintingData])
def test_a_sample_depends_on_its_index_and_epoch_alone(kind):
    write_scenes("data", 3, 100, 96)
    samples = opened(kind=kind, rotation=(0.02, 0.02, 0.02)).training
    together, alone, later = batch_of(samples, 0, 2), batch_of(samples, 2), batch_of(samples, 2, epoch=1)
    torch.testing.assert_close({name: part[1:] for name, part in together.items()}, alone)
    assert not any(torch.equal(alone[name], later[name]) for name in alone)


def test_a_users_pipeline_moves_the_map_with_the_photo_in_training_only():
    write_scenes("data", 2)
    steps = [{"Crop": {"x_min": 20, "y_min": 0, "x_max": 96, "y_max": 50}}, {"HorizontalFlip": {"p": 1}}]
    data = opened(augment=steps, val_fraction=0.5)
    batch, plain = batch_of(data.training, 0), batch_of(data.validation, 0)
    red, near = batch["target"][0, 0] > 0.6, batch["target_disparity"][0, 0] > 0.5
    assert red[:, 70].any() and (red != near).float().mean() < 0.01
    assert torch.equal(plain["target_disparity"][0, 0], torch.from_numpy(box_scene()[1]))


def test_missing_maps_are_estimated_once(depth_model, monkeypatch):
    write_scenes("data", 3)
    Path("data/disparity/p1.png").unlink()
    calls, real = [], estimator.Estimator.__call__
    monkeypatch.setattr(estimator.Estimator, "__call__", lambda *given: calls.append(1) or real(*given))
    disparity = batch_of(opened(estimator=str(depth_model)).training, 0, 1)["target_disparity"]
    assert len(calls) == 1 and len(disparity[0].unique()) == 2 and disparity[1].std() > 0.01
    support.write_photos("data/images", 1)
    assert len(opened(estimator=str(depth_model), image_size=64).training) == 4 and len(calls) == 2
    (entry,) = [entry for entry in cache.entries() if entry.kind == "disparity" and entry.source == str(depth_model)]
    files = sorted(entry.folder.glob("*.png"), key=lambda file: file.stat().st_mtime_ns)
    assert entry.size >= sum(file.stat().st_size for file in files) > 0
    files[-1].write_bytes(files[-1].read_bytes()[:80])
    shutil.move("data", "moved")
    assert len(opened("moved", estimator=str(depth_model)).training) == 4 and len(calls) == 3
    cache._release(entry.folder)
    assert entry.folder in [removed.folder for removed in cache.evict(limit=0)] and not entry.folder.exists()


def test_maps_pair_however_accents_are_stored():
    write_scenes("data", 1)
    Path("data/images/p0.png").rename("data/images/caf\u00e9.png")
    Path("data/disparity/p0.png").rename("data/disparity/cafe\u0301.png")
    assert len(opened().training) == 1


def test_format_1_keeps_its_split_by_position():
    write_scenes("data", 20)
    data = ViewSynthesisData("data", image_size=64)
    data.honour(SplitRecord(positional={"root": "", "size": 18, "val_fraction": 0.1, "seed": 3}))
    data.setup("validate")
    assert data.validation.rows.tolist() == np.flatnonzero(hold_out(20, 0.1, 3)).tolist()


def test_estimates_of_depth_are_inverted(depth_model):
    import transformers

    near, far = (estimator.Estimator(str(depth_model), depth)(support.photo()) for depth in (None, True))
    assert near.shape == (48, 64) and near.flat[far.argmax()] < near.flat[far.argmin()]
    assert estimator.gives_depth(transformers.GLPNConfig())
    assert estimator.gives_depth(transformers.DepthAnythingConfig(depth_estimation_type="metric"))
    assert not estimator.gives_depth(transformers.DepthAnythingConfig())
    assert estimator.gives_depth(SimpleNamespace(model_type="tipsv2_dpt"))
    with pytest.raises(UserError, match="estimator_depth"):
        estimator.gives_depth(SimpleNamespace(model_type="novel"))


def test_a_model_of_the_default_estimators_class():
    import transformers

    stages = {"out_indices": [1, 2, 3, 4], "apply_layernorm": True, "reshape_hidden_states": False}
    backbone = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=4, num_attention_heads=2, **stages)
    sizes = {"reassemble_hidden_size": 16, "fusion_hidden_size": 16, "head_hidden_size": 16}
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, neck_hidden_sizes=[16] * 4, initializer_range=0.3, **sizes
    )
    torch.manual_seed(0)
    model = transformers.DepthAnythingForDepthEstimation(config)
    model.head.conv3.weight.data.abs_()
    model.save_pretrained("model")
    resizing = {"size": {"height": 56, "width": 56}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}
    transformers.DPTImageProcessor(**resizing).save_pretrained("model")
    found = estimator.Estimator("model")(support.photo())
    assert found.shape == (48, 64) and found.std() > 0.01
    assert np.array_equal(found, estimator.Estimator("model", depth=False)(support.photo()))


def test_other_files_among_stereo_pairs_are_named_once(messages):
    write_stereo("data/a"), write_stereo("data/b", seed=1)
    Path("data/a/calib.txt").touch()
    opened(val_fraction=0.1)
    assert [line.rpartition(": ")[2] for line in messages if "Passed over" in line] == ["1 .txt"]


def test_stereo_pairs():
    write_stereo("data/a"), write_stereo("data/b", 40, 50, 2, seed=1)
    first, second = batch_of(opened(stage="validate").validation, 0, 1)["pairs"]
    assert first["source_disparity"].unique().tolist() == [0.5, 1] and second["target"].shape == (1, 3, 40, 50)
    assert first["pose"][0, 0, 3].item() == pytest.approx(-12 / (0.58 * 96))
    data = opened(val_fraction=0.1)
    assert len(data.training) == len(data.validation) == 1
    assert {Path(data.training.photos.path(data.training.rows[0])), data.validation.scenes[0][0]} == {
        Path(f"data/{scene}/left.png").absolute() for scene in "ab"
    }
    with pytest.raises(UserError, match="only view_synthesis"):
        opened(stage="validate", kind=InpaintingData)
    Image.new("L", (96, 64), 12).save("data/a/disparity_left.png")
    with pytest.raises(UserError, match="256 units"):
        opened(stage="validate")
    Path("data/b/right.png").unlink()
    with pytest.raises(UserError, match="no right"):
        opened(stage="validate")
