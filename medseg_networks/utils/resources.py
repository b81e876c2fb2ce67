"""The CPUs and memory that this process may use, within its container's limits. Importing it does not import torch."""

import ctypes
import os
import platform
from collections.abc import Iterator
from functools import cache
from math import ceil
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
# The files of the limit and the usage, and the entries of memory.stat that count the reclaimable page cache.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),  # cgroup v2
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),  # cgroup v1
)
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def _read_fields(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, whose limits all apply. A container mounts its own as the root."""
    for entry in _read_fields(CGROUP_MEMBERSHIP):
        controllers, _, path = entry.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            cgroup = Path(path.lstrip("/"))
            yield from (mount / directory for directory in (cgroup, *cgroup.parents))


def _iter_cpu_quotas() -> Iterator[int]:
    for directory in _iter_cgroup_directories("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match [field for name in names for field in _read_fields(directory / name)]:
            case [quota, period] if quota.isdecimal():  # No limit is "max" in v2 and -1 in v1.
                yield ceil(int(quota) / int(period))


def _iter_available_cgroup_memory() -> Iterator[int]:
    for directory in _iter_cgroup_directories("memory"):
        for limit_file, usage_file, cache_keys in MEMORY_FILES:
            match _read_fields(directory / limit_file) + _read_fields(directory / usage_file):
                case [limit, usage] if limit.isdecimal():
                    fields = _read_fields(directory / "memory.stat")
                    statistics = dict(zip(fields[::2], fields[1::2], strict=True))
                    page_cache = sum(int(statistics.get(key, 0)) for key in cache_keys)
                    yield max(0, int(limit) - int(usage) + page_cache)


def get_cpu_count() -> int:
    """Return the number of CPUs that this process can use: the minimum of its affinity mask and its cgroups' quotas."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([affinity or 1, *_iter_cpu_quotas()])


def get_available_memory() -> int:
    """Return the bytes of RAM that this process can still allocate, on the machine and within its cgroups' limits."""
    return min([psutil.virtual_memory().available, *_iter_available_cgroup_memory()])


def configure_thread_count() -> None:
    """Limit torch and BLAS to the CPU quota, which they do not read. It must be called before they are imported.

    It changes the environment of the process, so only an application may call it. `OMP_NUM_THREADS` takes precedence.
    """
    cpu_count = get_cpu_count()
    if cpu_count < (psutil.cpu_count(logical=False) or 1):
        os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count))


@cache
def configure_allocator() -> None:
    """Make glibc retain up to 512 MB of freed memory. It affects the whole process, so only an application may call it.

    By default glibc returns a step's tensors to the operating system, and the next step faults every page in again.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)  # the maximum
        mallopt(M_TRIM_THRESHOLD, 2**29)
