"""What both stages leave in a run folder: a table of each sample's scores, and a panel of a few samples."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from project.data import pictures
from project.data.formats.tables import write_table
from project.engine.scoring import Rows
from project.tasks.view_synthesis.samples import Photos
from project.tasks.view_synthesis.stereo import StereoPairs

_SHOWN = 4


def write_scores(rows: Rows, samples: Photos | StereoPairs, folder: Path) -> None:
    names = [name for name in rows if name != "index"]
    lines = (
        [samples.name(index), *("" if math.isnan(value) else round(value, 5) for value in values)]
        for index, *values in zip(*(rows[name].tolist() for name in ("index", *names)), strict=True)
    )
    write_table(folder / "scores.csv", ["path", *names], lines)


def shown(rows: Rows) -> list[int]:
    """The samples of the panel, which stay the same through a run."""
    count = len(rows["index"])
    return rows["index"][torch.linspace(0, count - 1, min(_SHOWN, count)).long()].tolist()


def make_panel(lines: Iterable[Mapping[str, Tensor]]) -> np.ndarray:
    """A row for each line of pictures (1, 1 or 3, H, W), by caption."""

    def cell(caption: str, picture: Tensor) -> np.ndarray:
        return pictures.captioned(pictures.fitted(pictures.from_tensor(picture[0].expand(3, -1, -1)), 256), caption)

    return pictures.grid([[cell(*entry) for entry in line.items()] for line in lines])
