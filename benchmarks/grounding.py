"""Referring grounding, on photo-sized scenes with as many phrases to an image as RefCOCO has."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from PIL import Image

import project
from benchmarks.case import Case
from project.cli.config import compose, published_data
from project.data import seeding
from project.data.scenes import COLOURS, OUTLINES, demo_folder, make_scene
from project.data.threads import stream_map
from project.engine.builder import build_evaluation
from project.files import write_json, write_json_lines, write_text

_PHRASES_PER_IMAGE = 7
_PHRASE = "the red square on the left"
_ASIDES = ("", "", "on the left", "on the right", "that lies a little to the left of the other one in this picture")
_SMALL = "recipe=grounding/small"
_PARTS = {
    "the default": [_SMALL],
    "no word-level fusion": [_SMALL, "model.word_fusion=false"],
    "no landmark context": [_SMALL, "model.context=null"],
    "no mirroring": [_SMALL, "data.flip=0"],
    "no alignment": [_SMALL, "model.alignment=false"],
    "MiniLM as the text encoder": [_SMALL, "model.text_encoder=sentence-transformers/all-MiniLM-L6-v2"],
    "DINOv2-S and MiniLM": ["recipe=grounding/light"],
}


def write(root: Path, count: int) -> None:
    (root / "images").mkdir(parents=True, exist_ok=True)
    training = -(-count // _PHRASES_PER_IMAGE)

    def scene_rows(number: int) -> list[dict[str, object]]:
        rng, name = seeding.generator("grounding benchmark", number), f"images/{number:06}.jpg"
        scene = make_scene(rng, 480, 640, (3, 6), (60, 300), stretch=2, overlap=True)
        Image.fromarray(scene.image).save(root / name, quality=95)
        shapes = [scene.shapes[place] for place in rng.integers(len(scene.shapes), size=_PHRASES_PER_IMAGE)]
        return [
            {"image": name, "phrase": f"the {shape.colour} {shape.kind} {rng.choice(_ASIDES)}"}
            | {"split": "train" if number < training else "val"}
            | dict(zip(("x1", "y1", "x2", "y2"), shape.box.tolist(), strict=True))
            for shape in shapes
        ]

    scenes = stream_map(scene_rows, range(training + max(2, training // 10)))
    write_json_lines(root / "annotations.jsonl", [row for rows in scenes for row in rows])


def write_bert(folder: Path) -> None:
    """bert-base's shape, which is `BertConfig`'s default, with a vocabulary of the generated phrases' words."""
    words = dict.fromkeys(["the", *COLOURS, *OUTLINES, *" ".join(_ASIDES).split()])
    write_json(folder / "config.json", {"model_type": "bert"})
    write_text(folder / "vocab.txt", "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))


def images(root: Path) -> list[Path]:
    return sorted((root / "images").iterdir())


def extras(checkpoint: Path, root: Path) -> dict[str, float]:
    """Evaluation's rate once warm, with its pictures and per-expression file, and the time from a file to its box."""
    with tempfile.TemporaryDirectory() as folder:
        overrides = [f"checkpoint={checkpoint}", f"data.root={root}", "data.split=all", f"run.dir={folder}/run"]
        model, data, trainer = build_evaluation(compose("evaluate", overrides), published_data)
        for _ in range(2):
            start = time.perf_counter()
            trainer.validate(model, data, verbose=False)
        rate = len(data.validation.split) / (time.perf_counter() - start)
    model, image, seconds = project.load(checkpoint), images(root)[0], []
    for _ in range(11):
        start = time.perf_counter()
        model.predict(image, _PHRASE)
        seconds.append(time.perf_counter() - start)
    return {"evaluated expressions/s": rate, "single-phrase latency, ms": 1000 * statistics.median(seconds[2:])}


def cases(cuda: bool) -> list[Case]:
    def case(name: str, *overrides: str, target: float | None = None) -> Case:
        settings = ["recipe=grounding/scratch", f"data.batch_size={64 if cuda else 8}", *overrides]
        return Case(name, settings, write, 2560 if cuda else 56, images, {"phrase": [_PHRASE]}, target, extras=extras)

    default = case("grounding, ResNet-50 + LSTM")
    if not cuda:
        return [default]
    bert = demo_folder("bert-base", _ASIDES, write_bert)
    networks = "model.backbone=yolov3", f"model.text_encoder={bert}"
    return [case("grounding, Darknet-53 + BERT", *networks, target=1800), default]


def accuracy(root: str, overrides: list[str], photos: int | None = None) -> dict[str, float]:
    """The last epoch's scores. With `photos`, training takes only the first so many, and shares their features."""
    quiet = ["logger=none", "trainer.enable_checkpointing=false", "trainer.check_val_every_n_epoch=1000"]
    with tempfile.TemporaryDirectory() as folder:
        model, data, trainer = project.build(f"data.root={root}", *overrides, *quiet, f"run.dir={folder}/run")
        data.training.expressions = data.training.expressions[:photos]
        trainer.fit(model, data)
    return model.scores


def latency(checkpoint: str, image: str) -> dict[int, float]:
    """The median CPU seconds from a photo's file to its boxes, by the number of phrases."""
    model, phrases, seconds = project.load(checkpoint), [f"person number {n} from the left" for n in range(20)], {}
    model.predict(image, phrases[0])
    for count in (1, 20):
        times = []
        for _ in range(3):
            start = time.process_time()
            model.predict(image, phrases[:count])
            times.append(time.process_time() - start)
        seconds[count] = statistics.median(times)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description="What each part of the frozen model adds, and how long it takes.")
    parser.add_argument("study", choices=["parts", "sizes", "latency"])
    parser.add_argument("source", help="the data's folder; for latency, a checkpoint")
    parser.add_argument("image", nargs="?", help="for latency, a photo")
    arguments = parser.parse_args()
    if arguments.study == "latency":
        print(latency(arguments.source, arguments.image))
        return
    runs: dict[str, tuple[list[str], int | None]] = {f"{count} photos": ([_SMALL], count) for count in (50, 100, 200)}
    runs["100 photos, no mirroring"] = [_SMALL, "data.flip=0"], 100
    if arguments.study == "parts":
        runs = {name: ([*overrides, "trainer.max_epochs=8"], None) for name, overrides in _PARTS.items()}
    for name, run in runs.items():
        scores = accuracy(arguments.source, *run)
        shown = (f"{key} {scores[f'val/{key}']:.3f}" for key in ("pr50", "shuffled_pr50", "mean_iou"))
        print(f"{name}: {', '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
