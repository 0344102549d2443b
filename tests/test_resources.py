import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from project import resources

GIB = 2**30


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Describe a job on a machine of 64 cores and 512 GiB."""

    def describe(affinity=64, membership="", files=None, **slurm):
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(affinity)))
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=512 * GIB))
        monkeypatch.setattr(resources, "CGROUP_MOUNT", tmp_path)
        monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
        for name, text in ({"membership": membership} | (files or {})).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        for name, value in slurm.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return resources.cores(), resources.cores_per_device(4), resources.memory() / GIB

    return describe


def test_the_whole_machine(machine):
    assert machine() == (64, 16, 512)


def test_cgroup_2_takes_the_tightest_ancestor(machine):
    files = {"job/cpu.max": "750000 100000\n", "job/step/cpu.max": "max 100000\n"}
    files |= {"job/memory.max": f"{32 * GIB}\n", "job/step/memory.max": "max\n"}
    assert machine(membership="0::/job/step\n", files=files) == (8, 2, 32)


def test_cgroup_1_in_a_container_that_sees_only_its_own_group(machine):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": "400000\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"}
    files |= {"memory/memory.limit_in_bytes": f"{8 * GIB}\n"}
    assert machine(membership="5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1\n", files=files) == (4, 1, 8)


def test_cgroup_1_without_limits(machine):
    files = {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}
    files |= {"memory/memory.limit_in_bytes": "9223372036854771712\n"}
    assert machine(membership="5:cpu:/\n4:memory:/\n", files=files) == (64, 16, 512)


@pytest.mark.parametrize("affinity", [12, 48, 64], ids=["bound to the task", "bound to the job", "unbound"])
def test_a_slurm_tasks_cores_are_not_divided_again(machine, affinity):
    assert machine(affinity, NTASKS=4, CPUS_PER_TASK=12, CPUS_ON_NODE=48, MEM_PER_NODE=65536) == (12, 12, 64)


def test_slurm_tasks_that_share_the_jobs_cores(machine):
    assert machine(48, NTASKS=4, CPUS_ON_NODE=48, MEM_PER_CPU=1024) == (48, 12, 48)


def test_one_slurm_task_that_launches_the_ranks(machine):
    assert machine(48, NTASKS=1, CPUS_PER_TASK=48, CPUS_ON_NODE=48, MEM_PER_NODE=0) == (48, 12, 512)
