"""Finding phrases in images, and drawing what was found."""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import nms

from project.data import pictures
from project.data.inputs import Input, find_inputs, in_batches, read_inputs
from project.data.scan import DiskSpelling, ending
from project.data.streams import upload
from project.errors import UserError, format_list
from project.files import PathLike
from project.tasks.grounding.annotations.records import TABLE_ENDINGS
from project.tasks.grounding.annotations.tables import image_name, phrases_of, read_rows
from project.tasks.grounding.drawing import COLOURS, outlined
from project.tasks.grounding.network.frozen import FrozenNet
from project.tasks.grounding.network.lbyl import LBYLNet
from project.tasks.grounding.transforms.letterbox import Letterbox
from project.tasks.grounding.words import Tokeniser, split_words, tidy

log = logging.getLogger(__name__)

Network = LBYLNet | FrozenNet
PhraseEncoder = Callable[[Sequence[str]], torch.Tensor]

_SAME_OBJECT = 0.5  # an IoU above this
_REMEMBERED_PHRASES = 4096
_DRAWN_SIDES = (512, 1600)
_CUDA_STEP = 16  # pairs; cuDNN tunes itself anew for each batch size


class Match(NamedTuple):
    """A phrase's likeliest box, as xyxy in the upright image's own pixels, and its probability among all candidates.

    `box` is `None` where that probability is below the minimum that was asked for.
    """

    image: str
    phrase: str
    box: list[float] | None
    score: float
    others: list[dict[str, Any]]  # the `box` and `score` of the next likeliest objects

    @classmethod
    def of(cls, image: str, phrase: str, found: np.ndarray, min_score: float = 0) -> "Match":
        """From boxes with their scores, (N, 5), the likeliest first."""
        best, *others = ({"box": row[:4].round(2).tolist(), "score": round(float(row[4]), 6)} for row in found)
        others = [other for other in others if other["score"] >= min_score]
        return cls(image, phrase, best["box"] if best["score"] >= min_score else None, best["score"], others)

    def record(self, with_others: bool = False) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if with_others or key != "others"}


class Query(NamedTuple):
    """An image, and its phrases by their position in the output."""

    entry: Input
    phrases: dict[int, str]


def phrase_encoder(net: Network, tokeniser: Tokeniser) -> PhraseEncoder:
    """Runs the text encoder, and remembers recent phrases, so that one asked of many images is encoded once."""
    known: dict[str, torch.Tensor] = {}

    def encode(phrases: Sequence[str]) -> torch.Tensor:
        if len(known) > _REMEMBERED_PHRASES:
            known.clear()
        if new := [phrase for phrase in phrases if phrase not in known]:
            known.update(zip(new, net.text(upload(tokeniser(new), net.normalise.mean.device)), strict=True))
        return torch.stack([known[phrase] for phrase in phrases])

    return encode


def locate(
    net: Network,
    levels: Sequence[torch.Tensor],
    encode: PhraseEncoder,
    phrases: Sequence[Sequence[str]],
    batch_size: int,
    count: int = 1,
) -> list[np.ndarray]:
    """Per image, (its phrases, count, 5): the likeliest xyxy boxes in input pixels, each with its probability.

    `levels` are the encoded images. Each distinct phrase is encoded once, and `batch_size` pairs are scored at a time.
    """
    distinct = {phrase: index for index, phrase in enumerate(dict.fromkeys(itertools.chain(*phrases)))}
    sentences, found = torch.cat([encode(part) for part in itertools.batched(distinct, batch_size)]), []
    for pairs in itertools.batched(
        ((image, distinct[text]) for image, texts in enumerate(phrases) for text in texts), batch_size
    ):
        repeats = pairs[-1:] * (-len(pairs) % _CUDA_STEP if sentences.is_cuda and len(pairs) > 1 else 0)
        image, phrase = upload(torch.tensor(pairs + repeats), sentences.device).T
        boxes, scores = net.find([maps[image] for maps in levels], sentences[phrase], count)
        found.append(torch.cat([boxes, scores[..., None]], 2)[: len(pairs)])
    return np.split(torch.cat(found).cpu().double().numpy(), np.cumsum([len(texts) for texts in phrases])[:-1])


def read_queries(inputs: Any, phrases: Sequence[str], columns: dict[str, str], tokeniser: Tokeniser) -> list[Query]:
    """Pair each image with all `phrases`, and each row of a table with its own."""
    phrases = [tidy(phrase) for phrase in phrases]
    for phrase in phrases:
        if not split_words(phrase):
            raise UserError(f"--phrase {phrase!r} is empty: it has no word. Say what to find, as in 'the left dog'.")
        tokeniser.check(phrase, "--phrase")
    queries: dict[str, Query] = {}
    positions = itertools.count()

    def ask(entry: Input, phrase: str) -> None:
        queries.setdefault(entry.name, Query(entry, {})).phrases[next(positions)] = phrase

    entries = find_inputs(inputs)
    tables = [entry for entry in entries if ending(entry.name) in TABLE_ENDINGS]
    if phrases and len(tables) == len(entries):
        raise UserError(f"{tables[0].name} brings its own phrases. Leave out --phrase, or give images.")
    if not phrases and len(tables) < len(entries):
        raise UserError(
            "Say what to find, as in --phrase 'the dog on the left', or give a table of images and phrases."
        )
    for entry in entries:
        if ending(entry.name) not in TABLE_ENDINGS:
            for phrase in phrases:
                ask(entry, phrase)
            continue
        spelling = DiskSpelling(entry.source.parent)
        for location, row in read_rows(entry.source, columns):
            name = image_name(row["image"], location)
            if not os.path.isfile(path := entry.source.parent / spelling(name)):
                raise UserError(
                    f"{location}: {path} does not exist. Give image paths starting from the table's folder."
                )
            for phrase in phrases_of(row["phrase"], location):
                tokeniser.check(phrase, location)
                ask(Input(str(path), path), phrase)
    asked = {phrase for query in queries.values() for phrase in query.phrases.values()}
    if unknown := sorted({word for phrase in asked for word in tokeniser.unknown(phrase)}):
        log.warning(
            "No training phrase had these words, so they tell the model nothing: %s", format_list(map(repr, unknown))
        )
    return list(queries.values())


def ground(
    net: Network,
    tokeniser: Tokeniser,
    facts: dict[str, Any],
    queries: list[Query],
    *,
    top_k: int,
    min_score: float,
    draw: PathLike | None,
    batch_size: int,
) -> list[Match]:
    def prepare(image: np.ndarray) -> tuple[Letterbox, np.ndarray, np.ndarray | None]:
        letterbox = Letterbox.of(len(image), image.shape[1], facts)
        shown = None if draw is None else pictures.fitted(image, int(np.clip(max(image.shape), *_DRAWN_SIDES)))
        return letterbox, letterbox.pad(letterbox.resize(image), facts["fill"]), shown

    asked = {query.entry.name: query.phrases for query in queries}
    files = dict(zip(asked, _picture_names(list(asked)), strict=True))
    prepared = read_inputs([query.entry for query in queries], prepare, facts["exif"])
    count, matches = 1 if top_k == 1 else net.candidates_per_box * top_k, {}
    encode = phrase_encoder(net, tokeniser)
    views = (((entry, letterbox, shown), view) for entry, (letterbox, view, shown) in prepared)
    for tags, images in in_batches(views, batch_size, net.normalise.mean.device):
        phrases = [list(asked[entry.name].values()) for entry, _, _ in tags]
        found = locate(net, net.encode_image(images), encode, phrases, batch_size, count)
        for (entry, letterbox, shown), per_phrase in zip(tags, found, strict=True):
            image_matches = {
                position: Match.of(entry.name, phrase, _distinct(candidates, letterbox, top_k), min_score)
                for (position, phrase), candidates in zip(asked[entry.name].items(), per_phrase, strict=True)
            }
            matches.update(image_matches)
            if draw is not None and shown is not None:
                picture = _drawn(shown, list(image_matches.values()), shown.shape[1] / letterbox.width)
                pictures.save_image(Path(draw).expanduser() / files[entry.name], picture)
    return [matches[position] for position in sorted(matches)]


def _distinct(found: np.ndarray, letterbox: Letterbox, top_k: int) -> np.ndarray:
    """The first `top_k` of the candidates (N, 5) that mark different objects, in image pixels."""
    found = np.column_stack([letterbox.to_image(found[:, :4]), found[:, 4]])
    if top_k == 1:
        return found
    candidates = torch.from_numpy(found)
    return found[nms(candidates[:, :4], candidates[:, 4], _SAME_OBJECT)[:top_k].numpy()]


def _drawn(image: np.ndarray, matches: list[Match], scale: float) -> np.ndarray:
    boxes = []
    for match, colour in zip(matches, itertools.cycle(COLOURS)):
        if match.box is None:
            continue
        boxes += [(scale * np.array(other["box"]), colour, "") for other in match.others]
        boxes.append((scale * np.array(match.box), colour, f"{match.phrase[:60]} ({match.score:.2f})"))
    return outlined(image, boxes)


def _picture_names(images: list[str]) -> Iterator[str]:
    """A name for each image's picture. Images with the same stem are numbered."""
    seen: dict[str, int] = {}
    for stem in (Path(image).stem for image in images):
        seen[stem.lower()] = number = seen.get(stem.lower(), 0) + 1
        yield f"{stem}_boxes{'' if number == 1 else number}.png"
