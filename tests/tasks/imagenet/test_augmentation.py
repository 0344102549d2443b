import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import InterpolationMode, v2

from project.data.transforms import policy
from project.tasks.imagenet import ImageNetData, mixing
from project.tasks.imagenet.loss import classification_loss, targets
from tests.support import photo


def batch(count, size=40):
    noise = np.random.default_rng(0).integers(0, 30, (count, size, size, 3))
    images = np.stack([photo(size, size, seed) for seed in range(count)]) * 0.7 + 20 + noise
    return torch.from_numpy(images.astype(np.uint8)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("name", "theirs"), [("trivial", v2.TrivialAugmentWide()), ("rand", v2.RandAugment())])
def test_policy_matches_torchvision(name, theirs):
    draws = np.random.default_rng(1).random((140, policy.DRAWS))
    operations, magnitudes = policy.draw(draws, policy.Strengths.of(name, 40), None)
    images = batch(140)
    ours = policy.apply(images.clone(), policy.encode(operations, magnitudes, 40))
    assert set(operations) == set(range(14)) and set(policy.OPERATIONS) == set(theirs._AUGMENTATION_SPACE)
    for image, result, number, magnitude, draw in zip(images, ours, operations, magnitudes, draws, strict=True):
        operation = policy.OPERATIONS[number]
        if (levels := theirs._AUGMENTATION_SPACE[operation][0](31, 40, 40)) is not None:
            assert abs(magnitude) == pytest.approx(levels[int(draw[1] * 31)].item(), abs=1e-4)
        expected = theirs._apply_image_or_video_transform(
            image, operation, float(magnitude), InterpolationMode.BILINEAR, theirs._fill
        )
        assert (result.int() - expected).abs().max() <= 2, operation


def test_shift_is_a_crop_of_the_reflected_image():
    images, offsets = batch(3, 8), torch.tensor([[-4, 4], [0, 0], [1, -2]])
    padded = F.pad(images, (4,) * 4, mode="reflect")
    for result, image, (y, x) in zip(mixing.shift(images, offsets), padded, offsets + 4, strict=True):
        assert torch.equal(result, image[:, y : y + 8, x : x + 8])


@pytest.mark.parametrize("seed", range(12))
def test_mixed_pixels_and_targets_have_the_same_shares(seed):
    mix = torch.from_numpy(mixing.draw_mix(np.random.default_rng(seed), 16, 0.8, 1.0)).float()
    images = torch.tensor([0, 255], dtype=torch.uint8)[:, None, None, None].expand(2, 3, 16, 16)
    mixed = mixing.erase_and_mix(images, torch.zeros(2, 4), mix)
    torch.testing.assert_close(mixed.mean((1, 2, 3)), targets(torch.tensor([0, 1]), mix[5], 2, 0.0)[:, 1])


def test_erasing():
    boxes = mixing.erasing_boxes(np.random.default_rng(0).random((2000, mixing.ERASING_DRAWS)), 100, 0.25)
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) / 100**2
    assert (areas > 0).mean() == pytest.approx(0.25, abs=0.03) and 0.015 < areas[areas > 0].min() < areas.max() < 0.34
    assert boxes.min() >= 0 and boxes.max() <= 100
    black, unmixed = torch.zeros(20, 3, 100, 100, dtype=torch.uint8), torch.tensor([0, 0, 0, 0, 1, 1.0])
    erased = mixing.erase_and_mix(black, torch.from_numpy(boxes[:20]), unmixed)
    assert (erased[:, 0] > 0).float().mean((1, 2)).tolist() == pytest.approx(areas[:20])


def test_losses_match_the_plain_ones():
    torch.manual_seed(0)
    logits, labels = torch.randn(6, 4), torch.randint(4, (6,))
    soft = targets(labels, torch.tensor(0.3), 4, 0.1)
    own, other = (F.cross_entropy(logits, part, label_smoothing=0.1) for part in (labels, labels.roll(1)))
    torch.testing.assert_close(classification_loss(logits, soft, binary=False), 0.3 * own + 0.7 * other)
    plain = -(soft * logits.sigmoid().log() + (1 - soft) * (1 - logits.sigmoid()).log()).mean()
    torch.testing.assert_close(classification_loss(logits, soft, binary=True), plain)


def test_progressive_resizing_and_a_separate_validation_size():
    data = ImageNetData(demo=12, batch_size=4, image_size=96, start_size=32, grow_epochs=(2, 6), val_size=40)
    data.setup("fit")
    assert [data.training.size_at(epoch) for epoch in range(8)] == [32, 32, 32, 32, 64, 96, 96, 96]
    assert next(iter(data.train_dataloader()))["image"].shape == (4, 3, 32, 32)
    assert next(iter(data.val_dataloader()))["image"].shape == (4, 3, 40, 40)
