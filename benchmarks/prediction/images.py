"""Classes or embeddings of photos. The baselines read the files with timm's transform in a DataLoader."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform

from benchmarks.prediction.workload import Method, Workload, onnx_session
from project.data.inputs import find_inputs
from project.data.windows import sides
from project.resources import cores

_BATCH = 64


def quintet(model: Any, scratch: Path) -> Method:
    if model.name == "simclr":
        return lambda files: model.predict(files).embeddings
    return lambda files: np.array([model.facts["classes"].index(row["label"]) for row in model.predict(files)])


def plain_loop(model: Any, scratch: Path) -> Method:
    return _loop(model, torch.inference_mode()(lambda images: model.net(images.to(model.device)).cpu().numpy()))


def onnxruntime(model: Any, scratch: Path) -> Method:
    session = onnx_session(model, scratch)
    return _loop(model, lambda images: session.run(None, {"images": images.numpy()})[0])


def _loop(model: Any, network: Callable[[torch.Tensor], np.ndarray]) -> Method:
    """The transform resizes as the model does. The network normalises."""
    facts = model.facts
    size, short_side = facts.get("sizes") or (facts["image_size"], facts.get("short_side"))
    squashes = facts.get("resize") == "squash"
    transform = create_transform(
        (3, *sides(size)),
        interpolation=facts.get("interpolation", "bilinear"),
        mean=(0, 0, 0),
        std=(1, 1, 1),
        crop_pct=1.0 if squashes or not short_side else min(sides(size)) / short_side,
        crop_mode="squash" if squashes else "center",
    )

    def read(files: list[Path]) -> torch.Tensor:
        return torch.stack([transform(Image.open(file).convert("RGB")) for file in files])

    def predict(files: Any) -> np.ndarray:
        workers: dict[str, Any] = {"num_workers": cores(), "multiprocessing_context": "fork"}
        batches = torch.utils.data.DataLoader(
            files, _BATCH, collate_fn=read, **(workers if len(files) > _BATCH else {})
        )
        outputs = np.concatenate([network(batch) for batch in batches])
        return outputs if model.name == "simclr" else outputs.argmax(1)

    return predict


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.ndim == 1:
        return f"{(ours == theirs).mean():.1%} of classes equal"
    return f"least cosine {torch.cosine_similarity(*map(torch.from_numpy, (ours, theirs))).min():.4f}"


def files(folder: Path) -> Sequence[Path]:
    return [entry.source for entry in find_inputs(folder)]


def workload(output: str) -> Workload:
    methods = {"Quintet": quintet, "plain loop": plain_loop, "onnxruntime": onnxruntime}
    return Workload(files, methods, agreement, lambda files, scratch: [*files, "--output", scratch / output])
