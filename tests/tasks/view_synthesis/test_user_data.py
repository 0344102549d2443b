import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate
from torchmetrics.image import PeakSignalNoiseRatio
from torchvision.transforms import v2

import project
from project.data.samples import Request
from project.engine.checkpoint.migrations import ENTRY
from project.errors import UserError
from project.tasks.view_synthesis import ViewSynthesis, ViewSynthesisData
from project.tasks.view_synthesis.metrics import ssim, ssim_map
from tests.support import Forked
from tests.tasks.view_synthesis.scenery import write_scenes
from tests.tasks.view_synthesis.tiny import Pyramid, Scenes

IMAGE, DISPARITY = default_collate([Scenes()[0], Scenes()[9]])
PHOTOS = {"image": IMAGE, "disparity": DISPARITY}
POSE = torch.eye(4).repeat(2, 1, 1)


def new_model(**changes):
    small = {"backbone_args": {"layers": [1] * 4, "channels": [8] * 4}, "planes": 2, "width": 0.03}
    return ViewSynthesis(**small | changes, perceptual_weight=0, lpips=False)


def new_trainer(**changes):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(accelerator="cpu", max_steps=1, num_sanity_val_steps=0, **quiet, **changes)


def test_a_photos_pose_varies_in_training_and_is_fixed_in_validation():
    model = new_model()
    assert not torch.equal(model.convert_batch(PHOTOS)["pose"], model.convert_batch(PHOTOS)["pose"])
    both, second = map(model.eval().convert_batch, (PHOTOS, {name: part[1:] for name, part in PHOTOS.items()}))
    assert torch.equal(both["pose"][1:], second["pose"]) and not torch.equal(*both["pose"])
    assert torch.equal(both["target"], IMAGE) and both["target_disparity"].unique().tolist() == [0, 1]


def test_real_pairs_train_and_reach_a_metric():
    pairs = DataLoader(torch.utils.data.TensorDataset(IMAGE, DISPARITY / 50, 0.9 * IMAGE, POSE), 2)
    model = new_model()
    model.metrics["added"] = PeakSignalNoiseRatio(data_range=1.0, dim=(1, 2, 3))
    new_trainer().fit(model, pairs, pairs)
    assert model.scores["val/added"] == pytest.approx(model.scores["val/psnr"])
    assert model.as_batch(next(iter(pairs)))["source_disparity"].max() == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"image": IMAGE}, "no disparity"),
        (PHOTOS | {"image": IMAGE - 1}, "Normalize"),
        (PHOTOS | {"image": IMAGE[..., :50]}, "multiples of 32"),
        (PHOTOS | {"disparity": torch.arange(2)}, r"\(N, H, W\)"),
        (PHOTOS | {"target": IMAGE}, "no pose"),
        (PHOTOS | {"target": IMAGE, "pose": POSE[:, :3]}, r"\(N, 4, 4\)"),
        (PHOTOS | {"target": IMAGE, "pose": POSE}, "in 0..1"),
    ],
)
def test_other_batches_are_refused(batch, words):
    with pytest.raises(UserError, match=words):
        new_model().convert_batch(batch)


def test_a_backbone_with_other_strides_is_refused():
    del (backbone := Pyramid()).stages[-1]
    with pytest.raises(UserError, match="five maps"):
        new_model(backbone=backbone).create(ViewSynthesisData().facts())


def test_images_alone_are_predicted_with_estimated_maps(depth_model):
    model = new_model().create(ViewSynthesisData(estimator=str(depth_model)).facts())
    (photos,) = new_trainer().predict(model, DataLoader(IMAGE, 2))
    assert [photo.planes.shape for photo in photos] == [(2, 4, 64, 64)] * 2


def test_torchvision_transforms_move_the_map_with_the_photo():
    def load(step):
        (data := ViewSynthesisData(demo=4, image_size=64, augment=step)).setup("fit")
        return data.training.load(Request(np.arange(2)))

    plain, flipped = load(v2.Identity()), load(v2.RandomHorizontalFlip(1))
    for name in ("target", "target_disparity"):
        assert (flipped[name] - plain[name].flip(3)).abs().mean() < 0.1 * (flipped[name] - plain[name]).abs().mean()


@pytest.mark.parametrize(("changes", "planes"), [({}, 2), ({"planes": 5}, 5)])
def test_pairs_suit_the_models_planes_where_a_checkpoint_has_no_such_fact(changes, planes):
    new_model().create(ViewSynthesisData(image_size=64).facts()).save("model.ckpt")
    checkpoint = torch.load("model.ckpt")
    del checkpoint[ENTRY]["facts"]["planes"]
    torch.save(checkpoint, "model.ckpt")
    model, data = project.load("model.ckpt", **changes), ViewSynthesisData(demo=4, image_size=64)
    new_trainer().validate(model, data, verbose=False)
    assert model.facts["planes"] == data.fetch(data.validation, [0])["imitation"].shape[1] == planes


def test_the_test_split_is_tested():
    write_scenes("data/train", 2), write_scenes("data/val", 1, first=2), write_scenes("data/test", 3, first=3)
    (scores,) = new_trainer().test(model := new_model(), ViewSynthesisData("data", image_size=64), verbose=False)
    assert "test/psnr" in scores and len(model.rows["index"]) == 3


def test_one_sample_a_device_trains_with_synchronised_norms():
    def fit():
        trainer = new_trainer(devices=2, strategy="ddp", sync_batchnorm=True, limit_val_batches=0)
        trainer.fit(new_model(phases=(0, 0)), ViewSynthesisData(demo=4, image_size=64, batch_size=2))
        return trainer.global_step

    assert Forked(fit, 2).wait()[0] == 1


@pytest.mark.parametrize("size", [(3, 4), (40, 30)])
def test_the_scored_ssim_is_that_of_the_loss(size):
    image, noise = torch.rand(2, 2, 3, *size, generator=torch.Generator().manual_seed(0))
    truth = image.lerp(noise, 0.3)
    torch.testing.assert_close(ssim(image, truth), ssim_map(image, truth).mean((1, 2, 3)))
