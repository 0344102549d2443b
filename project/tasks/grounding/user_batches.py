"""Checking and letterboxing the user's own batches of (image, phrase, box)."""

import itertools
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch

from project.data.samples import Batch
from project.engine.user_data import UserBatches, require_parts
from project.errors import UserError
from project.tasks.grounding.annotations.boxes import faults
from project.tasks.grounding.network.anchors import is_input_size
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import Tokeniser, split_words, tidy

_MAX_SCANNED_BATCHES = 1000  # of a loader without a length, which may never end


def common_input_size(batch: Batch) -> int | None:
    """The images' side, if they are all one square that the network can take as it is."""
    sides = {side for image in read_images(batch) for side in image.shape[1:]}
    return sides.pop() if len(sides) == 1 and is_input_size(*sides) else None


def scan_batches(batches: UserBatches, image_size: int) -> tuple[set[str], np.ndarray]:
    """All phrases, and each box's width and height (N, 2) once its image is letterboxed."""
    phrases, sizes = set(), []
    for batch in itertools.islice(batches, None if isinstance(batches.loader, Sized) else _MAX_SCANNED_BATCHES):
        phrases.update(read_phrases(batch))
        for image, box in zip(read_images(batch), read_boxes(batch), strict=True):
            sizes.append((box[2:] - box[:2]) * image_size / max(image.shape[1:]))
    return phrases, np.array(sizes)


def to_inputs(batch: Batch, facts: dict[str, Any], tokeniser: Tokeniser) -> Batch:
    """The network's `image` and `tokens`, with each sample's `phrase` and `letterbox`."""
    phrases = read_phrases(batch)
    for phrase in phrases:
        tokeniser.check(phrase, "A batch")
    images, letterboxes = letterbox_images(read_images(batch), facts)
    tokens = tokeniser(phrases, few_lengths=bool(tokeniser.pieces))
    return {"image": images, "tokens": tokens, "phrase": phrases, "letterbox": letterboxes}


def with_boxes(inputs: Batch, batch: Batch) -> Batch:
    """Add the batch's boxes to its `inputs`: `box` in input pixels, and `image_box` in each image's own."""
    boxes = read_boxes(batch)
    moved = [letterbox.to_input(box) for letterbox, box in zip(inputs["letterbox"], boxes, strict=True)]
    return inputs | {"box": torch.from_numpy(np.stack(moved)).float(), "image_box": boxes}


def read_images(batch: Batch) -> list[torch.Tensor]:
    """Each image as a tensor (3, H, W). Their sizes may differ."""
    require_parts(batch, "image")
    given: Any = batch["image"] if isinstance(batch["image"], torch.Tensor | list | tuple) else [None]
    images = [torch.tensor(image) if isinstance(image, np.ndarray) else image for image in given]
    for image in images:
        if not isinstance(image, torch.Tensor) or image.ndim != 3 or len(image) != 3:
            found = f"has the shape {tuple(image.shape)}" if hasattr(image, "shape") else "is not a tensor"
            raise UserError(f"Each image of a batch must be an RGB tensor (3, H, W), and one {found}.")
    return images


def read_phrases(batch: Batch) -> list[str]:
    require_parts(batch, "image", "phrase")
    phrases = batch["phrase"]
    is_text = isinstance(phrases, list | tuple) and all(isinstance(text, str) and split_words(text) for text in phrases)
    if not is_text or len(phrases) != len(batch["image"]):
        raise UserError("A sample is (image, phrase, box), and its phrase must be one string that is not empty.")
    return list(map(tidy, phrases))


def read_boxes(batch: Batch) -> np.ndarray:
    """xyxy boxes (N, 4) in each image's pixels, clipped to it."""
    require_parts(batch, "image", "phrase", "box")
    sides = np.array([(image.shape[2], image.shape[1]) for image in read_images(batch)])
    try:
        boxes = _stack_boxes(batch["box"], isinstance(batch["image"], torch.Tensor)).reshape(len(sides), 4)
    except (TypeError, ValueError, RuntimeError):
        raise UserError("A sample is (image, phrase, box), and its box must be four numbers: x1, y1, x2, y2.") from None
    if not np.isfinite(boxes).all() or boxes.max() <= 1:
        raise UserError(f"A box must be x1, y1, x2, y2 in pixels, not in shares of the image: {boxes[0].tolist()}.")
    for box, fault in zip(boxes, faults(boxes, sides), strict=True):
        if fault:
            raise UserError(f"The box {box.round(1).tolist()} is {fault}. Give x1, y1, x2, y2 in the image's pixels.")
    return boxes.clip(0, np.tile(sides, 2))


def _stack_boxes(boxes: Any, stacked_images: bool) -> np.ndarray:
    if isinstance(boxes, list | tuple):
        # torch's default collation turns lists of four numbers into four tensors, one for each coordinate.
        by_coordinate = stacked_images and len(boxes) == 4 and all(getattr(part, "ndim", 0) == 1 for part in boxes)
        boxes = torch.stack([torch.as_tensor(part) for part in boxes], int(by_coordinate))
    return torch.as_tensor(boxes).cpu().double().numpy()


def letterbox_images(images: Sequence[torch.Tensor], facts: dict[str, Any]) -> tuple[torch.Tensor, list[Letterbox]]:
    """The images as one tensor (N, 3, S, S), and the mapping of each."""
    size, fill = facts["image_size"], facts["fill"]
    letterboxes = [Letterbox.of(image.shape[1], image.shape[2], facts) for image in images]
    fitted = []
    for image, letterbox in zip(images, letterboxes, strict=True):
        if image.shape[1:] != (size, size):
            # OpenCV resizes, as it does for files, so that `predict` later sees the same pixels.
            pixels = (image.float() if image.is_floating_point() else image).permute(1, 2, 0).contiguous().cpu().numpy()
            colour = [level / 255 for level in fill] if image.is_floating_point() else fill
            image = torch.from_numpy(letterbox.pad(letterbox.resize(pixels), colour)).permute(2, 0, 1).to(image)
        fitted.append(image)
    return torch.stack(fitted), letterboxes
