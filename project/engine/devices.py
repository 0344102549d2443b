"""Defaults that depend on the hardware."""

import ctypes
import platform
import subprocess
import sys
from typing import Any

import torch
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator
from lightning.pytorch.plugins import TorchSyncBatchNorm
from timm.layers import convert_sync_batchnorm
from torch import nn

from project.errors import UserError

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's option numbers


class SyncNorms(TorchSyncBatchNorm):
    """Synchronised batch norm that keeps the activations inside timm's norm layers, which torch's conversion drops."""

    def apply(self, model: nn.Module) -> nn.Module:
        return convert_sync_batchnorm(model)

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # outside distributed training, these layers are ordinary batch norm


def device_type(accelerator: Any) -> str:
    """What Lightning will make of `trainer.accelerator`."""
    if accelerator not in ("auto", "gpu"):
        return str(accelerator)
    return "cuda" if CUDAAccelerator.is_available() else "mps" if MPSAccelerator.is_available() else "cpu"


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


def _has_ampere() -> bool:
    if torch.cuda.is_initialized() or not hasattr(sys, "ps1"):
        return torch.cuda.get_device_capability()[0] >= 8
    # A notebook forks its ranks, which it cannot once CUDA is initialised, so another process asks.
    probe = "import torch; raise SystemExit(torch.cuda.get_device_capability()[0] < 8)"
    return subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0


def reuse_freed_memory() -> None:
    """Have glibc keep large blocks for the next step. Mapping them afresh costs up to a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        for option in (_MMAP_THRESHOLD, _TRIM_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
