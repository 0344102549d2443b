"""The cores and memory that this job was given, which in a container or on a cluster are less than the machine's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_MOUNT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cores() -> int:
    """The CPU cores that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *_cpu_quotas(), *_slurm("CPUS_ON_NODE"), *_slurm("CPUS_PER_TASK")])


def cores_per_device(devices: int) -> int:
    """One process's share of the cores, where `devices` processes run on this machine."""
    if not _started_by_srun(devices):
        return max(1, cores() // devices)
    # SLURM may have bound this task to cores of its own, so only the limits of the whole job are divided.
    return max(1, min([cores(), *(limit // devices for limit in (*_cpu_quotas(), *_slurm("CPUS_ON_NODE")))]))


def memory() -> int:
    """The bytes of memory that all of this job's processes on this machine may use together."""
    files = (folder / name for folder in _cgroups("memory") for name in ("memory.max", "memory.limit_in_bytes"))
    limits = [int(words[0]) for words in map(_words, files) if words and words[0].isdecimal()]
    per_cpu = [size * count for size in _slurm("MEM_PER_CPU") for count in _slurm("CPUS_ON_NODE")]
    return min([psutil.virtual_memory().total, *limits, *(size * 2**20 for size in _slurm("MEM_PER_NODE") + per_cpu)])


def _started_by_srun(devices: int) -> bool:
    return devices > 1 and any(tasks >= devices for tasks in _slurm("NTASKS")) and "LOCAL_RANK" not in os.environ


def _slurm(name: str) -> list[int]:
    """The value of a SLURM variable, if it is set. SLURM writes 0 for no limit."""
    value = os.environ.get(f"SLURM_{name}", "")
    return [int(value)] if value.isdecimal() and int(value) else []


def _cpu_quotas() -> Iterator[int]:
    for folder in _cgroups("cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if words and words[0].isdecimal():
            yield math.ceil(int(words[0]) / int(words[1]))


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group (version 1 or 2) and its ancestors, each of which can set a limit."""
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (CGROUP_MOUNT / controllers / folder for folder in (group, *group.parents))


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
