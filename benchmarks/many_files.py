"""Start-up and memory with very many small files: python -m benchmarks.many_files FOLDER COUNT"""

import json
import sys
from pathlib import Path

from benchmarks import clock, photos
from benchmarks.suite import launch


def start(folder: Path, name: str, *overrides: str) -> None:
    """The decoded cache is off, so that the memory above the demo's is the index's."""
    settings = ["recipe=imagenet/demo", "trainer.max_steps=3", "trainer.limit_val_batches=0", "data.cache_gb=0"]
    run = folder / f"run-{name}"
    started, _, peak = launch(folder, "project.train", *settings, *overrides, f"run.dir={run}", clock.OVERRIDE)
    first_step = json.loads((run / clock.FILE).read_text())["first_step_at"] - started
    print(f"{name}: first step after {first_step:.1f} s, peak memory {1000 * peak:,.0f} MB", flush=True)


if __name__ == "__main__":
    work, count = Path(sys.argv[1]).absolute(), int(sys.argv[2])
    root = work / "data"
    if not root.exists():
        photos.write(root, count, sizes=((32, 32),))
    for label in ("demo, first", "demo"):
        start(work, label)
    for label, workers in (("first start", 2), ("second start", 2), ("16 workers", 16)):
        start(work, label, f"data.root={root}", f"data.workers={workers}")
