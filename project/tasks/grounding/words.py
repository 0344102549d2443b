"""Phrases: mirroring them, and turning them into token ids."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from project.errors import UserError, require

MAX_TOKENS = 128
PADDING = -1
SPECIAL = ("<pad>", "<go>", "<eos>", "<unk>")
_END, _UNKNOWN = 2, 3

_RUNS = re.compile(r"\w+|\W+")
_SIDE = re.compile(
    r"\b(far|top|bottom|upper|lower|front|back|middle|mid|center|centre)?(left|right)"
    r"(most|est|er|ish|wards?|hand(?:ed)?|side)?\b",
    re.IGNORECASE,
)


def tidy(phrase: str) -> str:
    """A phrase as typed, with single spaces and one spelling of each accent."""
    return " ".join(unicodedata.normalize("NFC", phrase).encode(errors="replace").decode().split())


def mirrored(phrase: str) -> str:
    """Swap left and right, also in words such as `leftmost` and `topleft`, but not in `bright` or `upright`."""
    return _SIDE.sub(lambda m: f"{m[1] or ''}{'right' if m[2].lower() == 'left' else 'left'}{m[3] or ''}", phrase)


def split_words(phrase: str) -> list[str]:
    runs = [run for run in _RUNS.findall(phrase.strip().lower()) if run != " "]
    return runs[:-1] if runs[-1:] == ["."] else runs


def build_vocabulary(phrases: Iterable[str], known: Sequence[str] = SPECIAL) -> list[str]:
    """`known`, followed by the other words of `phrases` and of their mirror images."""
    words = {word for phrase in set(phrases) for word in split_words(phrase)}
    return [*known, *sorted((words | set(map(mirrored, words))) - set(known))]


@functools.lru_cache(2)  # a large vocabulary takes a second to parse
def _word_pieces(description: str) -> Any:
    pieces = require("tokenizers", "text").Tokenizer.from_str(description)
    pieces.no_padding()
    pieces.no_truncation()
    return pieces


class Tokeniser:
    """`text` holds either a `vocabulary` of words, or a Hugging Face `tokenizer` as JSON. Phrases are lower-cased."""

    def __init__(self, text: dict[str, Any]) -> None:
        self.words = {word: number for number, word in enumerate(text.get("vocabulary", ()))}
        self.pieces = None if self.words else _word_pieces(text["tokenizer"])
        self.limit = text.get("most_tokens", MAX_TOKENS)

    def ids(self, phrase: str) -> list[int]:
        if self.pieces:
            return self.pieces.encode(phrase.strip().lower()).ids
        return [*(self.words.get(word, _UNKNOWN) for word in split_words(phrase)), _END]

    def unknown(self, phrase: str) -> list[str]:
        return [] if self.pieces else [word for word in split_words(phrase) if word not in self.words]

    def check(self, phrase: str, location: str) -> None:
        """Refuse a phrase that is too long. `location` says where it stands."""
        # No token is shorter than a byte, so that most phrases need not be tokenised for this.
        if len(phrase.encode()) + 4 > self.limit and (count := len(self.ids(phrase))) > self.limit:
            raise UserError(
                f"{location}: the phrase {phrase[:40]!r}... has {count:,} tokens, and the limit is {self.limit}. "
                "Shorten it."
            )

    def __call__(self, phrases: Sequence[str], few_lengths: bool = False) -> torch.Tensor:
        """Ids (N, L), filled up with `PADDING`. With `few_lengths`, L is a power of two, so few graphs are compiled."""
        rows = [self.ids(phrase) for phrase in phrases]
        length = max(map(len, rows))
        if few_lengths:
            length = min(max(8, 1 << (length - 1).bit_length()), self.limit)
        tokens = np.full((len(rows), length), PADDING)
        for slots, row in zip(tokens, rows, strict=True):
            slots[: len(row)] = row
        return torch.from_numpy(tokens)
