"""What the programs cost beside their work, and whether memory stays flat: python -m benchmarks.overheads"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from lightning import Callback

import project
from benchmarks import photos

# With garbage collection paused, as the programs have it.
LIBRARIES = "import gc; gc.disable(); import torch, torchvision, lightning, timm, cv2, pyarrow; gc.freeze()"


def seconds(*arguments: object, repeats: int = 3, code: int = 0) -> float:
    """The best time of Python with these arguments, which must end with the exit `code`."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=False, text=True)
        times.append(time.perf_counter() - start)
        if done.returncode != code:
            raise RuntimeError(done.stderr)
    return min(times)


class Memory(Callback):
    def __init__(self) -> None:
        self.megabytes: list[int] = []

    def on_train_epoch_end(self, *_: Any) -> None:
        self.megabytes.append(psutil.Process().memory_info().rss // 10**6)


def main(folder: Path) -> None:
    photos.write(folder / "data", 160)
    settings = ["recipe=imagenet/scratch", "data.image_size=64", "data.batch_size=32", "trainer.max_epochs=20"]
    model, data, trainer = project.build(*settings, f"data.root={folder / 'data'}", f"run.dir={folder / 'run'}")
    trainer.callbacks.append(memory := Memory())  # type: ignore[attr-defined]
    trainer.fit(model, data)
    print(f"Memory after epochs 5, 10, 15 and 20: {memory.megabytes[4::5]} MB")
    print(f"train --help: {seconds('-m', 'project.train', '--help'):.2f} s")
    print(f"A mistyped task: {seconds('-m', 'project.train', 'task=simclrr', code=2):.2f} s")
    arguments = [folder / "run", photos.images(folder / "data")[0], "-o", folder / "out.csv", "--overwrite"]
    whole, libraries = seconds("-m", "project.predict", *arguments), seconds("-c", LIBRARIES)
    print(f"predict on one image: {whole:.2f} s, of which importing the libraries takes {libraries:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
