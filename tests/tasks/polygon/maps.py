"""Small maps for the tests, and a stand-in for a perfect network."""

import copy
import functools
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import torch

from project.tasks.polygon import Polygon, PolygonData
from project.tasks.polygon.decoding.decode import decode
from project.tasks.polygon.geo.mosaic import origins
from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.shapes import as_shapes, clipped, moved, shift
from project.tasks.polygon.tokens import Vocabulary
from tests import support

UTM, EAST, NORTH = "EPSG:32633", 500_000.0, 5_000_000.0
SMALL = {"backbone": "small", "weights": None, "slots": 8, "width": 16, "layers": 2, "heads": 2, "feedforward": 32}


def cases(kind):
    """Run a test on each of the original's cases of one kind, as `given`, `expected` and `tolerance`."""
    found = support.reference("polygon")[kind]
    rows = [(case["input"], case["output"], case["abs_tol"]) for case in found.values()]
    return pytest.mark.parametrize(("given", "expected", "tolerance"), rows, ids=list(found))


def small_model(size=32, geometry="polygons", profile=None, **changes):
    model = Polygon(**SMALL | {"score_widths": (8, 8)} | changes)
    facts = {"image_size": size, "overlap": size // 4, "exif": True, "geometry": geometry, "look": profile or {}}
    return model.create(facts | {"slots": model.settings.slots, "bins": size + 1})


def grid(metres=0.5, east=EAST, north=NORTH):
    return np.array([[metres, 0, east], [0, -metres, north], [0, 0, 1]])


def painted(shapes, width, height):
    """Bright shapes on a dark ground."""
    inside = shapely.contains_xy(shapely.union_all(shapes), *(np.mgrid[:height, :width][::-1] + 0.5))
    return np.repeat(np.where(inside, 220, 40).astype(np.uint8)[..., None], 3, 2)


def varied(pixels, seed):
    """The same picture with faint noise, so that it counts as another image."""
    return pixels + np.random.default_rng(seed).integers(0, 4, pixels.shape, np.uint8)


def write_raster(path, pixels, transform=None, crs=UTM, **options):
    import rasterio

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    place = {"crs": crs, "transform": rasterio.Affine(*(grid() if transform is None else transform)[:2].ravel())}
    with rasterio.open(path, "w", "GTiff", *bands.shape[::-1], dtype=bands.dtype, **place, **options) as file:
        file.write(bands)


def to_crs(shapes, source, target):
    from rasterio.warp import transform

    return shapely.transform(shapes, lambda points: np.column_stack(transform(source, target, *points.T)))


def write_geojson(path, shapes, crs=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    features = [{"type": "Feature", "properties": {}, "geometry": shape.__geo_interface__} for shape in shapes]
    named = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    Path(path).write_text(json.dumps({"type": "FeatureCollection", **named, "features": features}, indent=1))


def write_labels(path, shapes, transform=None):
    """Shapes in a raster's pixels, as GeoJSON in WGS 84."""
    write_geojson(path, to_crs(moved(shapes, grid() if transform is None else transform), UTM, "EPSG:4326"))


def town(width=160, height=128, pitch=32):
    """A house of 14 x 10 pixels in every square of `pitch`."""
    corners = [(x, y) for y in range(9, height - 10, pitch) for x in range(7, width - 14, pitch)]
    return as_shapes(shapely.box(x, y, x + 14, y + 10) for x, y in corners)


def write_town(root, width=160, height=128):
    houses = town(width, height)
    write_raster(Path(root) / "town.tif", painted(houses, width, height))
    write_labels(Path(root) / "houses.geojson", houses)
    return houses


def read(root, **settings):
    data = PolygonData(root, **{"image_size": 48, "overlap": 8, "augment": []} | settings)
    data.setup("fit")
    return data


def agreement(tiles):
    """The IoU of the tiles' labels with their bright pixels."""
    shared = either = 0
    for index in range(len(tiles)):
        bright = cv2.cvtColor(tiles.image(index), cv2.COLOR_RGB2GRAY) > 130
        labelled = painted(tiles.shapes(index), *bright.shape)[..., 0] > 130
        shared, either = shared + (bright & labelled).sum(), either + (bright | labelled).sum()
    return shared / either


def through_tokens(shapes, vocabulary, geometry="polygons"):
    """What a perfect network would find in a tile with these labels."""
    return vocabulary.assemble(*vocabulary.encode(shapes), np.ones(vocabulary.slots), geometry)


def restitched(shapes, width, height, size=64, overlap=12, geometry="polygons", change=lambda found: found):
    vocabulary, xs, ys = Vocabulary(size, size + 1, 200), origins(width, size, overlap), origins(height, size, overlap)
    tiles = (
        (x, y, change(through_tokens(clipped(moved(shapes, shift(-x, -y)), square, geometry), vocabulary, geometry)))
        for square in [shapely.box(0, 0, size, size)]
        for y in ys
        for x in xs
    )
    return as_shapes(shape for shape, _ in Stitcher(xs, ys, size, 1.0, geometry, 10).stitch(tiles))


def iou(first, second):
    first, second = shapely.union_all(first), shapely.union_all(second)
    return first.intersection(second).area / first.union(second).area


def varied_network(slots, count):
    """A network and `count` images, of which most end early, at different steps, and a few fill all the slots."""
    return copy.deepcopy(_varied_network(slots, count))


@functools.cache
def _varied_network(slots, count):
    torch.manual_seed(0)
    net = small_model(slots=slots).net.eval().requires_grad_(False)
    net.backbone[-2].weight *= 200  # so that the image matters,
    net.decoder.positions *= 50  # and the position
    images = torch.rand(count, 3, 32, 32) * torch.rand(count, 3, 1, 1)
    net.decoder.output.bias[net.vocabulary.eos] -= 3
    for _ in range(200):
        lengths = [len(net.vocabulary.vertices(tile.tokens)) for tile in decode(net, images)]
        if len(set(lengths)) > 2 and 0 < lengths.count(slots) <= count // 3:
            return net, images
        net.decoder.output.bias[net.vocabulary.eos] += 0.05
    raise AssertionError("the tiles do not end at different steps")


def assert_same_tiles(tiles, expected, tolerance=1e-5):
    for ours, theirs in zip(tiles, expected, strict=True):
        assert ours.tokens.tolist() == theirs.tokens.tolist()
        np.testing.assert_allclose(ours.confidence, theirs.confidence, atol=tolerance)
        np.testing.assert_allclose(ours.links, theirs.links, atol=tolerance)
