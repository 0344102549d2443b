"""Every shape in the right place, from the right pixels."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from project.errors import UserError
from project.tasks.polygon.geo.inputs import open_scenes
from project.tasks.polygon.geo.rasters import WGS84, reprojected
from project.tasks.polygon.geo.vectors import read_vectors
from project.tasks.polygon.shapes import apply, as_shapes, moved, shift, vertex_count, zoom
from tests.tasks.polygon import maps
from tests.tasks.polygon.maps import agreement, grid, painted, town, write_labels, write_raster, write_town
from tests.tasks.polygon.test_data import save, write_ogr

HOUSES = town()
PIXELS = painted(HOUSES, 160, 128)
MASK = (PIXELS[..., 0] > 130).astype(np.uint8)


def read(root="root", **settings):
    return maps.read(root, val_fraction=0, **settings)


def labels(data):
    return data.training.tiles.labels(0).geometries


def scenes(*paths, look=None, **options):
    return open_scenes(list(paths), {"look": look or {}, "exif": True}, **options)


def whole(scene):
    return scene.read(0, 0, scene.width, scene.height)


def test_a_crs_with_its_own_datum_is_not_taken_for_its_look_alike():
    own = "+proj=utm +zone=33 +ellps=intl +towgs84=200,-150,250 +units=m +no_defs"
    write_raster("root/town.tif", PIXELS, crs=own)
    maps.write_geojson("root/houses.geojson", maps.to_crs(moved(HOUSES, grid()), own, WGS84))
    assert agreement(read().training) == 1
    write_ogr("own.gpkg", moved(HOUSES, grid()), scenes("root/town.tif")[0].crs)
    assert maps.iou(*(read_vectors([Path(name)]).to(WGS84) for name in ("own.gpkg", "root/houses.geojson"))) > 0.99


def test_a_prj_beside_a_world_file():
    from rasterio.crs import CRS

    save("root/town.png", PIXELS)
    Path("root/town.pgw").write_text("0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n")
    Path("root/town.prj").write_text("\ufeff" + CRS.from_string(maps.UTM).to_wkt(version="WKT1_ESRI"), "utf-8")
    write_labels("root/houses.geojson", HOUSES)
    assert agreement(read().training) == 1
    Path("root/town.prj").write_text("nothing")
    with pytest.raises(UserError, match=r"town.prj describes no CRS"):
        read()


@pytest.mark.parametrize("bend", [0, 4e-4])
def test_control_points_place_a_raster(bend):
    import rasterio
    from rasterio.control import GroundControlPoint

    def place(points):
        return apply(grid(), points + bend * (points[:, ::-1] - 70) ** 2)

    points = np.mgrid[0:161:40, 0:129:32].reshape(2, -1).T.astype(float)
    controls = [GroundControlPoint(y, x, *at) for (x, y), at in zip(points, place(points), strict=True)]
    Path("root").mkdir()
    with rasterio.open("root/a.tif", "w", "GTiff", 160, 128, 3, maps.UTM, dtype="uint8", gcps=controls) as file:
        file.write(PIXELS.transpose(2, 0, 1))
    maps.write_geojson("root/houses.geojson", shapely.transform(HOUSES, place), maps.UTM)
    assert agreement(read().training) > 0.93


@pytest.mark.parametrize("kind", ["shifted", "finer", "reprojected"])
def test_a_mask_lies_where_its_own_georeference_says(kind):
    write_raster("root/images/a.tif", PIXELS)
    if kind == "shifted":
        write_raster("root/masks/a.tif", np.roll(MASK, -24, 1), grid() @ shift(24, 0))
    elif kind == "finer":
        write_raster("root/masks/a.tif", MASK.repeat(2, 0).repeat(2, 1), grid(0.25))
    else:
        crs = "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=400000 +datum=WGS84"
        write_raster("root/masks/a.tif", MASK, grid(east=400_000), crs)
    assert agreement(read().training) > 0.97
    write_raster("root/masks/a.tif", MASK, grid(east=600_000))
    with pytest.raises(UserError, match="elsewhere"):
        read()


def test_a_masks_nodata_is_unlabelled_unless_it_is_the_background():
    write_raster("root/images/a.tif", PIXELS)
    write_raster("root/masks/a.tif", np.where(np.arange(160) < 96, MASK, 255).astype(np.uint8), nodata=255)
    tiles = read().training
    assert agreement(tiles) > 0.97 and tiles.tiles.data_outline(0).bounds == (0, 0, 96, 128)
    for mask, nodata in ((MASK, 0), (np.where(MASK, 1, 255).astype(np.uint8), 255)):
        write_raster("root/masks/a.tif", mask, nodata=nodata)
        assert len(labels(data := read())) == 20 and data.training.tiles.data_outline(0).area == 160 * 128


def test_two_tiled_dates_are_two_mosaics_and_a_buffer_of_equal_pixels_joins(messages):
    for year, pixels in ((2019, PIXELS), (2023, np.roll(PIXELS, 9, 1))):
        write_raster(f"{year}_west.tif", pixels[:, :90])
        write_raster(f"{year}_east.tif", pixels[:, 70:], grid() @ shift(70, 0))
    early, late = scenes("2019_west.tif", "2023_east.tif", "2019_east.tif", "2023_west.tif")
    assert (whole(early).image == PIXELS).all() and [r.entry.name[:4] for r in late.rasters] == ["2023"] * 2
    assert any("overlap but differ" in line for line in messages)
    assert len(scenes("2019_west.tif", "2019_east.tif", mosaic=False)) == 2


def test_height_and_multispectral_files_are_not_painted_over_colour(messages):
    write_town("root")
    write_raster("root/z_height.tif", np.ones((128, 160), np.float32))
    write_raster("root/z_multi.tif", np.dstack([PIXELS] * 3)[..., :8] * np.uint16(8))
    assert len(scenes("root")) == 3
    data = read()
    assert [Path(scene["name"]).name for scene in data.scenes] == ["town.tif"] and agreement(data.training) == 1
    assert any("z_height.tif" in line and "left out" in line for line in messages)
    data = read(bands="all")
    assert data.training.image(0).shape == (48, 48, 8) and Path(data.scenes[0]["name"]).name == "z_multi.tif"


@pytest.mark.parametrize(
    ("fill", "dtype", "nodata"), [(-9999, "i2", None), (-3.4e38, "f4", None), (65535, "u2", None), (5, "u2", 5)]
)
def test_a_stretch_depends_on_neither_a_fill_nor_other_inputs(fill, dtype, nodata):
    pixels = PIXELS.astype(dtype) * 8
    pixels[:, 128:] = fill
    write_raster("a.tif", pixels)
    write_raster("b.tif", PIXELS * np.uint16(250), grid(east=600_000))
    for paths in (["a.tif"], ["a.tif", "b.tif"]):
        image = whole(scenes(*paths, nodata=nodata)[0]).image
        assert (image[:, :128, 0] == 255 * MASK[:, :128]).all()


@pytest.mark.parametrize("lines", [False, True])
def test_labels_that_were_cut_at_a_chips_edge_are_joined(lines):
    shapes = [shapely.box(70, 10, 90, 30), shapely.box(70, 30, 90, 50), shapely.Point(80, 90).buffer(12, quad_segs=1)]
    shapes = as_shapes([shapely.LineString([(9, y), (150, y + 20)]) for y in (9, 40)] if lines else shapes)
    for x in (0, 80):
        write_raster(f"root/{x}.tif", PIXELS[:, x : x + 80], grid() @ shift(x, 0))
        write_labels(f"root/{x}.geojson", shapely.intersection(shapes, shapely.box(x, 0, x + 80, 128)))
    joined = labels(read(resolution="native"))
    assert (len(joined), vertex_count(joined)) == (len(shapes), vertex_count(shapes))
    assert shapely.hausdorff_distance(shapely.union_all(joined), shapely.union_all(shapes)) < 0.3


@pytest.mark.parametrize("outline", [{"segmentation": [[1, 1, 9, 1, 9, 9]]}, {"bbox": [1, 1, 9, 9]}])
def test_a_stray_coco_file_does_not_beat_the_real_labels(outline, messages):
    write_town("root")
    name = "x.png" if "segmentation" in outline else "town.tif"
    if name == "x.png":
        save("root/coco/x.png", PIXELS)
    content = {"images": [{"id": 1, "file_name": name}], "annotations": [{"image_id": 1} | outline]}
    Path("root/annotation.json").write_text(json.dumps(content))
    assert len(labels(read())) == 20 and any("annotation.json" in line and "left out" in line for line in messages)


@pytest.mark.parametrize("name", ["osm.geojson", "osm.gpkg"])
def test_an_osm_export_gives_its_buildings_and_where_chooses(name, messages):
    from pyogrio import raw

    write_raster("root/town.tif", PIXELS)
    shapes = shapely.to_wkb(moved(np.append(HOUSES, shapely.box(0, 0, 160, 100)), grid()))
    columns = [np.array(["house"] * 15 + ["shed"] * 4 + [None] * 2), np.array([None] * 20 + ["residential"])]
    raw.write(f"root/{name}", shapes, columns, ["building", "landuse"], geometry_type="Polygon", crs=maps.UTM)
    assert agreement(read().training) == 1 and any("1 features are tagged" in line for line in messages)
    assert len(labels(read(where="building = 'shed'"))) == 4
    assert len(labels(read(where="building = 'house' OR landuse IS NOT NULL", resolution="native"))) == 16
    assert any("contains several others" in line for line in messages)
    with pytest.raises(UserError, match=r"data.where.*building, landuse"):
        read(where="roof = 1")


def vrt(path, source):
    bands = "".join(
        f'<VRTRasterBand dataType="Byte" band="{band}"><SimpleSource><SourceFilename relativeToVRT="1">{source}'
        f"</SourceFilename><SourceBand>{band}</SourceBand></SimpleSource></VRTRasterBand>"
        for band in (1, 2, 3)
    )
    place = f"<SRS>{maps.UTM}</SRS><GeoTransform>500000,0.5,0,5000000,0,-0.5</GeoTransform>"
    Path(path).write_text(f'<VRTDataset rasterXSize="160" rasterYSize="128">{place}{bands}</VRTDataset>')


def test_one_raster_as_the_root_and_other_formats():
    import rasterio.shutil

    write_town("root")
    vrt("root/all.vrt", "town.tif")
    save("root/pictures/town-outlines.png", PIXELS)
    assert [scene["files"] for scene in read().scenes] == [1]
    rasterio.shutil.copy("root/town.tif", "root/town.img", driver="HFA")
    for name in ("town.tif", "all.vrt", "town.img"):
        assert agreement(read(f"root/{name}").training) == 1
    for source in ("missing.tif", "/vsimem/town.tif", "all.vrt"):
        vrt("root/all.vrt", source)
        with pytest.raises(UserError, match="not a local file"):
            scenes("root/all.vrt")


@pytest.mark.parametrize("name", ["OAM-{x}-{y}-{z}.png", "{z}/{x}/{y}.png"])
def test_map_tiles_are_placed_by_their_names(name):
    houses, side = town(512, 256), 40_075_016.685578488 / 2**19
    for x in (0, 1):
        save("root/" + name.format(x=386690 + x, y=220241, z=19), painted(houses, 512, 256)[:, 256 * x :][:, :256])
    save("root/" + name.format(x=386690 // 2, y=220241 // 2, z=18), painted([], 256, 256))
    place = grid(side / 256, (386690 - 2**18) * side, (2**18 - 220241) * side)
    maps.write_geojson("root/labels.geojson", reprojected(moved(houses, place), "EPSG:3857", WGS84, ""))
    data = read()
    assert [scene["size"] for scene in data.scenes] == [[256, 512]] and agreement(data.training) == 1


def test_spacenet_1_as_downloaded():
    for number in range(2):
        place = grid(east=maps.EAST + 800 * number)
        write_raster(f"root/3band/3band_0130_Public_img{number}.tif", PIXELS, place)
        write_raster(f"root/8band/8band_0130_Public_img{number}.tif", np.ones((32, 40, 8), "u2"), place @ zoom(4, 4))
        write_labels(f"root/geoJson/0130_Public_img{number}_Geo.geojson", HOUSES, place)
    data = read()
    assert len(data.scenes) == 2 and agreement(data.training) == 1


def test_a_photo_of_an_unusual_name_needs_no_georeference():
    Image.fromarray(PIXELS).save("photo.bin", "PNG")
    assert (whole(scenes("photo.bin")[0]).image == PIXELS).all()
