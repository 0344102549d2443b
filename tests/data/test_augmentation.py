"""Batched augmentation against torchvision, given the same parameters."""

import itertools

import numpy as np
import pytest
import torch
import torchvision.transforms.v2 as transforms
import torchvision.transforms.v2.functional as reference
from scipy.stats import ks_2samp

from project.data import windows
from project.data.transforms import colour
from project.data.transforms.kernels import per_image
from project.data.transforms.resample import crop, tap_counts

SIZES = [(37, 53), (120, 90), (16, 16), (9, 70), (1, 1), (300, 260)]


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def both_ways(images, chosen, size):
    """Views by the plain path and by the kernel."""
    plain = np.stack([windows.cut(image, window, size) for image, window in zip(images, chosen, strict=True)])
    starts = np.cumsum([0] + [image.size for image in images])
    layouts = torch.tensor([[start, 3 * image.shape[1], 3, 1] for start, image in zip(starts, images, strict=False)])
    buffer = torch.from_numpy(np.concatenate([image.ravel() for image in images]))
    taps = int(tap_counts(windows.shrinkage(chosen)).max())
    return plain, crop(buffer, torch.cat([torch.from_numpy(chosen), layouts], 1), torch.arange(size), taps).numpy()


def planes(image):
    return torch.from_numpy(image).permute(2, 0, 1).float()


@pytest.mark.parametrize("seed", range(4))
def test_random_crops_match_torchvision(seed):
    images = [noise(*size, seed) for size in SIZES]
    draws = np.random.default_rng(seed).random((len(SIZES), windows.RANDOM_DRAWS))
    chosen = windows.random_windows(*np.array(SIZES).T, 24, draws)
    assert windows.shrinkage(chosen).max() > 3
    for image, window, plain, fast in zip(images, chosen, *both_ways(images, chosen, 24), strict=True):
        expected = reference.resized_crop(planes(image), *window[:4].tolist(), [24, 24], antialias=True)
        expected = expected.flip(-1) if window[windows.FLIP] else expected
        assert (planes(fast) - expected).abs().max() <= 0.51
        assert (planes(plain) - expected).abs().max() <= 1.01


def test_centre_crops_match_torchvision():
    images = [noise(*size) for size in SIZES]
    chosen = windows.centre_windows(*np.array(SIZES).T, 28, 32)
    for image, plain, fast in zip(images, *both_ways(images, chosen, 28), strict=True):
        expected = reference.center_crop(reference.resize(planes(image), [32], antialias=True), [28])
        assert (planes(fast) - expected).abs().max() <= 0.51
        assert (planes(plain) - expected).abs().max() <= 1.01


@pytest.mark.parametrize("size", [(375, 500), (40, 600)])
def test_crop_boxes_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    crop, image = transforms.RandomResizedCrop(8), torch.empty(3, *size)
    theirs = np.array([list(crop.make_params([image]).values()) for _ in range(1500)])
    draws = np.random.default_rng(0).random((1500, windows.RANDOM_DRAWS))
    ours = windows.random_windows(*np.tile(size, (1500, 1)).T, 8, draws)
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:4] <= size).all()
    for column in range(4):
        assert ks_2samp(ours[:, column], theirs[:, column]).pvalue > 0.001


def test_every_jitter_order_matches_torchvision():
    rng = np.random.default_rng(0)
    order = np.array(list(itertools.permutations(range(4))))
    factors = np.column_stack([rng.uniform(0.2, 1.8, (24, 3)), rng.uniform(-0.5, 0.5, 24)])
    greyed, sigma = rng.random(24) < 0.3, rng.uniform(0.1, 2, 24) * (rng.random(24) < 0.7)
    images = torch.from_numpy(np.stack([noise(60, 60, seed) for seed in range(24)])).permute(0, 3, 1, 2)
    images[:, :, :4] = 77  # grey pixels have no hue
    parameters = colour.distortions(factors, order, greyed, sigma)
    ours = per_image(colour.distort, images, parameters, 17, compile=False)
    torch.testing.assert_close(ours, colour.distort(images, parameters, 17))
    operations = [
        reference.adjust_brightness,
        reference.adjust_contrast,
        reference.adjust_saturation,
        reference.adjust_hue,
    ]
    for number, image in enumerate(images / 255):
        for operation in order[number].argsort():
            image = operations[operation](image, factors[number, operation])
        image = reference.rgb_to_grayscale(image, 3) if greyed[number] else image
        image = reference.gaussian_blur(image, [49, 49], [sigma[number]]) if sigma[number] else image
        torch.testing.assert_close(ours[number], image, atol=1e-4, rtol=0)


def test_distortions_have_their_chances():
    draws = np.random.default_rng(0).random((5000, colour.DRAWS))
    parameters = colour.random_distortions(draws, 1.0, 0.8, 0.2, 0.5)
    assert (parameters[:, 18:] != 0).float().mean(0).tolist() == pytest.approx([0.8, 0.2, 0.5], abs=0.02)
    assert parameters[:, 18].abs().max() == pytest.approx(0.2, abs=0.01)
