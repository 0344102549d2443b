"""Training and scoring the frozen model on features that are computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from project.data.samples import Batch, Request, Samples
from project.data.streams import upload
from project.engine.features import cached_features, images_key
from project.errors import UserError
from project.tasks.grounding.network.frozen import FrozenNet, encoders_are_frozen
from project.tasks.grounding.samples import ValidationSamples
from project.tasks.grounding.split import Split
from project.tasks.grounding.words import Tokeniser, mirrored

_VERSION = 1  # raised when the encoders give other features for the same weights
_MAX_PHRASES = 6  # of one image in one step


@dataclass
class TrainingImages(Samples):
    """A sample is an image, perhaps mirrored, with some of its phrases. A batch names them, and holds no pixels.

    A set of fewer than `min_epoch` images is gone through several times in an epoch.
    """

    split: Split
    fill: Sequence[int]
    flip: float
    min_epoch: int

    def __post_init__(self) -> None:
        self.expressions = ValidationSamples(self.split, self.fill).expressions
        self.per_image = min(_MAX_PHRASES, max(map(len, self.expressions)))

    def __len__(self) -> int:
        return len(self.expressions) * max(1, round(self.min_epoch / len(self.expressions)))

    def load(self, request: Request) -> Batch:
        images, flips = request.indices % len(self.expressions), request.uniform("flip", 1)[:, 0] < self.flip
        boxes, phrases = [], []
        for index, image, flip in zip(request.indices.tolist(), images, flips, strict=True):
            order = np.random.default_rng(request.sample_seed(index)).permutation(self.expressions[image])
            chosen = np.resize(order, self.per_image)
            letterbox, box = self.split.images.letterbox(self.split.rows[chosen[0]]), self.split.boxes[chosen]
            boxes.append(letterbox.to_input(letterbox.mirror(box.T).T if flip else box))
            phrases.append([mirrored(text) if flip else text for text in self.split.phrases[chosen]])
        box = torch.from_numpy(np.stack(boxes)).float()  # type: ignore[assignment]
        return {"image_index": images, "mirrored": flips, "phrases": phrases, "box": box}


@dataclass
class _MirroredImages(ValidationSamples):
    def load(self, request: Request) -> Batch:
        images = self.split.images
        rows = self.rows[request.indices]
        views = [images.letterbox(row).pad(images.image(row)[:, ::-1], self.fill) for row in rows]
        return {"image": torch.from_numpy(np.stack(views))}


@dataclass
class _Phrases(Samples):
    phrases: list[str]
    tokeniser: Tokeniser

    def __len__(self) -> int:
        return len(self.phrases)

    def load(self, request: Request) -> Batch:
        return {"tokens": self.tokeniser([self.phrases[index] for index in request.indices])}


class SplitFeatures:
    """The features of a split's images and phrases, and of their mirror images if training flips them."""

    def __init__(self, net: FrozenNet, tokeniser: Tokeniser, samples: TrainingImages | ValidationSamples) -> None:
        if not isinstance(net, FrozenNet):
            raise UserError("data.cache_features=true needs model.architecture=frozen. Leave the key out.")
        mirror = isinstance(samples, TrainingImages) and samples.flip > 0
        self.net, self.samples, split = net, samples, samples.split
        views = [kind(split, samples.fill) for kind in (ValidationSamples, _MirroredImages)[: 1 + mirror]]
        self._images = [self._encode_images(view) for view in views]
        written = set(split.phrases)
        self._phrases: dict[str, np.ndarray] = {}
        for part in filter(None, (written, set(map(mirrored, written)) - written if mirror else set())):
            phrases = sorted(part, key=lambda phrase: (len(phrase), phrase))  # little padding in each batch
            self._phrases |= zip(phrases, self._encode_phrases(_Phrases(phrases, tokeniser)), strict=True)

    def images(self, indices: Sequence[int] | np.ndarray, flips: np.ndarray | None = None) -> torch.Tensor:
        views = np.zeros(len(indices), int) if flips is None else flips.astype(int)
        return self._upload([self._images[view][index] for view, index in zip(views, indices, strict=True)])

    def phrases(self, phrases: Sequence[str]) -> torch.Tensor:
        return self._upload([self._phrases[phrase] for phrase in phrases])

    def of_batch(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The images' features (N, C, D) and the phrases' (N, P, 1 + words, D), for a batch of `TrainingImages`."""
        if not encoders_are_frozen(self.net):
            raise UserError("An encoder has been thawed, so its features change. Set data.cache_features=false.")
        phrases = self.phrases([phrase for texts in batch["phrases"] for phrase in texts])
        return self.images(batch["image_index"], batch["mirrored"]), phrases.unflatten(0, batch["box"].shape[:2])

    def calibrate(self) -> None:
        """Give the head the statistics of evenly spaced samples, which are the same on every rank."""
        images, expressions = np.arange(len(self.samples.expressions)), np.concatenate(self.samples.expressions)
        phrases = self.samples.split.phrases[expressions[:: 1 + len(expressions) // 1000]]
        self.net.calibrate_once(self.images(images[:: 1 + len(images) // 64]), self.phrases(phrases.tolist()))

    def _upload(self, arrays: list[np.ndarray]) -> torch.Tensor:
        return upload(torch.from_numpy(np.stack(arrays)), self.net.calibrated.device)

    def _encode_phrases(self, samples: _Phrases) -> np.ndarray:
        encode, key = _Encoder(self.net.text), (_VERSION, list(map(samples.tokeniser.ids, samples.phrases)))
        return np.asarray(
            cached_features(self.net.text, lambda batch: encode(batch["tokens"]), samples, key, what="phrases")[0]
        )

    def _encode_images(self, view: ValidationSamples) -> np.ndarray:
        images, encode, normalise = view.split.images, _Encoder(self.net.backbone), self.net.normalise
        fitting = (images.size, images.whole_pixels, images.stretch, tuple(view.fill), type(view).__name__)
        key = (
            (_VERSION, *fitting, normalise.mean.tolist(), normalise.std.tolist()),
            (images_key(images.pack.fingerprints(view.rows).digest), images.pack.orientation[view.rows].tolist()),
        )
        return cached_features(self.net.backbone, lambda batch: encode(normalise(batch["image"])), view, key)[0]


class FeatureStore:
    """The features of the splits in use. A copy starts empty, since the cache has them all."""

    def __init__(self) -> None:
        self._splits: dict[type, SplitFeatures] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def of(self, net: FrozenNet, tokeniser: Tokeniser, samples: TrainingImages | ValidationSamples) -> SplitFeatures:
        known = self._splits.get(type(samples))
        if known is None or known.net is not net or known.samples is not samples:
            known = self._splits[type(samples)] = SplitFeatures(net, tokeniser, samples)
        return known


class _Encoder:
    """Calls a frozen module. Autocast would cast its weights again for each batch, so here they are cast once."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @cached_property
    def _weights(self) -> dict[str, Any]:
        linear = {name: layer for name, layer in self.module.named_modules() if type(layer) is nn.Linear}
        return {f"{name}.weight": layer.weight.bfloat16() for name, layer in linear.items()}

    def __call__(self, inputs: torch.Tensor) -> torch.Tensor:
        weights = self._weights if torch.is_autocast_enabled(inputs.device.type) else {}
        return torch.func.functional_call(self.module, weights, (inputs,))
