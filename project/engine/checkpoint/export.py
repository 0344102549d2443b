"""Writing a task's network as safetensors or ONNX."""

import json
import logging
import warnings
from pathlib import Path

import torch
from safetensors.torch import save

from project.engine.arguments import builtin_items
from project.engine.checkpoint.weights import uncompiled
from project.engine.task import Task
from project.errors import require
from project.files import atomic


def export_safetensors(task: Task, output: Path) -> None:
    tensors = {name: tensor.detach().clone().contiguous() for name, tensor in uncompiled(task.export_tensors()).items()}
    with atomic(output) as partial:
        partial.write_bytes(save(tensors, _metadata(task)))  # `save_file` would make it readable by its owner alone


def onnx_paths(task: Task, output: Path) -> dict[str, Path]:
    return {part: output.with_stem(f"{output.stem}_{part}") if part else output for part in task.export_graphs()}


def export_onnx(task: Task, output: Path) -> None:
    require("onnxscript", "export")
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    paths = onnx_paths(task, output)
    for part, graph in task.export_graphs().items():
        batch = torch.export.Dim("batch")
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")  # the exporter's notes on its own workings
            exported = torch.onnx.export(
                graph.module.eval(),
                tuple(graph.inputs.values()),
                input_names=list(graph.inputs),
                output_names=list(graph.outputs),
                dynamic_shapes=tuple({0: batch} for _ in graph.inputs),
                dynamo=True,
                verbose=False,
            )
        assert exported is not None
        exported.model.metadata_props.update(_metadata(task))
        with atomic(paths[part]) as partial:
            exported.save(partial, external_data=False)


def _metadata(task: Task) -> dict[str, str]:
    normalise = getattr(task.net, "normalise", None)
    statistics = {
        name: tensor.flatten().tolist() for name, tensor in (normalise.state_dict() if normalise else {}).items()
    }
    return {
        "normalise": json.dumps(statistics),
        "task": task.name,
        "model": json.dumps(builtin_items(task.hparams)),
        "facts": json.dumps(task.facts),
    }
