"""Scores of the stitched map, in which each building and each pixel counts once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from project.engine.distributed import from_all_ranks, world_size
from project.engine.intervals import Interval, mean_interval
from project.engine.scoring import Rows
from project.tasks.polygon import apls
from project.tasks.polygon.geo.stitching import Stitcher
from project.tasks.polygon.geo.tiling import Tiles, core_box
from project.tasks.polygon.shapes import Geometry, Shapes, as_shapes, clipped, moved, parts, vertex_count, zoom

_MATCH = 0.5  # IoU
_ROAD_RADIUS = 2.5  # pixels
_USUAL_METRES = 0.3  # per pixel, for imagery without a CRS


class Comparison(NamedTuple):
    """What one region's map has right and wrong. `missed` and `false` are in its scene's pixels."""

    scene: int
    sums: dict[str, Any]
    missed: Shapes
    false: Shapes


class MapScorer(NamedTuple):
    """`resolution` is the metres per pixel along x and y, where they are known."""

    geometry: Geometry
    min_area: float
    resolution: Sequence[float] | None

    def of_tiles(self, rows: Rows) -> list[Comparison]:
        """For the user's own tiles, each of which is a map by itself."""
        square = shapely.box(0, 0, *[rows["areas"][0, 2].item() ** 0.5] * 2)
        return [self.compare(0, f.shapes, truth, square) for f, truth in zip(rows["found"], rows["truth"], strict=True)]

    def of_regions(self, rows: Rows, tiles: Tiles, step: float, rank: int) -> list[Comparison]:
        """All ranks must call this, and each does a share of the regions."""
        regions, xs, ys = (tiles.column(name)[rows["index"].numpy()].tolist() for name in ("region", "x", "y"))
        members: dict[int, list[Any]] = {}
        for number, *tile in zip(regions, xs, ys, rows["found"], strict=True):
            members.setdefault(number, []).append(tile)
        counts, world = np.bincount(tiles.column("region")), world_size()

        def compared() -> Iterator[tuple[int, Comparison]]:
            for number in sorted(members)[rank::world]:
                region, outline = tiles.region(number), tiles.data_outline(number)
                starts = region.starts(tiles.size, tiles.overlap)
                if len(members[number]) < counts[number]:  # under trainer.limit_val_batches
                    outline &= shapely.union_all([core_box(x, y, *starts, tiles.size) for x, y, _ in members[number]])
                stitched = Stitcher(*starts, tiles.size, step, self.geometry, self.min_area).stitch(members[number])
                found = as_shapes(shape for shape, _ in stitched)
                yield number, self.compare(region.scene, found, tiles.labels(number).geometries, outline)

        shares = from_all_ranks(list(compared())) if world > 1 else [list(compared())]
        return [
            comparison for _, comparison in sorted((pair for share in shares for pair in share), key=lambda p: p[0])
        ]

    def compare(self, scene: int, found: Shapes, truth: Shapes, outline: Any) -> Comparison:
        shapely.prepare(outline)
        found, truth = (clipped(shapes, outline, self.geometry) for shapes in (found, truth))
        compare = self._roads if self.geometry == "lines" else self._buildings
        sums, missed, false = compare(found, truth, outline)
        ours, theirs = (self._covered(shapes, outline) for shapes in (found, truth))
        first, second = shapely.STRtree(theirs).query(ours, "intersects")
        shared = shapely.area(shapely.intersection(ours[first], theirs[second])).sum()
        true_area = shapely.area(theirs).sum()
        areas = {"shared": shared, "union": shapely.area(ours).sum() + true_area - shared}
        return Comparison(scene, sums | areas | {"true_area": true_area, "area": outline.area}, missed, false)

    def _covered(self, shapes: Shapes, outline: Any) -> Shapes:
        if self.geometry == "lines":
            return parts(shapely.union_all(shapely.buffer(shapes, _ROAD_RADIUS)) & outline, "polygons")
        return parts(shapely.union_all(shapes), "polygons")

    def _buildings(self, found: Shapes, truth: Shapes, outline: Any) -> tuple[dict[str, Any], Shapes, Shapes]:
        # The sliver that the edge of the imagery leaves of a building is no building.
        edge = outline.boundary
        found, truth = (
            s[(shapely.area(s) > self.min_area) | (shapely.distance(s, edge) > 0.01)] for s in (found, truth)
        )
        first, second = shapely.STRtree(truth).query(found, "intersects")
        shared = shapely.area(shapely.intersection(found[first], truth[second]))
        iou = shared / (shapely.area(found[first]) + shapely.area(truth[second]) - shared)
        false, missed = np.ones(len(found), bool), np.ones(len(truth), bool)
        for pair in np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= _MATCH)]:
            if false[first[pair]] and missed[second[pair]]:
                false[first[pair]] = missed[second[pair]] = False
        sums = {"matched": np.count_nonzero(~false), "found": len(found), "true": len(truth)}
        return sums | {"corners": vertex_count(found), "true_corners": vertex_count(truth)}, truth[missed], found[false]

    def _roads(self, found: Shapes, truth: Shapes, outline: Any) -> tuple[dict[str, Any], Shapes, Shapes]:
        metres = self.resolution or [_USUAL_METRES] * 2
        missed, false = (
            parts(shapely.difference(lines, shapely.union_all(shapely.buffer(others, apls.SNAP / metres[0]))), "lines")
            for lines, others in ((truth, found), (found, truth))
        )
        return {"paths": apls.path_agreement(moved(found, zoom(*metres)), moved(truth, zoom(*metres)))}, missed, false


def summarise(comparisons: Sequence[Comparison]) -> dict[str, float]:
    """A ratio with nothing to count is 0, so that finding nothing never scores."""
    sums: dict[str, Any] = {
        name: sum(comparison.sums[name] for comparison in comparisons) for name in comparisons[0].sums
    }

    def ratio(numerator: float, denominator: float) -> float:
        return float(numerator / denominator) if denominator else 0.0

    scores = {"iou": ratio(sums["shared"], sums["union"]), "baseline_iou": ratio(sums["true_area"], sums["area"])}
    if "paths" in sums:
        return scores | {"apls": apls.apls(sums["paths"])}
    return scores | {
        "building_f1": ratio(2 * sums["matched"], sums["found"] + sums["true"]),
        "building_precision": ratio(sums["matched"], sums["found"]),
        "building_recall": ratio(sums["matched"], sums["true"]),
        "corners": ratio(sums["corners"], sums["found"]),
        "true_corners": ratio(sums["true_corners"], sums["true"]),
    }


def compare_maps(model: Any, rows: Rows) -> list[Comparison]:
    scorer = MapScorer(model.facts["geometry"], model.min_area, model.facts["look"].get("resolution"))
    if model.data is None:
        return scorer.of_tiles(rows)
    step = 1.0 if model.is_dense else model.net.vocabulary.step
    return scorer.of_regions(rows, model.data.validation.tiles, step, model.global_rank)


def run_scores(model: Any, comparisons: Sequence[Comparison]) -> dict[str, float]:
    """A run that began with the mean over tiles as its `iou` keeps it, so that its best score still compares."""
    scores, by_tile = summarise(comparisons), model.metric_results
    if model.facts.get("pooled"):
        return scores | {"tile_iou": by_tile["iou"]}
    return scores | {"pooled_iou": scores["iou"], "iou": by_tile["iou"], "baseline_iou": by_tile["baseline_iou"]}


def interval(score: float, rows: Rows, pooled: bool) -> Interval | None:
    """Of the IoU. If `pooled`, that is a ratio of sums over the tiles, which is linearised as usual."""
    shared, union, _ = rows["areas"].double().numpy().T
    if not pooled:
        bounds = mean_interval([tile["iou"] for tile in rows["scores"]])
    elif union.any():
        bounds = mean_interval(score + (shared - union * shared.sum() / union.sum()) / union.mean())
    else:
        return None
    return bounds and (max(bounds[0], 0.0), min(bounds[1], 1.0))
