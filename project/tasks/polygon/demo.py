"""Generated scenes with their outlines, for the demo."""

from pathlib import Path

import shapely

from project.data import seeding
from project.data.pictures import save_image
from project.data.scenes import demo_folder, make_scene


def generated_scenes(count: int, tile: int) -> Path:
    """`count` scenes in `train/` and a tenth as many in `val/`, each a PNG beside a GeoJSON file in pixels."""

    def write(folder: Path) -> None:
        kinds, extent = ("square", "square", "triangle", "corner"), (0.22 * tile, 0.44 * tile)
        for split, scenes in (("train", count), ("val", max(count // 10, 1))):
            for number in range(scenes):
                rng = seeding.generator("outlines", split, number)
                scene = make_scene(rng, 4 * tile, 4 * tile, (16, 24), extent, kinds, stretch=1.5)
                outlines = shapely.MultiPolygon([shapely.Polygon(shape.outline.round(2)) for shape in scene.shapes])
                (folder / split).mkdir(exist_ok=True)
                save_image(folder / split / f"{number:04}.png", scene.image)
                (folder / split / f"{number:04}.geojson").write_text(shapely.to_geojson(outlines))

    return demo_folder("outlines", (count, tile), write)
