import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from project.tasks.polygon import predict
from project.tasks.polygon.decoding.decode import Decoded
from project.tasks.polygon.geo.vectors import coco_labels, read_vectors
from project.tasks.polygon.shapes import mask_shapes, moved, shift, zoom
from tests import support
from tests.tasks.polygon import maps
from tests.tasks.polygon.maps import grid, iou, painted, small_model, town, write_raster

HOUSES = town()
PIXELS = painted(HOUSES, 160, 128)
LOOK = {"resolution": [0.5, 0.5], "values": [[0, 2550]] * 3}


@pytest.fixture
def model(monkeypatch):
    """A checkpoint whose network is replaced by a tracer of bright pixels, so that the right answer is known."""

    def trace(net, images, search):
        for image in images.numpy():
            shapes = mask_shapes(image[0] > 130, model.facts["geometry"], 1.0)
            tokens, successors = net.vocabulary.encode(shapes)
            yield Decoded(tokens, np.full(32, 0.75), np.eye(32)[successors])

    monkeypatch.setattr(predict, "decode", trace)
    model = small_model(48, profile=LOOK, slots=32, min_area=10)
    model.save("model.ckpt")
    return model


def run(*arguments):
    return support.run("predict", "model.ckpt", *arguments)


@pytest.mark.parametrize(("name", "crs"), [("map.gpkg", maps.UTM), ("map.geojson", "EPSG:4326")])
def test_a_mosaic_becomes_one_georeferenced_map(model, name, crs):
    write_raster("images/a.tif", PIXELS[:, :78])
    write_raster("images/b.tif", PIXELS[:, 78:], grid() @ shift(78, 0))
    assert "Found 20 polygons" in run("images", "-o", name, "--draw", "pictures").succeeded().text
    written = read_vectors([Path(name)])
    assert written.crs == crs and len(written.shapes) == 20 and iou(written.to(maps.UTM), moved(HOUSES, grid())) > 0.999
    assert shapely.is_ccw(shapely.get_exterior_ring(written.shapes)).all()
    assert np.array(Image.open("pictures/a-outlines.png"))[9, 7].tolist() == [255, 230, 0]
    run("images", "-o", name).refused("exists")
    run("images", "-o", name, "--overwrite", "--min-confidence", "0.8").succeeded()
    assert len(read_vectors([Path(name)]).shapes) == 0


def test_coco_is_in_each_files_own_pixels(model):
    write_raster("fine.tif", PIXELS.repeat(2, 0).repeat(2, 1), grid(0.25))
    run("fine.tif", "-o", "found.json").succeeded()
    content = json.loads(Path("found.json").read_text())
    assert iou(coco_labels("found.json", content)["fine.tif"].shapes, moved(HOUSES, zoom(2, 2))) > 0.97
    assert {entry["score"] for entry in content["annotations"]} == {0.75}


@pytest.mark.parametrize("gain", [10, 250])
def test_other_resolutions_projections_and_depths_are_matched(model, gain):
    mercator = grid(0.1, 1_669_792, 5_621_521)  # 7 cm on the ground, at 45 degrees north
    houses = moved(HOUSES, zoom(7, 7))
    write_raster("deep.tif", painted(houses, 1120, 896) * np.uint16(gain), mercator, "EPSG:3857")
    (found,) = model.predict("deep.tif")
    assert found.crs == "EPSG:3857" and len(found.shapes) == 20 and iou(found.shapes, moved(houses, mercator)) > 0.9


def test_photos_arrays_and_tiny_images(model):
    Image.fromarray(PIXELS.repeat(3, 0).repeat(3, 1)).save("photo.png")
    (found,) = model.predict("photo.png", resolution=0.5 / 3)
    assert found.crs is None and iou(found.shapes, moved(HOUSES, zoom(3, 3))) > 0.99
    whole, tiny, empty = model.predict([PIXELS, PIXELS[:20, :18], np.zeros((1, 1, 3), np.uint8)], batch_size=5)
    assert len(whole.shapes) == 20 and tiny.shapes[0].bounds == (7, 9, 18, 19) and len(empty.shapes) == 0


def test_a_world_file_places_a_photo(model):
    Image.fromarray(PIXELS).save("photo.png")
    Path("photo.pgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n")
    assert iou(model.predict("photo.png")[0].shapes, moved(HOUSES, grid())) > 0.999


def test_nothing_is_found_in_nodata(model):
    pixels = PIXELS.copy()
    pixels[:, 64:] = 255
    write_raster("half.tif", pixels, nodata=255)
    assert iou(model.predict("half.tif")[0].shapes, moved(town(64), grid())) > 0.999


def test_each_crs_gets_a_layer(model):
    import pyogrio

    write_raster("a.tif", PIXELS)
    write_raster("b.tif", PIXELS, crs="EPSG:32634")
    Image.fromarray(PIXELS).save("c.png")
    run("a.tif", "b.tif", "c.png", "-o", "map.gpkg").succeeded()
    layers = [pyogrio.read_info("map.gpkg", layer) for layer in range(3)]
    assert [(info["crs"], info["features"]) for info in layers] == [(maps.UTM, 20), ("EPSG:32634", 20), (None, 20)]
    run("a.tif", "c.png", "-o", "map.geojson").refused("c.png has no CRS")


def test_roads_are_written_as_lines(model):
    road = shapely.LineString([(0, 30.5), (160, 30.5)])
    write_raster("road.tif", painted([road.buffer(2.5)], 160, 128))
    model.facts["geometry"] = "lines"
    model.save("model.ckpt")
    run("road.tif", "-o", "roads.gpkg").succeeded()
    (line,) = read_vectors([Path("roads.gpkg")]).shapes
    assert line.hausdorff_distance(moved(road, grid())) < 0.5
    run("road.tif", "-o", "roads.json").refused("COCO has no lines")


def test_bad_input_is_named_and_leaves_no_output(model):
    write_raster("images/good.tif", PIXELS)
    Path("images/bad.tif").write_text("text")
    assert "bad.tif" in run("images", "-o", "map.geojson").succeeded().text
    run("images/bad.tif", "-o", "other.gpkg").refused("bad.tif")
    run("images/good.tif", "-o", "other.gpkg", "--bands", "4,3,2").refused("3 bands", "--bands")
    run("images/good.tif", "-o", "other.gpkg", "--bands", "red").refused("--bands")
    os.truncate("images/good.tif", 40_000)
    run("images/good.tif", "-o", "other.gpkg").refused("good.tif")
    assert not list(Path().glob("*other*"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_does_not_grow_with_the_raster():
    """The network is as small as can be, and lists one triangle in each tile, so that the output grows too."""
    import rasterio

    small_model(224, profile=LOOK, slots=3, layers=1, backbone_args={"channels": (1, 1, 1, 4)}).save("model.ckpt")
    script = (
        "import runpy, numpy, project.tasks.polygon.predict as p; real = p.decode;"
        "fixed = {'tokens': numpy.array([225, 40, 40, 220, 40, 99, 220, 226]), 'links': numpy.eye(3)[[1, 2, 0]]};"
        "p.decode = lambda *given: [tile._replace(**fixed) for tile in real(*given)];"
        "runpy.run_module('project.predict', run_name='__main__');"
        "print(int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]) // 1024)"
    )
    patch, peaks = support.photo(2000, 2000).transpose(2, 0, 1), {}
    for side in (2000, 20_000):
        place = {"crs": maps.UTM, "transform": rasterio.Affine(*grid()[:2].ravel()), "tiled": True}
        with rasterio.open("big.tif", "w", "GTiff", side, side, 3, dtype="uint8", **place) as file:
            for y, x in 2000 * np.array(list(np.ndindex(side // 2000, side // 2000))):
                file.write(patch, window=((y, y + 2000), (x, x + 2000)))
        command = [sys.executable, "-c", script, "model.ckpt", "big.tif", "-o", f"{side}.gpkg"]
        peaks[side] = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1])
        assert len(read_vectors([Path(f"{side}.gpkg")]).shapes) >= (side // 168) ** 2
        os.remove("big.tif")
    print(f"peak memory in MB, by raster side: {peaks}")
    assert peaks[20_000] < 1.2 * peaks[2000]
