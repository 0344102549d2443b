"""ODVG, the JSON Lines format of Open-GroundingDino and MMDetection."""

from collections import Counter
from pathlib import Path

import numpy as np

from project.tasks.grounding.annotations.detection import Labelled, phrases_by_rule
from project.tasks.grounding.annotations.records import Records
from project.tasks.grounding.annotations.tables import (
    Expression,
    Table,
    box_numbers,
    class_name,
    image_name,
    phrases_of,
    stated_sides,
)


def read_odvg(path: Path, records: Records) -> Table:
    written, labels, plural = [], [], 0
    for location, record in records:
        name = image_name(record["filename"], location)
        sides = stated_sides(record)
        regions = [
            Expression(name, phrase, box_numbers([box], location), location, sides=sides)
            for region in (record.get("grounding") or {}).get("regions", ())
            for box in (region["bbox"] if np.ndim(region["bbox"]) == 2 else [region["bbox"]])
            for phrase in phrases_of(region["phrase"], location)
        ]
        boxes = Counter(phrase for phrase, _ in {(region.phrase, tuple(region.numbers)) for region in regions})
        written += [region for region in regions if boxes[region.phrase] == 1]
        plural += sum(count > 1 for count in boxes.values())
        for instance in (record.get("detection") or {}).get("instances", ()):
            numbers = box_numbers([instance["bbox"]], location)
            label = Expression(name, class_name(instance["category"], location), numbers, location, sides=sides)
            low, high = np.reshape(numbers, (2, 2))
            labels.append(Labelled(label, (low + high) / 2, high - low))
    made, notes = phrases_by_rule(labels)
    notes += [f"{plural:,} phrases are left out, since each names several boxes."] * bool(plural)
    return Table(path, written + made, "xyxy", kind="ODVG", notes=notes)
