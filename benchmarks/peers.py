"""The best peers, each feeding a plain loop: lightly's SimCLR transform and timm's loader.

The loop has the precision and memory layout that Quintet trains with on the same device.
"""

import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.data import create_loader
from torch import nn
from torchvision.datasets import ImageFolder

import project
from benchmarks import clock
from project.engine.arguments import locate
from project.engine.datamodule import DataModule
from project.engine.devices import autocast, default_precision
from project.resources import cores

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LAYOUT = torch.channels_last

multiprocessing.set_start_method("fork", force=True)  # or each of the peers' workers would import torch again


def training_precision() -> torch.autocast:
    precision = default_precision(DEVICE.type)
    return autocast(DEVICE, precision.partition("-")[0])  # type: ignore[arg-type]


def lightly_loader(data: Any) -> Any:
    from lightly.transforms import SimCLRTransform

    transform = SimCLRTransform(data.image_size, cj_strength=data.jitter, gaussian_blur=data.blur)
    images = ImageFolder(Path(data.root) / "train", transform)
    options = {"num_workers": cores(), "persistent_workers": True, "pin_memory": DEVICE.type == "cuda"}
    return torch.utils.data.DataLoader(images, data.batch_size, shuffle=True, drop_last=True, **options)


def timm_loader(data: Any) -> Any:
    policy = {"auto_augment": "rand-m9-n1", "re_prob": data.erasing} if data.policy else {}
    images, size = ImageFolder(Path(data.root) / "train"), (3, data.image_size, data.image_size)
    options = {"color_jitter": 0, "num_workers": cores(), "device": DEVICE, "pin_memory": DEVICE.type == "cuda"}
    return create_loader(images, size, data.batch_size, is_training=True, **options, **policy)


def _train(net: nn.Module, loss_of: Callable[..., torch.Tensor], loader: Any, steps: int) -> float:
    optimizer = torch.optim.SGD(net.to(DEVICE, memory_format=_LAYOUT).parameters(), 0.01, momentum=0.9)

    def step(batch: Any) -> int:
        with training_precision():
            loss = loss_of(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return len(batch[1])

    return clock.rate(step, loader, steps, DEVICE)


def _placed(images: torch.Tensor) -> torch.Tensor:
    return images.to(DEVICE, non_blocking=True, memory_format=_LAYOUT)


def lightly_rate(model: Any, data: Any, steps: int) -> float:
    from lightly.loss import NTXentLoss

    net, loss = nn.Sequential(model.net.backbone, model.net.head), NTXentLoss(model.settings.temperature)
    return _train(net, lambda views, _: loss(*net(_placed(torch.cat(views))).chunk(2)), lightly_loader(data), steps)


def timm_rate(model: Any, data: Any, steps: int) -> float:
    net = model.net.backbone
    return _train(net, lambda images, labels: F.cross_entropy(net(_placed(images)), labels), timm_loader(data), steps)


def loader_rates(peer: Callable[[Any], Any], checkpoint: Path, root: Path) -> dict[str, float]:
    """The two input pipelines alone, on the CPU, both decoding every image every time."""
    stored = project.load(checkpoint).trained_on
    data = locate(stored["class"], DataModule)(**stored["arguments"] | {"cache_gb": 0, "workers": cores()})
    data.setup("fit")
    ours = clock.rate(lambda batch: len(batch["index"]), data.train_dataloader(), 30, DEVICE)
    return {
        "CPU loader alone /s": ours,
        "peer's loader alone /s": clock.rate(lambda b: len(b[1]), peer(data), 30, DEVICE),
    }
