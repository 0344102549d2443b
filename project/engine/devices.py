"""Defaults that depend on the hardware."""

import ctypes
import os
import platform
import subprocess
import sys
from typing import Any, Literal

import cv2
import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins import TorchSyncBatchNorm
from torch import nn

from project import resources
from project.engine.batch_norm import revert_norms, synchronise_norms
from project.errors import UserError

Precision = Literal["auto", "32", "bf16", "16"]

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's option numbers


class SyncNorms(TorchSyncBatchNorm):
    """Lightning's `sync_batchnorm`, with layers that compile and that keep the activations inside timm's."""

    def __init__(self, setting: bool | Literal["auto"] = True) -> None:
        self.setting = setting

    def apply(self, model: Any) -> nn.Module:
        wanted = bool(self.setting)
        if self.setting == "auto" and model.data is not None:
            world = model.trainer.world_size
            wanted = model.data.global_batch(world) < model.sync_norms_below * world
        return synchronise_norms(model) if wanted else model

    def revert(self, model: nn.Module) -> nn.Module:
        return revert_norms(model)


def device_type(accelerator: Any) -> str:
    """What Lightning will make of `trainer.accelerator`."""
    present = [name for name, kind in (("cuda", CUDAAccelerator), ("mps", MPSAccelerator)) if kind.is_available()]
    if accelerator == "auto":
        return present[0] if present else "cpu"
    if accelerator == "gpu" and present:
        return present[0]
    if accelerator in ("gpu", "cuda", "mps") and accelerator not in present:
        raise UserError(
            f"The device {accelerator} is not available here: torch {torch.__version__} finds no such GPU. "
            "Check the driver and torch's build, or use cpu."
        )
    return str(accelerator)


def named_device(name: str) -> torch.device:
    try:
        device = torch.device(device_type(name))
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device {name} is not available here. Use auto, cpu, cuda, cuda:N or mps.") from error
    return device


def default_precision(device: str) -> str:
    """bf16 where the hardware has it, which on such a CPU too doubles the speed of convolutions."""
    if device == "cuda":
        return "bf16-mixed" if _has_ampere() else "16-mixed"
    return "bf16-mixed" if device == "cpu" and torch.cpu._is_avx512_bf16_supported() else "32-true"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """For predicting. `auto` is bf16 on GPUs that have it, and otherwise float32."""
    if precision == "auto":
        precision = "bf16" if device.type == "cuda" and default_precision("cuda") == "bf16-mixed" else "32"
    return torch.autocast(device.type, torch.float16 if precision == "16" else torch.bfloat16, precision != "32")


def _has_ampere() -> bool:
    if torch.cuda.is_initialized() or not hasattr(sys, "ps1"):
        return torch.cuda.get_device_capability()[0] >= 8
    # A notebook forks its ranks, which it cannot once CUDA is initialised, so another process asks.
    probe = "import torch; raise SystemExit(torch.cuda.get_device_capability()[0] < 8)"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def limit_threads(devices: int = 1) -> None:
    """Keep torch and OpenCV to this process's share of the job's cores. Both would count the machine's."""
    share = resources.cores_per_device(devices)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(share, torch.get_num_threads()))
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # or Lightning sets its own figure
    # 0 also means one thread. With 1, OpenCV waits for its pool to end, which in a forked process never happens.
    cv2.setNumThreads(min(share, cv2.getNumThreads()) if share > 1 else 0)


def reuse_freed_memory(device: torch.device) -> None:
    """Have glibc keep large blocks for the next batch. Mapping them afresh costs a CPU up to a third of its time."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        for option in (_MMAP_THRESHOLD, _TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def return_freed_memory() -> None:
    """glibc keeps the holes that large tensors leave between longer-lived arrays, so a long job would fill memory."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
