"""Telling labels that list several classes, such as `rust scab`, from names of several words."""

from collections.abc import Collection, Iterable

SEPARATORS = "|;, "


def joined(tags: Iterable[str]) -> str:
    """One label for any number of classes. For none, it is the bare separator."""
    return SEPARATORS[0].join(sorted(tags)) or SEPARATORS[0]


def split_tags(label: str, separator: str) -> frozenset[str]:
    return frozenset(filter(None, (tag.strip() for tag in label.split(separator))))


def find_separator(labels: Collection[str], multi_label: bool | None) -> str | None:
    """What separates the classes in these distinct labels, or `None` if each label is one class."""
    present = [separator for separator in SEPARATORS if any(separator in label for label in labels)]
    if multi_label is not None:
        return (present or SEPARATORS)[0] if multi_label else None
    return next((each for each in present if each == SEPARATORS[0] or _are_combinations(labels, each)), None)


def _are_combinations(labels: Collection[str], separator: str) -> bool:
    """`golden retriever` and `very mild` are not: few of their words are classes too, or return in other labels."""
    sets = {split_tags(label, separator) for label in labels}
    count, alone = len(frozenset().union(*sets)), {tag for tags in sets if len(tags) == 1 for tag in tags}
    if len(sets) >= 2 * count:
        return any(tags - {tag} in sets for tags in sets for tag in tags)
    return len(sets) > count and any(len(tags) > 1 and tags <= alone for tags in sets)
