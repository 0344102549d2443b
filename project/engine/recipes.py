"""Choosing a recipe for a run that names none, from its data and its device."""

import itertools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from project.data.formats.shards import SHARD_ENDINGS
from project.data.scan import IMAGE_ENDINGS, ending, subfolders
from project.engine.run_folder import RunFolder

_BYTES_PER_IMAGE = 10_000  # in shards, whose images cannot be counted without reading them


class RecipeChoice(NamedTuple):
    """A recipe such as `imagenet/small`; why, as a clause; and the recipe that the user might want in its place."""

    recipe: str
    reason: str
    alternative: str


@dataclass
class Situation:
    """What a task chooses its recipe from.

    device: `cpu`, `cuda` or `mps`.
    given: the settings that the user has made, by dotted key. They win over the recipe, which must suit them.
    """

    root: Path
    device: str
    given: dict[str, Any]

    def count_images(self, limit: int, endings: frozenset[str] = IMAGE_ENDINGS) -> int:
        """About how many images are in and below the root, counted no further than `limit`."""
        count, seen, pending = 0, set(), [self.root]
        while pending and count < limit:
            if (real := (folder := pending.pop()).resolve()) in seen or not os.access(folder, os.R_OK):
                continue
            seen.add(real)
            with os.scandir(folder) as entries:
                names = [entry.name for entry in itertools.islice(entries, 10 * limit) if entry.name[0] != "."]
            count += sum(ending(name) in endings for name in names)
            shards = (folder / name for name in names if ending(name) in SHARD_ENDINGS)
            count += sum(shard.stat().st_size for shard in shards if shard.exists()) // _BYTES_PER_IMAGE
            if count < limit:
                pending += [folder / name for name in subfolders(folder)]
        return min(count, limit)


def stored_config(run_dir: object) -> dict[str, Any] | None:
    """The configuration of the run that a command with this `run.dir` would resume."""
    folder = RunFolder(str(run_dir))
    if run_dir is None or not (folder.last.exists() and folder.config.exists()):
        return None
    return yaml.safe_load(folder.config.read_bytes())
