import json
import os
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from project.data.samples import Request
from project.errors import UserError
from project.tasks.polygon.geo.tiling import Tiler
from project.tasks.polygon.rotation import RotateToFit, fitted_rotation
from project.tasks.polygon.shapes import as_shapes, moved, paths, shift, vertex_count, zoom
from project.tasks.polygon.tokens import Vocabulary
from tests.tasks.polygon import maps
from tests.tasks.polygon.maps import agreement, grid, painted, read, town, write_labels, write_raster, write_town

HOUSES = town()
PIXELS = painted(HOUSES, 160, 128)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_ogr(path, shapes, crs, **options):
    from pyogrio import raw

    raw.write(path, shapely.to_wkb(shapes), [], [], geometry_type="Polygon", crs=crs, **options)


def scenes_of(data, tiles):
    return sorted({Path(data.scenes[scene]["name"]).stem for scene in tiles.column("scene")})


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:3035", maps.UTM])
@pytest.mark.parametrize("name", ["houses.GeoJSON", "houses.gpkg", "houses.shp", "houses.json"])
def test_vectors_of_any_format_and_crs_land_on_their_roofs(name, crs):
    write_raster("root/town.TIF", PIXELS)
    shapes = maps.to_crs(moved(HOUSES, grid()), maps.UTM, crs)
    (maps.write_geojson if "json" in name.lower() else write_ogr)(f"root/{name}", shapes, crs)
    assert agreement(read("root").training) == 1


def test_adjoining_rasters_are_one_mosaic_even_at_other_resolutions():
    write_raster("root/a.tif", PIXELS[:, :78])
    write_raster("root/b.tif", PIXELS[:, 78:].repeat(2, 0).repeat(2, 1), grid() @ shift(78, 0) @ zoom(0.5, 0.5))
    write_labels("root/houses.geojson", np.append(HOUSES, shapely.box(150, 0, 190, 6)))
    data = read("root", val_fraction=0)
    assert [scene["size"] for scene in data.scenes] == [[128, 160]] and agreement(data.training) > 0.97
    assert max(shape.bounds[2] for i in range(len(data.training)) for shape in data.training.shapes(i)) <= 48
    assert len(read("root", mosaic=False).scenes) == 2


def test_a_rotated_raster_keeps_its_labels():
    turned = grid() @ np.array([[0.8, 0.6, 0], [-0.6, 0.8, 0], [0, 0, 1]])
    write_raster("root/town.tif", PIXELS, turned)
    write_labels("root/houses.geojson", HOUSES, turned)
    assert agreement(read("root").training) == 1


def test_deep_bands_and_nodata():
    deep = np.dstack([np.full((128, 160), 7), *(100 + 8 * PIXELS.astype(int).T).transpose(0, 2, 1)]).astype(np.uint16)
    deep[:, :14] = 65535
    write_raster("root/town.tif", deep, nodata=65535)
    write_labels("root/houses.geojson", HOUSES)
    data = read("root", bands=[4, 3, 2], val_fraction=0)
    assert data.profile.values == [[420, 1860]] * 3 and agreement(data.training) == 1
    assert shapely.total_bounds(data.training.shapes(0))[0] == pytest.approx(14)
    assert read("root", bands=[2], values=(0, 1860)).training.image(0).max() == 255
    with pytest.raises(UserError, match="4 bands"):
        read("root", bands=[5, 3, 2])


def test_fine_imagery_is_coarsened_until_buildings_fit():
    write_raster("root/drone.tif", painted(moved(HOUSES, zoom(6, 6)), 960, 768), grid(0.03))
    write_labels("root/houses.geojson", HOUSES, grid(0.18))
    data = read("root")
    assert data.profile.resolution[0] == pytest.approx(14 * 0.18 / 16, rel=0.01) and agreement(data.training) > 0.93
    assert read("root", resolution=0.36).scenes[0]["size"] == [64, 80]
    assert read("root", resolution="native").scenes[0]["size"] == [768, 960]


def test_other_imagery_is_made_to_look_like_the_models():
    write_town("root")
    data = read("root")
    data.adopt(maps.small_model(48, profile={"resolution": [0.25, 0.25]}).facts)
    assert data.scenes[0]["size"] == [256, 320] and agreement(data.training) > 0.97
    with pytest.raises(UserError, match="draws lines"):
        data.adopt(maps.small_model(48, "lines").facts)


def test_area_limits_the_work():
    write_raster("root/town.tif", painted(town(480, 300), 480, 300))
    write_labels("root/houses.geojson", HOUSES)
    write_labels("root/mapped.geojson", as_shapes([shapely.box(0, 0, 160, 128)]))
    data = read("root", area="mapped.geojson")
    assert agreement(data.training) == 1 and data.training.tiles.data_outline(0).bounds[2] == pytest.approx(
        160, abs=0.01
    )
    with pytest.raises(UserError, match=r"Several files.*labels_path"):
        read("root")
    assert read("root", labels_path="root/houses.geojson").training


def test_holes_and_parts_survive():
    court = shapely.box(4, 4, 30, 30) - shapely.box(12, 12, 22, 22)
    feature = shapely.MultiPolygon([court, shapely.box(34, 34, 44, 44)])
    write_raster("root/one.tif", painted([feature], 48, 48))
    write_labels("root/one.geojson", as_shapes([feature, feature]))
    shapes = read("root", resolution="native").training.shapes(0)
    assert vertex_count(shapes) == 12 and maps.iou(shapes, feature) > 0.9999


def test_labels_that_miss_the_imagery_show_both_extents():
    write_raster("root/town.tif", PIXELS)
    write_labels("root/houses.geojson", HOUSES, grid(east=600_000))
    with pytest.raises(UserError, match=r"houses.geojson.*x 600003.5 to.*imagery spans x 500000 to 500080"):
        read("root")
    maps.write_geojson("root/houses.geojson", moved(HOUSES, grid()))
    with pytest.raises(UserError, match=r"houses.geojson.*500003.5.*CRS"):
        read("root")


def test_inria_as_downloaded():
    for number, name in enumerate(["austin1", "austin6", "tyrol-w5", "tyrol-w15"]):
        write_raster(f"root/train/images/{name}.tif", maps.varied(PIXELS, number), grid(east=maps.EAST + 80 * number))
        save(f"root/train/gt/{name}.tif", 255 * (PIXELS[..., 0] > 130).astype(np.uint8))
    write_raster("root/test/images/innsbruck1.tif", PIXELS)
    data = read("root")
    assert scenes_of(data, data.validation) == ["austin1", "tyrol-w5"] and agreement(data.training) > 0.97
    assert scenes_of(data, data.training) == ["austin6", "tyrol-w15"]


def test_a_region_beside_masks_is_not_taken_for_labels():
    write_raster("root/town.tif", PIXELS)
    save("root/town_mask.png", (PIXELS[..., 0] > 130).astype(np.uint8))
    write_labels("root/region.geojson", as_shapes([shapely.box(0, 0, 100, 100)]))
    with pytest.raises(UserError, match=r"Both.*region.geojson.*data.area"):
        read("root")
    assert agreement(read("root", area="region.geojson").training) > 0.97


def test_whu_as_downloaded():
    for place, split in enumerate(["train", "val", "test"]):
        save(f"root/{split}/image/1.tif", np.roll(PIXELS, 3 * place, 0))
        save(f"root/{split}/label/1.tif", np.roll(PIXELS, 3 * place, 0)[..., 0] > 130)
    (data := read("root")).setup("test")
    data = data.for_testing()
    assert {data.scenes[scene]["split"] for scene in data.validation.column("scene")} == {"test"}
    assert agreement(data.validation) > 0.97


def test_spacenet_as_downloaded():
    for number in range(7):
        place = grid(east=maps.EAST + 80 * number)
        for kind in ("RGB-PanSharpen", "MUL"):
            write_raster(f"root/{kind}/{kind}_AOI_2_Vegas_img{number}.tif", PIXELS * np.uint16(number + 1), place)
        write_labels(
            f"root/geojson/buildings/buildings_AOI_2_Vegas_img{number}.geojson", HOUSES[: 20 * (number != 3)], place
        )
    data = read("root", mosaic=False, hold_out="first", val_fraction=0.15, values="scene")
    assert scenes_of(data, data.validation) == ["RGB-PanSharpen_AOI_2_Vegas_img0"] and len(data.scenes) == 7
    assert agreement(data.validation) == 1 and len(read("root").scenes) == 1


def test_massachusetts_as_downloaded():
    from pyogrio import raw

    for place, split in enumerate(["train", "valid", "test"]):
        write_raster(f"root/{split}/sat/{place}_15.tiff", maps.varied(PIXELS, place), grid(east=maps.EAST + 80 * place))
        save(f"root/{split}/map/{place}_15.tif", PIXELS[..., 0])
    road = moved(shapely.LineString([(0, 20), (480, 30)]), grid())
    raw.write("root/roads.shp", shapely.to_wkb([road]), [], [], geometry_type="LineString", crs=maps.UTM)
    data = read("root")
    assert data.kind == "lines" and scenes_of(data, data.validation) == ["1_15"]
    assert data.validation.shapes(0)[0].bounds == pytest.approx((0, 23.333, 48, 24.333), abs=0.01)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["{}/annotation.json", "annotations/instances_{}.json"])
def test_coco_tiles(name):
    from pycocotools import mask

    court, shed = shapely.box(4, 4, 30, 30) - shapely.box(12, 12, 22, 22), shapely.box(34, 34, 44, 44)
    code = mask.encode(np.asfortranarray(painted([shed], 48, 48)[..., 0] > 130))
    outlines = [[ring.ravel().tolist() for ring in paths(court)], code | {"counts": code["counts"].decode()}, []]
    for seed, split in enumerate(("train", "val")):
        save(f"root/{split}/images/a.png", maps.varied(painted([court, shed], 48, 48), seed))
        save(f"root/{split}/images/b.png", maps.varied(painted([], 48, 48), seed))
        content = {"images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "b.png"}]}
        content["annotations"] = [{"image_id": 1 + (not rings), "segmentation": rings} for rings in outlines]
        Path("root", name.format(split)).parent.mkdir(exist_ok=True)
        Path("root", name.format(split)).write_text(json.dumps(content))
    data = read("root", resolution="native")
    assert data.training.column("vertices").tolist() == [12, 0] and agreement(data.validation) == 1
    assert all(f"/{scene['split']}/" in scene["name"] for scene in data.scenes)


def test_tiles_are_cut_once_and_again_when_a_file_changes(monkeypatch):
    write_town("root")
    cuts, cut = [], Tiler.cut
    monkeypatch.setattr(Tiler, "cut", lambda *arguments: cuts.append(cut(*arguments)))
    before = read("root", val_fraction=0).training.column("vertices").sum()
    read("root", val_fraction=0, seed=1)
    assert len(cuts) == 1
    write_labels("root/houses.geojson", HOUSES[:3])
    assert read("root", val_fraction=0).training.column("vertices").sum() < before
    assert sorted(os.listdir("root")) == ["houses.geojson", "town.tif"]


def test_crowded_tiles_are_counted(messages):
    write_town("root")
    read("root").adopt(maps.small_model(48, slots=6).facts)
    assert any("tiles have more than 6 vertices" in line for line in messages)


def test_damaged_files(messages):
    for number in range(101):
        save(f"root/train/images/{number}.png", maps.varied(PIXELS[:24, :24], number))
        save(f"root/train/masks/{number}.png", PIXELS[:24, :24, 0] > 130)
    save("root/val/images/0.png", PIXELS)
    save("root/val/masks/0.png", PIXELS[..., 0] > 130)
    Path("root/train/images/7.png").write_bytes(b"broken")
    data = read("root")
    assert len(data.training) == 100 and [Path(path).name for path in data.problems] == ["7.png"]
    Path("root/val/masks/0.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"validation files.*masks/0.png"):
        read("root")


@pytest.mark.parametrize(
    ("spoil", "settings", "words"),
    [
        (lambda: os.remove("root/houses.geojson"), {}, "no labels"),
        (lambda: os.remove("root/town.tif"), {}, "no imagery"),
        (lambda: Path("root/houses.geojson").write_text("{"), {}, "houses.geojson is not valid JSON"),
        (lambda: Path("root/houses.geojson").write_text('{"features": [7]}'), {}, "at feature 1"),
        (lambda: os.truncate("root/town.tif", 3000), {}, "Cannot read.*town.tif"),
        (lambda: Path("root/town.tif").write_text("text"), {}, "Cannot read.*town.tif"),
        (lambda: save("root/photo.png", PIXELS), {}, "photo.png has no georeference"),
        (lambda: None, {"area": "nowhere.gpkg"}, "data.area"),
        (lambda: None, {"overlap": 30}, "data.overlap"),
        (lambda: None, {"resolution": 0.01}, "finer imagery"),
        (lambda: None, {"val_pattern": "("}, "data.val_pattern"),
        (lambda: None, {"geometry": "lines"}, "No lines of"),
    ],
)
def test_mistakes_are_named(spoil, settings, words):
    write_town("root")
    spoil()
    with pytest.raises(UserError, match=words):
        read("root", **settings)


def test_a_geopackage_of_several_layers_needs_one_named():
    write_raster("root/town.tif", PIXELS)
    for layer, shapes in (("houses", HOUSES), ("fields", HOUSES[:1])):
        write_ogr("root/map.gpkg", moved(shapes, grid()), maps.UTM, layer=layer)
    with pytest.raises(UserError, match=r"houses, fields.*data.layer"):
        read("root")
    assert agreement(read("root", layer="houses").training) == 1


@maps.cases("augmentation")
def test_the_rotation_is_the_originals(given, expected, tolerance):
    points = np.array(given["yx"], np.float32)[:, ::-1]
    turned = RotateToFit(whole_pixels=True).apply_to_keypoints(points, given["degrees"], shape=(224, 224))
    assert fitted_rotation(given["degrees"], 224)[1] == expected["canvas"][0]
    np.testing.assert_allclose(turned[:, ::-1], expected["resized_yx"], atol=tolerance)


@pytest.mark.parametrize(
    "steps",
    [
        [RotateToFit(p=1), "RandomRotate90"],
        ["HorizontalFlip", {"RandomCrop": {"height": 40, "width": 40}}],
        [{"Affine": {"scale": 1.5, "rotate": [-90, 90], "p": 1}}],
    ],
)
def test_targets_follow_the_augmentation(steps):
    write_town("root")
    tiles = read("root", augment=steps).training
    tiles.vocabulary = vocabulary = Vocabulary(48, 193, 32)
    batch, shared, either = tiles.load(Request(np.arange(len(tiles)), epoch=0)), 0, 0
    for image, tokens, successors in zip(
        *(batch[key].numpy() for key in ("image", "tokens", "successors")), strict=True
    ):
        shapes = vocabulary.assemble(tokens, successors, np.ones(32), "polygons").shapes
        assert vocabulary.encode(shapes)[0].tolist() == tokens.tolist()  # sorted after augmenting
        bright, labelled = image[0] > 130, painted(shapes, 48, 48)[..., 0] > 130
        shared, either = shared + (bright & labelled).sum(), either + (bright | labelled).sum()
    assert shared / either > 0.94


def test_augmentation_depends_on_the_sample_and_epoch_alone():
    write_town("root")
    tiles = read("root", augment=None, order="shuffled").training
    tiles.vocabulary = Vocabulary(48, 49, 32)
    alone, among, later = (tiles.load(Request(np.array(i), epoch=e)) for i, e in (([2], 0), ([0, 2], 0), ([2], 1)))
    assert all(alone[key][0].equal(among[key][1]) for key in alone) and not alone["image"].equal(later["image"])
