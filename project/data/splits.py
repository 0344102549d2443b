"""The one way in which every task's data is split, so that no score is of a sample that was trained on."""

import logging
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from project.data import seeding
from project.data.fingerprints import Fingerprints
from project.data.near_duplicates import near_duplicate_groups
from project.data.split_record import SplitRecord
from project.errors import MissingSplit, UserError, format_list

log = logging.getLogger(__name__)


class Identities(NamedTuple):
    """Who the N samples of a split are. Samples of one image have the same fingerprint, and so stay together.

    name: gives a sample's name for messages and lists.
    labels: a whole number for each sample that changes when its label does.
    classes: each sample's class, if every class must keep a training sample.
    groups: numbers for the sets that must stay on one side, such as recordings; by default near-duplicates.
    scorable: which samples give a meaningful score, if not all do. At least one of them is held out.
    """

    images: Fingerprints
    name: Callable[[int], str]
    labels: np.ndarray | None = None
    classes: np.ndarray | None = None
    groups: np.ndarray | None = None
    scorable: np.ndarray | None = None


class Part(Protocol):
    """A task's samples of one split, as it finds them on disk."""

    def identities(self) -> Identities: ...

    def only(self, kept: np.ndarray) -> Self:
        """The samples where the boolean `kept` is true."""

    def usable(self, training: bool, problems: dict[str, str]) -> Self:
        """Without damaged samples, which are noted in `problems`. Unless for `training`, one is an error."""

    def positional_hold_out(self, settings: dict[str, Any]) -> np.ndarray | None:
        """The samples that a run of format 1 held out, if these are still the ones that it split; else `None`.

        `settings` has that run's data arguments, its number of training samples as `size`, and its `facts`.
        """


@dataclass
class Choice[P: Part]:
    """`name` is the prefix of the scores of `scored`, and `lists` has JSON files for the run folder."""

    training: P | None
    scored: P | None
    name: str
    record: SplitRecord
    lists: dict[str, Any] = field(default_factory=dict)
    has_test: bool = False  # whether a test split is left to be scored at the end


@dataclass
class Splitter[P: Part]:
    """Chooses what is trained on and what is scored.

    find: gives the split of a name, or `None`. For `train` it gives all samples if there are no splits.
    source: the data's name in messages.
    record: that of the weights at hand.
    """

    find: Callable[[str], P | None]
    source: object
    record: SplitRecord
    problems: dict[str, str]
    seed: int = 0
    fraction: float = 0.1
    folds: int | None = None
    fold: int = 0
    validate_on_test: bool = False

    def __post_init__(self) -> None:
        self._found: dict[str, P | None] = {}
        self._lists: dict[str, Any] = {}

    def for_training(self, split: str) -> Choice[P]:
        test_name, split = (split, "val") if split.lower().startswith("test") else ("test", split)
        if (pool := self._find("train")) is None:
            raise UserError(f"{self.source} has no split named train. To score it, use project.evaluate.")
        pool = pool.usable(True, self.problems)
        given = None if self.folds else self._find("val" if split == "train" else split)
        if given is None and split not in ("val", "train"):
            raise self._missing(split)
        test = self._optional_test(test_name)
        on_test = given is None and test is not None and self._wants_test()
        if on_test:
            given, test, split = test, None, "train" if split == "train" else test_name
        self._recall_positional(pool, has_given=given is not None)
        if test is not None:
            pool = self._without_copies(pool, test, test_name)
        if given is None:
            held = self._hold_out(pool.identities())
            training, scored = pool.only(~held), pool.only(held)
            self._lists["validation_split.json"] = {"val": _names(scored.identities())}
        else:
            scored = given.usable(False, self.problems)
            training = self._without_copies(pool, scored, split)
        record = self.record.extended(training.identities().images, scored.identities().images, on_test)
        scored, split = (training, split) if split == "train" else self._untrained(scored, record, split)
        return Choice(training, scored, split, record, self._lists, test is not None)

    def for_scoring(self, split: str, with_training: bool = False) -> Choice[P]:
        """`with_training` also gives the training samples, for a score that looks things up in them."""
        if split not in ("train", "all") and not (self.folds and split == "val"):
            if (given := self._find(split)) is not None:
                return self._score_given(given, split, with_training)
            if split != "val":
                raise self._missing(split)
        test = self._optional_test("test") if split == "val" else None
        if test is not None and (self._wants_test() or not self.record):
            return self._score_given(test, "test", with_training)
        if (pool := self._find("train")) is None:
            if test is None:
                raise self._missing(split)
            return self._score_given(test, "test", with_training)
        if split == "all":
            return self._choice(pool if with_training else None, pool, split)
        self._recall_positional(pool, has_given=split == "train" and self._find("val") is not None)
        trained, held = self.record.sides(pool.identities().images)
        if split == "train":
            return self._choice(pool.only(~held) if with_training else None, pool.only(~held), split, training=True)
        if 2 * (trained | held).sum() < min(len(trained), self.record.trained.size or len(trained)):  # other data
            if test is not None:
                return self._score_given(test, "test", with_training)
            held = self._hold_out(pool.identities()) if with_training else np.ones_like(held)
        elif held.any():
            log.info("This is the training data, so only the %s images held out of it count.", _count(pool, held))
        else:
            held = np.ones_like(held)
        scored, split = self._untrained(pool.only(held), self.record, split, resaved=True)
        return self._choice(pool.only(~held) if with_training and not held.all() else None, scored, split)

    def _find(self, name: str) -> P | None:
        if name not in self._found:
            self._found[name] = self.find(name)
        return self._found[name]

    def _missing(self, split: str) -> MissingSplit:
        return MissingSplit(f"{self.source} has no split named {split}. Check data.root and data.split.")

    def _optional_test(self, name: str) -> P | None:
        """A test split that was not asked for by name may be one without labels."""
        try:
            test = self._find(name)
        except UserError as error:
            if name != "test":
                raise
            log.warning("The test split is left out. %s", error)
            return None
        if test is None and name != "test":
            raise self._missing(name)
        return test

    def _wants_test(self) -> bool:
        return self.validate_on_test or self.record.validates_on_test

    def _choice(self, bank: P | None, scored: P, name: str, training: bool = False) -> Choice[P]:
        bank = None if bank is None else bank.usable(True, self.problems)
        return Choice(bank, scored.usable(training, self.problems), name, self.record, self._lists)

    def _score_given(self, given: P, split: str, with_training: bool) -> Choice[P]:
        bank = self._find("train") if with_training else None
        if bank is not None:
            images = bank.identities().images
            bank = bank.only(~images.among(given.identities().images) & ~images.among(self.record.held_out))
        return self._choice(bank, *self._untrained(given, self.record, split))

    def _recall_positional(self, pool: P, has_given: bool) -> None:
        """Turn the record of format 1, whose split went by the files' order, into one of images."""
        if (settings := self.record.positional) is None:
            return
        images = pool.identities().images
        all_trained = has_given or settings["size"] == images.size
        held = np.zeros(images.size, bool) if all_trained else pool.positional_hold_out(settings)
        if held is None and str(self.source) == settings["root"]:
            log.warning(
                "The files have changed since this checkpoint was trained, and its format does not record which were "
                "held out. So all of them count as trained on."
            )
            held = np.zeros(images.size, bool)
        self.record = replace(self.record, positional=None)
        if held is not None:
            self.record = self.record.extended(images.only(~held), images.only(held), self.record.validates_on_test)

    def _without_copies(self, pool: P, scored: P, split: str) -> P:
        """Take the images of a scored split out of training, unless the weights have seen them or nothing is left."""
        identities = pool.identities()
        shared = identities.images.among(scored.identities().images)
        if not shared.any():
            return pool
        names = _names(identities, shared)
        self._lists.setdefault("shared_images.json", {"images": []})["images"] += names
        dropped = shared & ~identities.images.among(self.record.trained) & ~shared.all()
        fate = "They are left out of training" if dropped.any() else "They are not scored as that split"
        log.warning(
            f"{len(names):,} images are in both train and {split}: {format_list(names, 3)}. {fate}, and "
            "shared_images.json lists them."
        )
        return pool.only(~dropped)

    def _untrained(self, scored: P, record: SplitRecord, split: str, resaved: bool = False) -> tuple[P, str]:
        """The samples that were not trained on, and the split's name; or, if there are none, all of them as `train`."""
        identities = scored.identities()
        trained = record.sides(identities.images, resaved)[0]
        if not trained.any():
            return scored, split
        if trained.all():
            log.warning("All of these images are training data of this model, so the scores are named train/.")
            return scored, "train"
        names = _names(identities, trained)
        self._lists["not_scored.json"] = {"trained_on": names}
        log.warning(
            f"{len(names):,} images of {split} were trained on, so they are not scored: {format_list(names, 3)}. "
            "not_scored.json lists them."
        )
        return scored.only(~trained), split

    def _hold_out(self, identities: Identities) -> np.ndarray:
        """An image's side follows from the seed and the pixels of its group alone, unless the record knows it."""
        images = identities.images
        if not images.size or (not self.fraction and not self.folds):
            return np.zeros(images.size, bool)
        classes = np.zeros(images.size, np.int64) if identities.classes is None else identities.classes
        was_trained, was_held = self.record.sides(images)
        if (groups := identities.groups) is None:
            groups = near_duplicate_groups(images, classes)
            # A split that the record knows stays as it is, even where it runs through a group.
            groups = 2 * groups + (was_held & np.isin(groups, groups[was_trained]))
        groups = np.unique(groups, return_inverse=True)[1]
        keys = np.full(groups.max() + 1, np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(keys, groups, images.digest)
        draws = seeding.uniform(seeding.mix(self.seed, "split"), keys, 1)[:, 0]
        if self.folds:
            draws = (draws - self.fold / self.folds) % 1
        trained, known = (np.bincount(groups, side, len(keys)) > 0 for side in (was_trained, was_held))
        drawn = draws < (1 / self.folds if self.folds else self.fraction)
        held = (drawn if self.folds else drawn | known) & ~trained
        # Only where chance leaves a class without training, or nothing to score, do the other files have a say.
        trainable = np.bincount(classes, ~held[groups])
        for lacking in np.flatnonzero((trainable == 0) & (np.bincount(classes) > 0)):
            members = groups[classes == lacking]
            held[members[draws[members].argmax()]] = False
        scorable = np.bincount(groups, identities.scorable) > 0
        if not (held & scorable).any():
            sizes = np.bincount(classes)
            for group in np.lexsort((draws, ~scorable)):
                if trained[group] or (held.any() and not scorable[group]):
                    continue
                if (np.bincount(classes[groups == group], minlength=len(sizes)) < sizes)[sizes > 0].all():
                    held[group] = True
                    break
        chosen = held[groups]
        # Groups may share an image, such as a black frame.
        return chosen if identities.groups is None else chosen & ~images.among(images.only(~chosen))


def by_position(settings: dict[str, Any], count: int, strata: np.ndarray | None = None) -> np.ndarray | None:
    """The usual `Part.positional_hold_out`, for `count` samples."""
    fraction = 0.1 if settings["val_fraction"] is None else settings["val_fraction"]
    held = seeding.hold_out(count, fraction, settings["seed"], strata)
    return held if np.count_nonzero(~held) == settings["size"] else None


def label_codes(labels: Iterable[object]) -> np.ndarray:
    """Numbers for `Identities.labels`, from anything that has a stable `repr`."""
    return np.array([zlib.crc32(repr(label).encode(errors="backslashreplace")) for label in labels], np.int64)


def content_key(identities: Identities) -> int:
    """A number that changes when a split's images or labels do, but not with their order or names."""
    labels = 0 if identities.labels is None else identities.labels.astype(np.uint64) << np.uint64(16)
    draws = seeding.uniform(0, identities.images.digest ^ labels, 1)
    return int((draws * 2**53).astype(np.uint64).sum(dtype=np.uint64))


def _names(identities: Identities, chosen: np.ndarray | None = None) -> list[str]:
    indices = range(identities.images.size) if chosen is None else np.flatnonzero(chosen).tolist()
    return list(dict.fromkeys(map(identities.name, indices)))


def _count(part: Part, chosen: np.ndarray) -> str:
    return f"{len(np.unique(part.identities().images.digest[chosen])):,}"
