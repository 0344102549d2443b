"""The boxes of each photo's phrases, from a folder with an `annotations.jsonl`."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import box_iou

from benchmarks.prediction.workload import Method, Workload, onnx_session
from project.data.decode import read_image
from project.files import write_json_lines
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import PADDING

Photo = tuple[Path, list[str]]  # with its phrases


def photos(folder: Path) -> Sequence[Photo]:
    phrases: dict[Path, list[str]] = {}
    for row in map(json.loads, (folder / "annotations.jsonl").read_text(encoding="utf-8").splitlines()):
        phrases.setdefault(folder.absolute() / row["image"], []).append(row["phrase"])
    return list(phrases.items())


def table(photos: Sequence[Photo], scratch: Path) -> Path:
    rows = [{"image": str(file), "phrase": phrase} for file, phrases in photos for phrase in phrases]
    write_json_lines(path := scratch / f"phrases_{len(photos)}.jsonl", rows)
    return path


def quintet(model: Any, scratch: Path) -> Method:
    return lambda photos: np.array([match.box for match in model.predict(table(photos, scratch))])


def plain_loop(model: Any, scratch: Path) -> Method:
    """It encodes each photo once for all of its phrases."""

    @torch.inference_mode()
    def network(image: torch.Tensor, tokens: torch.Tensor) -> np.ndarray:
        encoded = [part.expand(len(tokens), *part.shape[1:]) for part in model.net.encode_image(image.to(model.device))]
        return model.net.find(encoded, model.net.text(tokens.to(model.device)), 1)[0][:, 0].cpu().numpy()

    return _loop(model, network)


def onnxruntime(model: Any, scratch: Path) -> Method:
    """The export takes pairs of an image and a phrase."""
    session = onnx_session(model, scratch)

    def network(image: torch.Tensor, tokens: torch.Tensor) -> np.ndarray:
        tokens = torch.nn.functional.pad(tokens, (0, model.tokeniser.limit - tokens.shape[1]), value=PADDING)
        return session.run(None, {"images": image.repeat(len(tokens), 1, 1, 1).numpy(), "tokens": tokens.numpy()})[0]

    return _loop(model, network)


def _loop(model: Any, network: Callable[[torch.Tensor, torch.Tensor], np.ndarray]) -> Method:
    def boxes(file: Path, phrases: list[str]) -> np.ndarray:
        image = read_image(file, model.facts["exif"])
        letterbox = Letterbox.of(len(image), image.shape[1], model.facts)
        view = torch.from_numpy(letterbox.pad(letterbox.resize(image), model.facts["fill"]))
        return letterbox.to_image(network(view.permute(2, 0, 1)[None] / 255, model.tokeniser(phrases)))

    return lambda photos: np.concatenate([boxes(*photo) for photo in photos])


def agreement(ours: np.ndarray, theirs: np.ndarray) -> str:
    return f"least IoU {box_iou(torch.tensor(ours).float(), torch.tensor(theirs).float()).diag().min():.3f}"


WORKLOAD = Workload(
    photos,
    {"Quintet": quintet, "plain loop": plain_loop, "onnxruntime": onnxruntime},
    agreement,
    lambda photos, scratch: [table(photos, scratch), "--output", scratch / "boxes.jsonl"],
)
