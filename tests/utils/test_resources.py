"""Container limits, on a generated cgroup file system."""

import os
from types import SimpleNamespace

import psutil
import pytest

from medseg_networks.utils import resources

GIB = 2**30
CGROUPS = {
    "v2, limited by an ancestor": {
        "membership": "0::/job/step",
        "job/cpu.max": "250000 100000",
        "job/memory.max": 4 * GIB,
        "job/memory.current": 3 * GIB,
        "job/memory.stat": f"anon {2 * GIB}\nactive_file {GIB // 2}\ninactive_file {GIB // 2}",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/step/memory.current": GIB,
    },
    "v1, mounted as the root": {
        "membership": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/docker/1f",
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 4 * GIB,
        "memory/memory.usage_in_bytes": 3 * GIB,
        "memory/memory.stat": f"total_inactive_file {GIB}",
    },
}


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GIB))
    monkeypatch.setattr(os, "environ", {})

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize("files", CGROUPS.values(), ids=CGROUPS)
def test_cpus_and_memory_follow_the_cgroup(write_cgroup, files):
    write_cgroup(files)
    resources.configure_thread_count()
    assert (resources.get_cpu_count(), resources.get_available_memory()) == (3, 2 * GIB)
    assert os.environ["OMP_NUM_THREADS"] == "3"


@pytest.mark.parametrize(
    "files", [{}, {"membership": "1:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}]
)
def test_machine_resources_apply_without_a_limit(write_cgroup, files):
    write_cgroup(files)
    resources.configure_thread_count()
    assert (resources.get_cpu_count(), resources.get_available_memory()) == (64, 100 * GIB)
    assert "OMP_NUM_THREADS" not in os.environ
