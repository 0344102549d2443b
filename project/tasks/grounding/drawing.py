"""Drawing labelled boxes on an image."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

COLOURS = ("#ff3b30", "#34c759", "#0a84ff", "#ffcc00", "#af52de", "#00c7be", "#ff9500", "#ff6ec7")
RED, GREEN = COLOURS[:2]


def outlined(image: np.ndarray, boxes: Sequence[tuple[np.ndarray, str, str]]) -> np.ndarray:
    """Draw each (xyxy box, colour, label). A box without a label gets a thinner line."""
    picture = Image.fromarray(image)
    pen, unit = ImageDraw.Draw(picture), max(1, round(max(image.shape) / 400))
    font, height = ImageFont.load_default(8 + 5 * unit), 11 + 6 * unit
    for box, colour, label in boxes:
        pen.rectangle((*box[:2], *np.maximum(box[:2], box[2:])), outline=colour, width=unit + 1 + unit * bool(label))
    taken: dict[int, list[tuple[float, float]]] = {}  # labels stand on lines; these spans of each are in use
    for box, colour, label in (entry for entry in boxes if entry[2]):
        width, wanted = pen.textlength(label, font) + 4, max(0, round(box[1] / height) - 1)
        left = max(0, min(box[0], picture.width - width))
        free = [
            line
            for line in range(picture.height // height)
            if all(end <= left or left + width <= start for start, end in taken.get(line, ()))
        ]
        line = min(free, key=lambda line: abs(line - wanted), default=wanted)
        taken.setdefault(line, []).append((left, left + width))
        pen.rectangle((left, line * height, left + width, (line + 1) * height - 1), colour)
        pen.text((left + 2, line * height), label, "black", font)
    return np.asarray(picture)
