import numpy as np
import pytest
import torch

from project.data import seeding
from project.data.loader import Loader
from project.data.samples import Request, Samples, stack, training_batches, validation_batches
from project.data.scenes import make_scene
from project.data.transforms.pipelines import Pipeline, describe
from project.errors import UserError
from tests.support import photo


@pytest.mark.parametrize("seed", range(20))
def test_batches_do_not_depend_on_the_device_count(seed):
    count, world, share = np.random.default_rng(seed).integers([40, 1, 1], [90, 6, 8])
    whole = training_batches(count, world * share, seed, 3, 0, 1)
    parts = [training_batches(count, world * share, seed, 3, rank, world) for rank in range(world)]
    assert np.array_equal(np.concatenate(parts, axis=1), whole)
    assert len(np.unique(whole)) == whole.size > count - world * share
    assert not np.array_equal(whole, training_batches(count, world * share, seed, 4, 0, 1))
    dealt = [validation_batches(count // 10, share, rank, world) for rank in range(world)]
    assert len(set(map(len, dealt))) == 1
    real = sorted(batch.tolist() for batches in dealt for batch, padding in batches if not padding)
    assert real == [batch.tolist() for batch, _ in validation_batches(count // 10, share, 0, 1)]


def test_draws_depend_only_on_seed_epoch_and_index():
    draws = Request(np.arange(4000), seed=1, epoch=2).uniform("a", 5)
    assert np.array_equal(Request(np.array([7, 3]), seed=1, epoch=2).uniform("a", 5), draws[[7, 3]])
    others = [Request(np.arange(4000), s, e).uniform(p, 5) for s, e, p in [(2, 2, "a"), (1, 3, "a"), (1, 2, "b")]]
    columns = np.concatenate([draws, np.roll(draws, 1, 0), *others], axis=1)
    assert np.abs(np.corrcoef(columns.T) - np.eye(25)).max() < 0.07
    assert np.abs(columns.mean(0) - 0.5).max() < 0.02 and 0 <= columns.min() < columns.max() < 1


def test_hold_out():
    assert [seeding.hold_out(count, 0.25, 0).sum() for count in (0, 1, 2, 3, 8, 11)] == [0, 0, 1, 1, 2, 2]
    assert not seeding.hold_out(10, 0, 0).any()
    strata = np.repeat([0, 1, 2], [30, 1, 4])
    assert np.bincount(strata, seeding.hold_out(35, 0.1, 0, strata)).tolist() == [3, 0, 1]
    assert not np.array_equal(seeding.hold_out(50, 0.5, 0), seeding.hold_out(50, 0.5, 1))


class Augmented(Samples):
    def __init__(self, threaded):
        self.pipeline, self._threaded = Pipeline(["HorizontalFlip", {"Rotate": {"limit": 90, "p": 1}}]), threaded

    @property
    def threaded(self):
        return self._threaded

    def __len__(self):
        return 12

    def load(self, request):
        return stack(request.map(lambda index: self.pipeline(request.sample_seed(index), image=photo(16, 16))))


@pytest.mark.parametrize("threaded", [False, True])
def test_workers_change_nothing_and_leave_the_global_generator_alone(threaded):
    def epochs(workers):
        numbers = iter(range(2))

        def plan():
            epoch = next(numbers)
            return [Request(batch, epoch=epoch, threads=workers) for batch in np.arange(12).reshape(6, 2)]

        loader = Loader(Augmented(threaded), plan, 6, workers)
        images = torch.cat([batch["image"] for _ in range(2) for batch in loader])
        loader.close()
        return images

    state = torch.get_rng_state()
    images = epochs(2)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(images, epochs(0))
    assert len(images.unique(dim=0)) == 24


@pytest.mark.parametrize(
    ("step", "message"),
    [("HorizontalFlop", "Did you mean HorizontalFlip"), ({"GaussNoise": {"var_limit": 3}}, "var_limit"), (3, "write")],
)
def test_mistaken_pipeline_step(step, message):
    with pytest.raises(UserError, match=message):
        Pipeline([step])


def test_transform_objects_survive_a_checkpoint():
    import albumentations

    steps = [albumentations.OneOf([albumentations.Rotate(limit=30), albumentations.Blur()], p=1)]
    again = Pipeline([describe(step) for step in steps])
    assert np.array_equal(again(1, image=photo())["image"], Pipeline(steps)(1, image=photo())["image"])


@pytest.mark.parametrize("seed", range(10))
def test_scene_labels_fit_its_pixels(seed):
    scene = make_scene(np.random.default_rng(seed), 48, 64, (2, 4), turn=30, stretch=1.5)
    for shape in scene.shapes:
        rows, columns = np.nonzero(scene.disparity == np.float32(shape.disparity))
        drawn = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        assert np.abs(drawn - shape.box).max() < 3
    phrases = [phrase for shape in scene.shapes for phrase in scene.phrases(shape)]
    assert len(phrases) == len(set(phrases))
