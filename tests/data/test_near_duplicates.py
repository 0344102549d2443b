"""An automatic split keeps copies, bursts and frames together."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.sparse.csgraph import connected_components

from project.data.fingerprints import Fingerprints, look_alike
from project.data.near_duplicates import near_duplicate_groups
from project.data.split_record import SplitRecord
from project.tasks.imagenet import ImageNetData
from project.tasks.simclr import SimCLRData


def picture(seed, width=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, width // 8, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, 96), Image.Resampling.BICUBIC)


def write_clips(clips, frames):
    """Slow pans, with names that do not say that they are frames."""
    for clip in range(clips):
        (folder := Path(f"root/class{clip % 2}")).mkdir(parents=True, exist_ok=True)
        wide = picture(clip, 192)
        for frame in range(frames):
            box = (frame / 5, 0, frame / 5 + 96, 96)
            wide.resize((96, 96), box=box).save(folder / f"clip{clip:02}_{frame:03}.png")


def held_out(data):
    data.setup("fit")
    return sorted(Path(name).stem for name in data.records["validation_split.json"]["val"])


@pytest.mark.parametrize("kind", [ImageNetData, SimCLRData])
def test_a_clip_is_held_out_whole(kind):
    write_clips(12, 8)
    names = held_out(kind("root", val_fraction=0.3, batch_size=4))
    assert 0 < len(names) == 8 * len({name[:6] for name in names}) < 96


def test_a_single_clip_for_each_class_is_split_into_runs():
    write_clips(2, 50)
    names = held_out(ImageNetData("root", val_fraction=0.3, batch_size=4))
    assert 0 < len(names) == 5 * len({(name[:6], int(name[-3:]) // 5) for name in names}) < 100


def test_resaved_copies_stay_with_their_originals():
    Path("root").mkdir()
    for number in range(40):
        picture(number).save(f"root/a{number}.png")
        picture(number).resize((64, 64)).save(f"root/b{number}.jpg", quality=80)
    names = held_out(SimCLRData("root", val_fraction=0.3, batch_size=4))
    assert 0 < len(names) == 2 * len({name[1:] for name in names}) < 80


def test_a_recorded_split_through_a_group_is_kept():
    write_clips(12, 8)
    (first := SimCLRData("root", val_fraction=0, batch_size=4)).setup("fit")
    images = first.split_record.trained
    held = np.arange(images.size) % 4 == 0
    data = SimCLRData("root", batch_size=4)
    data.honour(SplitRecord(images.only(~held), images.only(held)))
    assert len(held_out(data)) == 24 and np.array_equal(data.split_record.held_out, images.only(held))


def test_the_groups_are_those_of_comparing_all_pairs():
    random = np.random.default_rng(0)
    originals = random.integers(1, 2**64, 2000, np.uint64)
    flips = np.bitwise_or.reduce(np.uint64(1) << random.integers(64, size=(3, 500)).astype(np.uint64))
    hashes = random.permutation(np.concatenate([originals, originals[:500] ^ flips, np.zeros(5, np.uint64)]))
    images = Fingerprints(random.permutation(len(hashes)).astype(np.uint64), hashes)
    groups = near_duplicate_groups(images, np.zeros(len(hashes), int))
    expected = connected_components(look_alike(hashes[:, None], hashes))[1]
    assert len(set(groups)) == len(set(expected)) == len(set(zip(groups, expected, strict=True))) == 2005
