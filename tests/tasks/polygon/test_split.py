import numpy as np
import pytest
import shapely

from project.data.seeding import hold_out
from project.data.split_record import SplitRecord
from project.data.store.cache import entries
from project.tasks.polygon import PolygonData
from project.tasks.polygon.shapes import moved, shift
from tests.tasks.polygon import maps
from tests.tasks.polygon.maps import grid, painted, read, town, varied, write_labels, write_raster, write_town


def ground(samples):
    """Where the pixels lie that `samples` show, in the CRS."""
    parts = []
    for index, (scene, x, y) in enumerate(zip(*map(samples.column, ("scene", "x", "y")), strict=True)):
        pixels = samples.tiles.pixels(index)
        assert not pixels[pixels[..., -1] == 0].any()
        rows, columns = np.nonzero(np.diff(pixels[..., -1] > 0, prepend=False, append=False))
        shown = shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1)
        parts += list(moved(shown, np.array(samples.scenes[scene]["transform"]) @ shift(x, y)))
    return shapely.union_all(parts)


def honouring(record, stage="fit", **settings):
    data = PolygonData("root", **{"image_size": 48, "overlap": 8, "augment": []} | settings)
    data.honour(record)
    data.setup(stage)
    return data


def test_no_training_tile_shows_a_held_out_block():
    write_town("root", 400, 300)
    data = read("root", val_fraction=0.2)
    train, val = ground(data.training), ground(data.validation)
    assert train.intersection(val).area == 0 and train.area + val.area == 400 * 300 / 4
    held = shapely.union_all([shapely.box(*unit["bounds"]) for unit in data.records["split.json"]["held_out"]])
    assert held.equals(val)
    assert ground(honouring(SplitRecord(), "validate", split="all").validation).area == 400 * 300 / 4


@pytest.mark.parametrize("settings", [{"image_size": 64, "overlap": 20}, {"resolution": 1.0}, {"values": (0, 999)}])
def test_the_held_out_ground_does_not_depend_on_settings(settings):
    write_raster("root/town.tif", painted(town(400, 304), 400, 304).astype(np.uint16))
    write_labels("root/houses.geojson", town(400, 304))
    assert ground(read("root").validation).equals(ground(read("root", **settings).validation))


def test_a_raster_that_joins_the_mosaic_moves_no_block():
    write_town("root", 400, 300)
    before = read("root", val_fraction=0.3)
    write_raster("root/a.tif", painted([], 70, 300), grid() @ shift(-70, 0))
    after = read("root", val_fraction=0.3)
    assert len(after.scenes) == 1
    assert ground(after.validation).covers(ground(before.validation))
    assert ground(after.training).covers(ground(before.training))


def test_overlapping_rasters_never_put_one_place_on_both_sides():
    houses = write_town("root", 400, 300)
    write_raster("root/later.tif", varied(painted(houses, 400, 300), 1)[:, 30:] // 2, grid() @ shift(30, 0))
    data = read("root", val_fraction=0.3, mosaic=False)
    assert data.validation and ground(data.training).intersection(ground(data.validation)).area == 0


def test_blocks_of_format_1_are_kept_through_resumes_and_other_tile_sizes():
    write_town("root", 400, 288)
    # Format 1 cut this scene into 8 x 6 blocks of one tile each. Those of the last column are 64 wide, and have two.
    held = hold_out(48, 0.2, 0).reshape(6, 8)
    rows, columns = np.nonzero(held)
    expected = shapely.union_all(
        shapely.box(48 * columns, 48 * rows, 48 * columns + 48 + 16 * (columns == 7), 48 * rows + 48)
    )
    size = int((~held).sum() + (~held[:, 7]).sum())
    record = SplitRecord(positional={"root": "", "val_fraction": 0.2, "seed": 0, "size": size})
    for _ in range(2):
        data = honouring(record, val_fraction=0.2)
        assert len(data.training) == size and ground(data.validation).equals(moved(expected, grid()))
        assert ground(honouring(record, "validate").validation).equals(moved(expected, grid()))
        record = data.split_record
    other = honouring(record, image_size=64, val_fraction=0.5).validation
    assert other is None or moved(expected, grid()).covers(ground(other))


def test_settings_leave_no_copies_and_name_their_root(monkeypatch, tmp_path):
    monkeypatch.setenv("QUINTET_CACHE", str(tmp_path / "cache"))
    write_town("root")
    first = read("root")
    count = len(entries())
    read("root", simplify=0.5, image_size=40)
    assert len(entries()) == count and maps.agreement(first.training) == 1
    assert all(entry.source.endswith("root") for entry in entries())
