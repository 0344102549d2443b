"""The buildings of a scene, by the dense head. The baselines hold the scene in memory, and trace it in one piece."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import torch
import torch.nn.functional as F

from benchmarks.prediction.workload import Method, Workload, onnx_session
from project.data.inputs import find_inputs
from project.tasks.polygon.dense.detection import DenseDetector
from project.tasks.polygon.geo.inputs import open_scenes
from project.tasks.polygon.geo.mosaic import origins
from project.tasks.polygon.geo.rasters import RASTER_ENDINGS
from project.tasks.polygon.shapes import moved

_OVERLAP = 64  # pixels, of the tiles that the export takes


def _as_array(shapes: Any) -> np.ndarray:
    return np.array(shapely.to_wkt(shapes, -1), str)


def quintet(model: Any, scratch: Path) -> Method:
    return lambda files: _as_array(np.concatenate([scene.shapes for scene in model.predict(files)]))


def plain_loop(model: Any, scratch: Path) -> Method:
    """One forward pass over the whole scene for each view."""
    return _loop(model, model.detector)


def onnxruntime(model: Any, scratch: Path) -> Method:
    session, size = onnx_session(model, scratch), model.facts["image_size"]

    class Tiled(DenseDetector):
        def _probabilities(self, image: torch.Tensor) -> torch.Tensor:
            height, width = image.shape[2:]
            image = F.pad(image if image.is_floating_point() else image / 255, (0, size, 0, size))
            maps = torch.zeros(1, 3, *image.shape[2:])
            for y in origins(height, size, _OVERLAP):
                for x in origins(width, size, _OVERLAP):
                    tile = session.run(None, {"images": image[..., y : y + size, x : x + size].contiguous().numpy()})[0]
                    top, left = (_OVERLAP // 2 * bool(start) for start in (y, x))
                    maps[..., y + top : y + size, x + left : x + size] = torch.from_numpy(tile[..., top:, left:])
            return maps[..., :height, :width]

    return _loop(model, Tiled(**vars(model.detector)))


def _loop(model: Any, detector: DenseDetector) -> Method:
    @torch.inference_mode()
    def predict(files: Sequence[Path]) -> np.ndarray:
        found = []
        for scene in open_scenes(files, model.facts):
            image, valid = scene.read(0, 0, scene.width, scene.height)
            maps = detector.maps(torch.from_numpy(image).permute(2, 0, 1), valid)
            found.append(moved(detector.shapes(maps).shapes, scene.transform))
        return _as_array(np.concatenate(found))

    return predict


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    first, second = (shapely.union_all(shapely.make_valid(shapely.from_wkt(text))) for text in (ours, theirs))
    return f"IoU {(first & second).area / (first | second).area:.3f}"


WORKLOAD = Workload(
    lambda folder: [entry.source for entry in find_inputs(folder, RASTER_ENDINGS)],
    {"Quintet": quintet, "plain loop": plain_loop, "onnxruntime": onnxruntime},
    agreement,
    lambda files, scratch: [*files, "--output", scratch / "shapes.geojson"],
)
