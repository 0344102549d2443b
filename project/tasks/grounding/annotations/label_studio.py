"""Label Studio's JSON and JSON-MIN exports of rectangles, whose numbers are percent of the image's sides."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from project.errors import UserError
from project.tasks.grounding.annotations.detection import Labelled, phrases_by_rule
from project.tasks.grounding.annotations.records import Records
from project.tasks.grounding.annotations.tables import Expression, Table, box_numbers, image_name, phrases_of

_SIDES = ("x", "y", "width", "height")
_IMAGE_KEYS, _PHRASE_KEYS = ("image", "img", "image_url", "ocr"), ("phrase", "expression", "caption", "text")

Region = dict[str, Any]  # a rectangle, with its `text` and its labels


def is_export(records: Records) -> bool:
    return any(_is_full(record) or any(_minimal_regions(record)) for _, record in records)


def read_label_studio(path: Path, records: Records) -> Table:
    """A box's phrases are its own texts, or the task's if it is the only box, or else its label."""
    written, labels, empty = [], [], 0
    for location, record in records:
        data, full = record.get("data", record), _is_full(record)
        regions, texts = _full_regions(record) if full else (list(_minimal_regions(record)), [])
        if not regions:
            empty += 1
            continue
        address = next((data[key] for key in _IMAGE_KEYS if key in data), next(iter(data.values())))
        name = image_name(unquote(address.rpartition("?d=")[2].partition("?")[0]), location)
        texts = texts or next((data[key] for key in _PHRASE_KEYS if data.get(key)), [])
        if not full and "transcription" in record:
            typed = record["transcription"] if len(regions) > 1 else [record["transcription"]]
            if not isinstance(typed, list) or len(typed) != len(regions):
                raise UserError(f"{location}: not every box has one text. Export as JSON, which says whose each is.")
            regions = [region | {"text": text} for region, text in zip(regions, typed, strict=True)]
        classes = Counter(label for region in regions for label in _labels(region))
        for region in regions:
            blank = Expression(name, "", _upright(region, location), location)
            if own := region.get("text") or (len(regions) == 1 and texts):
                written += [blank._replace(phrase=phrase) for phrase in phrases_of(own, location)]
                continue
            for label in phrases_of(_labels(region), location):
                if classes[label] > 1:
                    labels.append(Labelled.of_xywh(blank._replace(phrase=label)))
                else:
                    written.append(blank._replace(phrase=label))
    made, notes = phrases_by_rule(labels)
    notes += [f"{empty:,} tasks have no box, and are left out."] * bool(empty)
    return Table(path, written + made, "xywh", "percent", kind="a Label Studio export", notes=notes)


def _is_full(record: dict[str, Any]) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def _labels(region: Region) -> list[str]:
    return region.get("rectanglelabels") or region.get("labels") or []


def _full_regions(record: dict[str, Any]) -> tuple[list[Region], list[str]]:
    """The boxes of a task's last annotation, and its texts that belong to none. One box's results share an id."""
    kept = [annotation for annotation in record["annotations"] if not annotation.get("was_cancelled")]
    regions: dict[object, Region] = {}
    texts = []
    for number, result in enumerate(kept[-1]["result"] if kept else ()):
        if set(_SIDES) <= (value := result.get("value", {})).keys():
            regions.setdefault(result.get("id", number), {}).update(result | result.get("meta", {}) | value)
        elif result.get("type") == "textarea":
            texts += value["text"]
    return list(regions.values()), texts


def _minimal_regions(record: dict[str, Any]) -> Iterator[Region]:
    """Each control lists the boxes again, with its own part of what is known of them."""
    regions: dict[tuple[str, ...], Region] = {}
    for entry in (entry for value in record.values() if isinstance(value, list) for entry in value):
        if isinstance(entry, dict) and {*_SIDES, "original_width"} <= entry.keys():
            regions.setdefault(tuple(str(entry[key]) for key in _SIDES), {}).update(entry)
    yield from regions.values()


def _upright(region: Region, location: str) -> list[float]:
    """The xywh box around a rectangle, which may be turned about its first corner."""
    x, y, width, height = numbers = box_numbers([region[key] for key in _SIDES], location)
    if not (angle := math.radians(region.get("rotation") or 0)):
        return numbers
    sides = np.array([region["original_width"], region["original_height"]])
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    corners = (np.array([[0, 0], [width, 0], [0, height], [width, height]]) * sides @ turn / sides + (x, y)).clip(
        0, 100
    )
    return [*corners.min(0).tolist(), *np.ptp(corners, axis=0).tolist()]
