"""Detection labels in COCO's and YOLO's formats, as Roboflow also exports them. Their phrases are made by rule."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from project.data.formats.tables import read_text
from project.data.scan import scan
from project.errors import UserError
from project.tasks.grounding.annotations.records import Records
from project.tasks.grounding.annotations.tables import (
    Expression,
    Table,
    box_numbers,
    class_name,
    image_name,
    stated_sides,
)
from project.tasks.grounding.words import tidy

_CLEARLY_APART = 0.5  # of the two boxes' mean extent, between their centres
_CLEARLY_LARGER = 1.5  # in area


class Labelled(NamedTuple):
    """An expression whose phrase is still a class name, with its box's centre and size in any one unit."""

    expression: Expression
    centre: np.ndarray
    size: np.ndarray

    @classmethod
    def of_xywh(cls, expression: Expression) -> "Labelled":
        corner, size = np.reshape(expression.numbers, (2, 2))
        return cls(expression, corner + size / 2, size)


def phrases_by_rule(labels: Iterable[Labelled]) -> tuple[list[Expression], list[str]]:
    """A phrase for each way in which a box differs clearly from the others of its class, and a note on the rest."""
    groups: dict[tuple[str, str], list[Labelled]] = {}
    for label in labels:
        groups.setdefault((label.expression.image, label.expression.phrase), []).append(label)
    expressions, unnamed = [], 0
    for (_, name), group in groups.items():
        named = _descriptions(tidy(name.replace("_", " ")).removeprefix("the "), group)
        expressions += [
            group[index].expression._replace(phrase=phrase, by_rule=True) for phrase, index in named.items()
        ]
        unnamed += len(group) - len(set(named.values()))
    note = f"{len(expressions):,} phrases are made by rule from class names, so scores say little about people's own."
    left_out = f" {unnamed:,} boxes are left out, since no rule tells them from others of their class."
    return expressions, [note + left_out * bool(unnamed)] if groups else []


def _descriptions(name: str, group: list[Labelled]) -> dict[str, int]:
    if len(group) == 1:
        return {f"the {name}": 0}
    centres, sizes = np.array([label.centre for label in group]), np.array([label.size for label in group])
    named: dict[str, int] = {}
    for axis, places in enumerate([("on the left", "on the right"), ("at the top", "at the bottom")]):
        order = centres[:, axis].argsort(kind="stable")
        apart = np.diff(centres[order, axis]) > _CLEARLY_APART * (sizes[order[1:], axis] + sizes[order[:-1], axis]) / 2
        named |= {f"the {name} {place}": order[end] for place, end in zip(places, (0, -1), strict=True) if apart[end]}
        if not axis and len(group) == 3 and apart.all():
            named[f"the {name} in the middle"] = order[1]
    order = (areas := sizes.prod(1)).argsort(kind="stable")
    clear = areas[order[1:]] > _CLEARLY_LARGER * areas[order[:-1]]
    return named | {f"the {word} {name}": order[end] for word, end in (("smallest", 0), ("largest", -1)) if clear[end]}


def read_coco(path: Path, records: Records) -> Table:
    """An annotation with a `phrase` keeps it, and so does the only annotation of an image with a `caption`."""
    content = records[0][1]
    images = {image["id"]: image for image in content["images"]}
    classes = {category["id"]: category["name"] for category in content.get("categories", ())}
    annotations: dict[object, list[dict]] = {}
    for annotation in content["annotations"]:
        annotations.setdefault(annotation["image_id"], []).append(annotation)
    written, labels, crowded = [], [], 0
    for key, entries in annotations.items():
        image, crowds = images[key], {entry["category_id"] for entry in entries if entry.get("iscrowd")}
        sides = stated_sides(image)
        for entry in entries:
            location = f"{path}, annotation {entry.get('id')}"
            name, numbers = image_name(image["file_name"], location), box_numbers([entry["bbox"]], location)
            if phrase := entry.get("phrase") or (len(entries) == 1 and image.get("caption")):
                written.append(Expression(name, tidy(phrase), numbers, location, sides=sides))
            elif entry["category_id"] in crowds:
                crowded += 1
            else:
                label = Expression(
                    name, class_name(classes[entry["category_id"]], location), numbers, location, sides=sides
                )
                labels.append(Labelled.of_xywh(label))
    made, notes = phrases_by_rule(labels)
    notes += [f"{crowded:,} boxes are left out, since a crowd of their class is in the image."] * bool(crowded)
    return Table(path, written + made, "xywh", kind="COCO labels", notes=notes)


def read_yolo(folder: Path) -> Table:
    """A folder `labels`, or a split's folder in it, whose images lie in the same place under `images`."""
    top = folder if folder.name == "labels" else folder.parent
    images, classes = top.with_name("images") / folder.relative_to(top), _yolo_classes(top)
    if not images.is_dir():
        raise UserError(f"{folder} looks like YOLO labels, but there is no {images} for their images.")
    labels = []
    for name in scan(images, quiet=True):
        file = (folder / name).with_suffix(".txt")
        for number, line in enumerate(read_text(file).splitlines() if file.exists() else (), 1):
            if not (cells := line.split()):
                continue
            location = f"{file}, line {number}"
            if cells[0] not in classes:
                raise UserError(f"{location}: there is no class {cells[0]}, of {len(classes)} counted from 0.")
            numbers = box_numbers(cells[1:], location)
            label = Expression(os.path.relpath(images / name, folder), classes[cells[0]], numbers, location)
            labels.append(Labelled(label, *np.reshape(numbers, (2, 2))))
    expressions, notes = phrases_by_rule(labels)
    if not expressions:
        raise UserError(f"{folder} has no box that a phrase picks out, for the images in {images}.")
    return Table(folder, expressions, "cxcywh", "shares", kind="YOLO labels", notes=notes)


def _yolo_classes(labels: Path) -> dict[str, str]:
    for folder in labels.parents[:2]:
        if (file := folder / "classes.txt").is_file():
            return {str(number): name for number, name in enumerate(read_text(file).strip().splitlines())}
        if (file := folder / "data.yaml").is_file():
            try:
                names = yaml.load(read_text(file), yaml.BaseLoader)["names"]  # as text, so that a class `no` stays
            except (yaml.YAMLError, LookupError, TypeError) as error:
                raise UserError(f"{file} should list the classes under names.") from error
            return names if isinstance(names, dict) else {str(number): name for number, name in enumerate(names)}
    raise UserError(f"{labels} looks like YOLO labels, but no data.yaml or classes.txt beside it names their classes.")
