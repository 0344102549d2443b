"""Results that need the tiles' files: the table, the picture, and the scores of whole scenes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from project.data import pictures
from project.data.formats.tables import write_table
from project.data.inputs import Input
from project.engine.scoring import Rows
from project.files import write_json_lines
from project.tasks.polygon.data import PolygonData
from project.tasks.polygon.geo.mosaic import ImageryProfile, Mosaic
from project.tasks.polygon.geo.rasters import WGS84, open_raster, reprojected
from project.tasks.polygon.geo.writing import FOUND_COLOUR
from project.tasks.polygon.map_scores import Comparison
from project.tasks.polygon.metrics import mask_scores, stroked
from project.tasks.polygon.shapes import draw, moved, shift, zoom

_TRUE_COLOUR = (0, 255, 255)
_PANEL_SIDE = 256


def published_road_scores(model: Any, rows: Rows) -> dict[str, float]:
    """They are by scene. In the user's own Dataset, each tile is one."""
    if model.scoring != "published" or model.facts["geometry"] != "lines":
        return {}
    scenes = rows["scores"] if model.data is None else scene_scores(rows, model.data)
    return {f"published_{name}": float(np.mean([s[name] for s in scenes])) for name in ("iou", "f1", "accuracy")}


def scene_scores(rows: Rows, data: PolygonData) -> list[dict[str, float]]:
    """Each scene's roads, drawn from all its tiles, against its mask or else its drawn labels."""
    tiles, indices, scores = data.validation, rows["index"].numpy(), []
    scenes, xs, ys = (tiles.column(name)[indices] for name in ("scene", "x", "y"))
    for number in np.unique(scenes):
        scene, members = data.scenes[number], np.flatnonzero(scenes == number)
        found, truth = (
            stroked(np.concatenate([moved(shapes_of(i), shift(xs[i], ys[i])) for i in members]), *scene["size"])
            for shapes_of in (lambda i: rows["found"][i].shapes, lambda i: tiles.shapes(indices[i]))
        )
        if scene["mask"] and scene["split"] in ("val", "test"):
            mask = Mosaic([open_raster(Input(scene["mask"], Path(scene["mask"])))], ImageryProfile(), of_masks=True)
            truth = mask.read(0, 0, mask.width, mask.height).image.max(2) > 0
        scores.append(mask_scores(found, truth))
    return scores


def write_tiles(rows: Rows, data: PolygonData, path: Path) -> None:
    tiles, indices = data.validation, rows["index"].numpy()
    columns = zip(*(tiles.column(name)[indices].tolist() for name in ("scene", "x", "y", "vertices")), strict=True)
    lines = (
        (data.scenes[scene]["name"], *rest, len(found.shapes), round(tile["iou"], 4), round(tile["ciou"], 4))
        for (scene, *rest), found, tile in zip(columns, rows["found"], rows["scores"], strict=True)
    )
    write_table(path, ["scene", "x", "y", "true_vertices", "found", "iou", "ciou"], lines)


def write_errors(comparisons: Sequence[Comparison], data: PolygonData, path: Path) -> None:
    """What was missed and what was falsely found, in WGS 84 or, without a CRS, in the image's pixels."""
    features = []
    for comparison in comparisons:
        scene = data.scenes[comparison.scene]
        for error, shapes in (("missed", comparison.missed), ("false", comparison.false)):
            for shape in reprojected(moved(shapes, np.array(scene["transform"])), scene["crs"], WGS84, scene["name"]):
                properties = {"error": error, "scene": scene["name"]}
                features.append({"type": "Feature", "properties": properties, "geometry": shape.__geo_interface__})
    write_json_lines(path, [{"type": "FeatureCollection", "features": features}])


def panel(rows: Rows, data: PolygonData) -> np.ndarray:
    """Tiles from the best to the worst: the labels above, and the predictions below."""
    ranked = sorted(range(len(rows["found"])), key=lambda row: -rows["scores"][row]["iou"])
    ranked = [row for row in ranked if rows["labelled"][row]] or ranked
    chosen = [ranked[i] for i in np.linspace(0, len(ranked) - 1, min(6, len(ranked))).astype(int)]
    batch = data.fetch(data.validation, rows["index"][chosen].numpy())
    enlarge = zoom(*[_PANEL_SIDE / data.image_size] * 2)

    def picture(image: np.ndarray, shapes: np.ndarray, colour: Any, caption: str) -> np.ndarray:
        canvas = cv2.resize(image, (_PANEL_SIDE, _PANEL_SIDE))
        return pictures.captioned(draw(canvas, moved(shapes, enlarge), colour, 2), caption)

    above, below = [], []
    for row, image, truth in zip(chosen, pictures.from_tensor(batch["image"][:, :3]), batch["shapes"], strict=True):
        caption = f"predicted, IoU {rows['scores'][row]['iou']:.2f}"
        above.append(picture(image, truth, _TRUE_COLOUR, "labels"))
        below.append(picture(image, rows["found"][row].shapes, FOUND_COLOUR, caption))
    return pictures.grid([above, below])
