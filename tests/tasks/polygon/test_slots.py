"""Pix2Poly's vertex slots follow the data, so that no default drops a shape from a target."""

import itertools

import pytest
import shapely
import torch
from torch.utils.data import DataLoader, IterableDataset

import project
from project.errors import UserError
from project.tasks.polygon import Polygon, PolygonData, collate
from project.tasks.polygon.shapes import as_shapes
from tests import support
from tests.engine.test_habits import stock
from tests.tasks.polygon import maps

NETWORK = {name: value for name, value in maps.SMALL.items() if name != "slots"}


def new_model(**changes):
    return Polygon(**NETWORK | {"score_widths": (4,), "sinkhorn_steps": 2, "layers": 1} | changes)


def huts(count):
    return [shapely.box(x, y, x + 3, y + 3) for x, y in itertools.product(range(1, 61, 5), repeat=2)][:count]


def loader(*counts):
    return DataLoader([(torch.rand(3, 64, 64), huts(count)) for count in counts], collate_fn=collate)


@pytest.mark.parametrize(("setting", "count", "slots"), [(None, 5, 192), (None, 60, 264), ("auto", 5, 24)])
def test_every_shape_is_in_its_target(setting, count, slots, messages):
    stock().fit(model := new_model(**{"slots": setting} if setting else {}), loader(1, count))
    assert model.facts["slots"] == slots
    tokens = model.convert_batch(next(iter(loader(count))))["tokens"][0].numpy()
    assert len(model.net.vocabulary.vertices(tokens)) == 4 * count
    assert not any("whole shapes" in line for line in messages)


def test_crowded_files_get_more_slots(messages):
    houses = as_shapes(huts(70))
    maps.write_raster("root/town.tif", maps.painted(houses, 64, 64), maps.grid())
    maps.write_labels("root/houses.geojson", houses, maps.grid())
    data = PolygonData(root="root", image_size=64, overlap=8, val_fraction=0, augment=[])
    stock().fit(model := new_model(), data)
    assert data.training.vertex_counts().max() == 280 <= model.facts["slots"]
    assert not any("whole shapes" in line for line in messages)


def test_a_tile_past_the_limit_is_refused_unless_the_slots_are_given():
    with pytest.raises(UserError, match=r"520 vertices.*data.simplify"):
        stock().fit(new_model(), loader(130))
    stock().fit(model := new_model(slots=520), loader(130))
    assert model.net.vocabulary.slots == 520


def test_ranks_with_different_tiles_build_the_same_network():
    def fit():
        trainer = stock(devices=2, strategy="ddp", use_distributed_sampler=False)
        trainer.fit(model := new_model(slots="auto"), loader(2 + 8 * trainer.global_rank))
        return model.facts["slots"]

    assert support.Forked(fit, 2).wait() == [48, 48]


def test_an_endless_stream_is_not_counted():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.repeat((torch.rand(3, 64, 64), huts(2)))

    stock(limit_train_batches=1).fit(model := new_model(), DataLoader(Endless(), collate_fn=collate))
    assert model.facts["slots"] == 192


def test_a_checkpoint_resumes_with_its_own_slots():
    (trainer := stock()).fit(new_model(slots=192), loader(60))
    trainer.save_checkpoint("first.ckpt")
    (trainer := stock(max_epochs=2)).fit(model := new_model(), loader(60), ckpt_path="first.ckpt")
    assert (trainer.global_step, model.facts["slots"], model.net.vocabulary.slots) == (2, 192, 192)


def test_a_warm_start_grows_and_keeps_its_positions(messages):
    stock().fit(first := new_model(slots=8), loader(2))
    first.save("first.ckpt")
    untouched = {"weights": "first.ckpt", "optimizer": {"lr": 1e-12}}
    stock().fit(model := new_model(**untouched), loader(10))
    assert model.facts["slots"] == 48 and model.net.decoder.positions.shape[1] == 97
    torch.testing.assert_close(model.net.decoder.positions[:, :17], first.net.decoder.positions)
    assert not any("initial values" in line for line in messages)
    stock().fit(model := project.load("first.ckpt", slots="auto"), loader(10))
    assert model.net.vocabulary.slots == 48


def test_predict_says_when_a_tile_fills_the_slots(messages):
    model, (photo,) = maps.small_model(), support.write_photos("photos", 1)
    for bias, warnings in ((99, 0), (-99, 1)):
        model.net.decoder.output.bias.data[model.net.vocabulary.eos] = bias
        model.predict(photo)
        assert sum("fills all 8" in line for line in messages) == warnings
