"""One case through the Python interface, or its baseline. The suite runs each in a process of its own."""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import project
from benchmarks import clock, peers
from benchmarks.suite import Job, all_cases
from project.engine.checkpoint.export import export_onnx
from project.files import write_json


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def plain_loop(model: Any, data: Any, steps: int) -> float:
    """The same network, data and loss in an ordinary loop: eager, with a stock optimiser, at the same precision."""
    device = data.trainer.strategy.root_device
    model.trainer = data.trainer
    model.to(device).train()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)

    def step(batch: Any) -> int:
        optimizer.zero_grad()
        with peers.training_precision():
            loss = model.losses(batch)["loss"]
        loss.backward()
        optimizer.step()
        loss.item()
        return len(batch["index"])

    data.trainer = None
    loader = data.train_dataloader()
    return clock.rate(lambda batch: step(model.transfer_batch_to_device(batch, device, 0)), loader, steps, device)


def measure(job: Job) -> dict[str, float]:
    case, figures = all_cases()[job.case], {}
    os.environ["QUINTET_CACHE"] = str(job.folder / "python-cache")
    cold = seconds(lambda: project.build(*job.overrides("unused")))
    start = time.time()
    model, data, trainer = project.build(*job.overrides("python"))
    figures["pack_s"] = max(0.0, cold - (time.time() - start))
    trainer.fit(model, data)
    figures |= job.run_figures("python", start)
    checkpoint = trainer.folder.last
    if case.whole:
        loaded, inputs = project.load(checkpoint), job.inputs()
        for name, chosen in (("warm-up", inputs[:1]), ("one", inputs[:1]), ("many", inputs)):
            output = job.output(f"python-{name}")
            figures[f"predict_{name}_s"] = seconds(partial(loaded.predict_to, chosen, output, **job.options()))
        del figures["predict_warm-up_s"]
    if job.scale == 1:
        if case.whole:
            on_cpu = project.load(checkpoint, "cpu")
            figures["export_s"] = seconds(lambda: export_onnx(on_cpu, job.folder / "python.onnx"))
        figures |= case.extras(checkpoint, job.root) if case.extras else {}
    return figures


def baseline(job: Job) -> dict[str, float]:
    model, data, _ = project.build(*job.overrides("unused"))
    return {"baseline": (all_cases()[job.case].baseline or plain_loop)(model, data, job.steps)}


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    chosen = Job(**arguments | {"folder": Path(arguments["folder"])})
    write_json(chosen.folder / f"{sys.argv[2]}.json", {"python": measure, "baseline": baseline}[sys.argv[2]](chosen))
