"""What each task gives the benchmark."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from project.engine.checkpoint.export import export_onnx
from project.errors import require
from project.resources import cores

Method = Callable[[Sequence[Any]], np.ndarray]  # from inputs to their answers


class Workload(NamedTuple):
    """inputs: lists those of a folder.
    methods: by name, what sets a method up from the model and a scratch folder. The first is Quintet's.
    agreement: says in words how alike two methods' answers are.
    arguments: those of `project.predict` after the checkpoint, for some inputs and a scratch folder.
    """

    inputs: Callable[[Path], Sequence[Any]]
    methods: dict[str, Callable[[Any, Path], Method]]
    agreement: Callable[[np.ndarray, np.ndarray], str]
    arguments: Callable[[Sequence[Any], Path], list[Any]]


def onnx_session(model: Any, scratch: Path) -> Any:
    """onnxruntime on the model's own export."""
    onnxruntime = require("onnxruntime", "export")
    export_onnx(model.cpu(), scratch / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    return onnxruntime.InferenceSession(scratch / "model.onnx", options)
