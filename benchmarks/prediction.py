"""Predicting with a classifier or an encoder, beside a plain timm loop and onnxruntime on the model's own export.

All three read the same files and compute in float32. Each is timed in a process of its own, after a warm-up.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from timm.data import ImageDataset, create_transform

import project
from benchmarks.overheads import LIBRARIES, seconds
from project.data.inputs import find_inputs
from project.data.windows import sides
from project.engine.backbones import set_memory_format
from project.engine.checkpoint.export import export_onnx
from project.errors import require
from project.resources import cores

_BATCH = 64
Method = Callable[[Path], np.ndarray]  # from a folder to each image's class, or its embedding


def quintet(model: Any, scratch: Path) -> Method:
    if model.name == "simclr":
        return lambda folder: model.predict(folder).embeddings
    return lambda folder: np.array([model.facts["classes"].index(row["label"]) for row in model.predict(folder)])


def timm_loop(model: Any, scratch: Path) -> Method:
    net = set_memory_format(model.net)
    return _loop(model, torch.inference_mode()(lambda images: net(images.to(model.device)).cpu().numpy()))


def onnxruntime(model: Any, scratch: Path) -> Method:
    export_onnx(model.cpu(), scratch / "model.onnx")
    session = require("onnxruntime", "export").InferenceSession(scratch / "model.onnx")
    return _loop(model, lambda images: session.run(None, {"images": images.numpy()})[0])


def _loop(model: Any, network: Callable[[torch.Tensor], np.ndarray]) -> Method:
    """timm's Dataset and transform in a DataLoader, which resize as the model does. The network normalises."""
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

    def predict(folder: Path) -> np.ndarray:
        images = ImageDataset(str(folder), transform=transform)
        batches = torch.utils.data.DataLoader(images, _BATCH, num_workers=cores())
        outputs = np.concatenate([network(batch) for batch, _ in batches])
        outputs = outputs[np.argsort(images.filenames())]
        return outputs if model.name == "simclr" else outputs.argmax(1)

    return predict


_METHODS = {"Quintet": quintet, "timm loop": timm_loop, "onnxruntime": onnxruntime}


def time_method(name: str, checkpoint: str, folder: Path, scratch: Path) -> float:
    """Seconds for the folder. The answers are saved in `scratch`."""
    predict = _METHODS[name](project.load(checkpoint, precision="32"), scratch)
    predict(scratch / "one")
    start = time.perf_counter()
    np.save(scratch / f"{name}.npy", predict(folder))
    return time.perf_counter() - start


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    if ours.ndim == 1:
        return f"{(ours == theirs).mean():.1%} of classes equal"
    return f"least cosine {torch.cosine_similarity(*map(torch.from_numpy, (ours, theirs))).min():.4f}"


def compare(checkpoint: str, folder: Path, scratch: Path) -> None:
    files = [entry.source for entry in find_inputs(folder)]
    (scratch / "one").mkdir()
    (scratch / "one" / files[0].name).symlink_to(files[0].resolve())
    for name in _METHODS:
        job = json.dumps([name, str(scratch)])
        command = [sys.executable, "-m", __spec__.name, checkpoint, str(folder), "--job", job]
        elapsed = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
        same = agreement(*(np.load(scratch / f"{method}.npy") for method in ("Quintet", name)))
        print(f"{name}: {len(files) / elapsed:.1f} images/s on {len(files):,} files; {same}", flush=True)
    one = seconds("-m", "project.predict", checkpoint, files[0], "-o", scratch / "one.npz", "--overwrite")
    assert (scratch / "one.npz").exists()
    print(f"project.predict on one image: {one:.2f} s; importing the libraries: {seconds('-c', LIBRARIES):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.prediction", description=__doc__)
    parser.add_argument("checkpoint", help="of the task imagenet or simclr, or a timm name")
    parser.add_argument("folder", type=Path, help="of JPEG or PNG files")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        name, scratch = json.loads(arguments.job)
        print(time_method(name, arguments.checkpoint, arguments.folder, Path(scratch)))
        return
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.checkpoint, arguments.folder, Path(scratch))


if __name__ == "__main__":
    main()
