"""Choosing a recipe for a run that names none, from its data and its device."""

import itertools
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from project.data.formats.shards import SHARD_ENDINGS
from project.data.scan import IMAGE_ENDINGS, ending, subfolders
from project.engine.checkpoint.files import read_checkpoint
from project.engine.checkpoint.migrations import ENTRY
from project.engine.configs import Config
from project.engine.run_folder import RESOURCE_KEYS, RunFolder

_LENGTH_KEYS = ("trainer.max_epochs", "trainer.max_steps", "trainer.check_val_every_n_epoch")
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
        For `suggest_settings`, they include the recipe's own.
    settings: all settings by dotted key, defaults included.
    """

    root: Path
    device: str
    given: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    training: bool = True

    def count_images(self, limit: int, endings: frozenset[str] = IMAGE_ENDINGS) -> int:
        """About how many images are in and below the root, counted no further than `limit`."""
        if self.settings.get("data.root", self.root) is None:
            return min(self.settings.get("data.demo") or 0, limit)
        count, seen, pending = 0, set(), [self.root] * self.root.is_dir()
        while pending and count < limit:
            if (real := (folder := pending.pop()).resolve()) in seen or not os.access(folder, os.R_OK):
                continue
            seen.add(real)
            with os.scandir(folder) as entries:
                names = [entry.name for entry in itertools.islice(entries, 10 * limit) if entry.name[0] != "."]
            count += sum(ending(name) in endings for name in names)
            shards = (folder / name for name in names if ending(name) in SHARD_ENDINGS)
            if endings == IMAGE_ENDINGS:
                count += sum(shard.stat().st_size for shard in shards if shard.exists()) // _BYTES_PER_IMAGE
            if count < limit:
                pending += [folder / name for name in subfolders(folder)]
        return min(count, limit)


def stored_config(run_dir: object) -> dict[str, Any] | None:
    """The configuration of the run that a command with this `run.dir` would resume."""
    folder = RunFolder(str(run_dir))
    if run_dir is None or not folder.last.exists():
        return None
    if folder.config.exists():
        return yaml.safe_load(folder.config.read_bytes())
    return read_checkpoint(folder.last)[ENTRY]["config"]


def inherited_settings(stored: Config, given: Collection[str]) -> dict[str, Any]:
    """The settings that the product chose for a stored run, and chooses again to resume it, whatever it would today.

    `given` are the keys of the command that resumes. Those, and the first command's, are left to be compared.
    """
    sections = ("model.", "data.", "optimizer.", "schedule.", *(_LENGTH_KEYS if "given" in stored else ()))
    users = (*given, *stored.get("given", ()), "data.root", "data.seed", *RESOURCE_KEYS)
    return {
        f"{section}.{name}": value
        for section, settings in stored.items()
        if isinstance(settings, dict)
        for name, value in settings.items()
        if (key := f"{section}.{name}").startswith(sections)
        and not any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in users)
    }
