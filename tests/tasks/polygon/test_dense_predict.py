"""Mapping with the dense head, and the options and outputs that both heads share."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely
from shapely.affinity import rotate

from project.tasks.polygon import Polygon
from project.tasks.polygon.dense import detection
from project.tasks.polygon.dense.network import DenseNet
from project.tasks.polygon.dense.targets import dense_targets
from project.tasks.polygon.geo.vectors import read_vectors
from project.tasks.polygon.map_scores import MapScorer, summarise
from project.tasks.polygon.shapes import as_shapes, moved, shift
from tests import support
from tests.tasks.polygon import maps
from tests.tasks.polygon.maps import grid, iou, town, write_raster

HOUSES = town(160, 160)


def reading_its_input(net, images):
    """A perfect network for imagery that is the true maps."""
    return (images / 255).logit(1e-6)


def save_model(geometry="polygons"):
    facts = {"head": "dense", "crop_size": 32, "image_size": 64, "overlap": 16, "exif": True, "geometry": geometry}
    model = Polygon("small", backbone_args={"channels": [16] * 4}, head="dense", dense_width=32, views=1, weights=None)
    model.create(facts | {"look": {"resolution": [0.5, 0.5]}}).save("model.ckpt")
    return model


def imagery(shapes, side, geometry="polygons"):
    return dense_targets(shapes, side, geometry).transpose(1, 2, 0)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(DenseNet, "forward", reading_its_input)
    write_raster("town.tif", imagery(HOUSES, 160))
    return save_model()


def run(*arguments):
    return support.run("predict", "model.ckpt", *arguments)


def test_windows_give_what_one_pass_gives(model, monkeypatch):
    rng = np.random.default_rng(0)
    corners = np.mgrid[10:380:42, 10:380:42].reshape(2, -1).T + rng.uniform(0, 5, (81, 2))
    houses = as_shapes(rotate(shapely.box(x, y, x + 26, y + 18), rng.uniform(0, 90)) for x, y in corners)
    write_raster("wide.tif", imagery(np.append(houses, shapely.box(20, 395, 400, 412)), 420))
    (whole,) = model.predict("wide.tif")
    for name, value in {"CELL": 96, "_CONTEXT": 16, "_WINDOW": 160, "_OVERLAP": 72}.items():
        monkeypatch.setattr(detection, name, value)
    (parted,) = model.predict("wide.tif")
    assert len(whole.shapes) == len(parted.shapes) == 82 and iou(whole.shapes, parted.shapes) > 0.999


def test_roads_stay_connected_across_seams(model, monkeypatch):
    roads = as_shapes(shapely.LineString(line) for line in ([(0, 90), (400, 310)], [(200, 200), (120, 400)]))
    write_raster("roads.tif", imagery(roads, 400, "lines"))
    for name, value in {"CELL": 96, "_WINDOW": 160, "_OVERLAP": 72}.items():
        monkeypatch.setattr(detection, name, value)
    found = moved(save_model("lines").predict("roads.tif")[0].shapes, np.linalg.inv(grid()))
    comparison = MapScorer("lines", 0, [0.5, 0.5]).compare(0, found, roads, shapely.box(0, 0, 400, 400))
    assert len(found) == 3 and summarise([comparison])["apls"] > 0.97


@pytest.mark.parametrize("name", ["map.shp", "map.fgb", "map.gpkg", "map.geojson"])
def test_each_format_in_another_crs_has_areas_on_the_ground(model, name):
    from pyogrio import raw

    run("town.tif", "-o", name, "--crs", "EPSG:3857").succeeded()
    meta, _, _, columns = raw.read(name)
    assert meta["crs"] == "EPSG:3857" and iou(read_vectors([Path(name)]).to(maps.UTM), moved(HOUSES, grid())) > 0.99
    assert columns[list(meta["fields"]).index("area")] == pytest.approx(35 / 0.9996**2, abs=0.01)
    assert not list(Path().glob(".partial*"))


def test_a_mask_and_probabilities(model):
    import rasterio

    run("town.tif", "-o", "mask.tif", "--probabilities", "maps.tif").succeeded()
    with rasterio.open("mask.tif") as mask, rasterio.open("maps.tif") as found, rasterio.open("town.tif") as image:
        assert (mask.read(1) == image.read(1)).all() and (found.read() == image.read()).all()
        assert mask.transform == found.transform == image.transform and mask.crs == image.crs


def test_an_area_of_interest_keeps_buildings_whole_and_min_area_is_in_square_metres(model):
    far = as_shapes([shapely.box(400, 400, 420, 420), shapely.box(440, 400, 470, 420), shapely.box(20, 20, 50, 50)])
    write_raster("wide.tif", imagery(far, 520))
    area = as_shapes([shapely.box(405, 380, 500, 440)])
    maps.write_labels("area.geojson", area)
    degrees = ",".join(map(str, maps.to_crs(moved(area, grid()), maps.UTM, "EPSG:4326")[0].bounds))
    for given in ("area.geojson", degrees):
        assert iou(model.predict("wide.tif", area=given)[0].shapes, moved(far[:2], grid())) > 0.999
    run("wide.tif", "-o", "map.gpkg", "--area", "area.geojson", "--min-area", "120", "--draw", "pictures").succeeded()
    assert iou(read_vectors([Path("map.gpkg")]).shapes, moved(far[1], grid())) > 0.999


def test_nodata_and_no_mosaic(model):
    pixels = imagery(HOUSES, 160).copy()
    pixels[:, 64:] = 255
    write_raster("east.tif", pixels, grid() @ shift(160, 0))
    assert "Found 35 polygons" in run("town.tif", "east.tif", "-o", "a.gpkg", "--nodata", "255").succeeded().text
    run("town.tif", "east.tif", "-o", "mask.tif", "--no-mosaic").succeeded()
    assert Path("mask-2.tif").exists()


def test_bad_options_are_named_before_any_work(model):
    Path("mine.dbf").write_text("mine")
    run("town.tif", "-o", "mine.shp").refused("mine.dbf exists")
    run("town.tif", "-o", "a.gpkg", "--crs", "Nepal").refused("--crs Nepal")
    run("town.tif", "-o", "a.gpkg", "--area", "1,2,3,4").refused("lies on the imagery")
    run("town.tif", "-o", "a.gpkg", "--area", "here").refused("WEST,SOUTH")
    run(".", "-o", "town.tif", "--overwrite").refused("is an input")
    run("town.tif", "-o", "a.tif", "--crs", "EPSG:4326").refused("own grid")
    assert not list(Path().glob("a.*"))


def peak_memory(width, height):
    """The peak in MB of a new process that maps repeated patches. Each building must come out once."""
    import rasterio

    houses = as_shapes(
        rotate(shapely.box(x, y, x + 90, y + 50), x + y) for x in range(40, 900, 330) for y in range(60, 900, 330)
    )
    patch, corners = dense_targets(houses, 1000, "polygons"), np.mgrid[:width:1000, :height:1000].reshape(2, -1).T
    place = {"crs": maps.UTM, "transform": rasterio.Affine(*grid()[:2].ravel()), "tiled": True, "compress": "packbits"}
    with rasterio.open("big.tif", "w", "GTiff", width, height, 3, dtype="uint8", **place) as file:
        for x, y in corners[corners[:, 1].argsort(kind="stable")]:
            file.write(patch, window=((y, y + 1000), (x, x + 1000)))
    save_model()
    script = (
        "import runpy; from project.tasks.polygon.dense.network import DenseNet;"
        "DenseNet.forward = lambda net, images: (images / 255).logit(1e-6);"
        "runpy.run_module('project.predict', run_name='__main__');"
        "print(int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]) // 1024)"
    )
    command = [sys.executable, "-c", script, "model.ckpt", "big.tif", "-o", "big.gpkg", "--overwrite"]
    peak = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])
    found = moved(read_vectors([Path("big.gpkg")]).shapes, np.linalg.inv(grid()))
    truth = np.concatenate([moved(houses, shift(*corner)) for corner in corners])
    scores = summarise([MapScorer("polygons", 50, None).compare(0, found, truth, shapely.box(0, 0, width, height))])
    assert scores["building_f1"] == 1 and scores["corners"] == 4 and scores["iou"] > 0.97
    print(f"{width} x {height}: {len(found)} of {len(truth)} buildings, peak {peak} MB")
    return peak


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_dense_heads_memory_does_not_grow_with_the_raster():
    """What is kept is a row of cells, so it is the width that counts."""
    assert peak_memory(20_000, 3000) < 1.2 * peak_memory(2000, 2000)
