"""The directory of preprocessed cases: its entries, the leases of running trainings, and eviction."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from pathlib import Path
from uuid import uuid4

from filelock import FileLock, Timeout

from medseg_networks.utils.files import translate_disk_errors

DEFAULT_MAX_GB = 20.0
MAX_IDLE_SECONDS = 30 * 24 * 3600
MAX_WRITE_SECONDS = 3600  # after which a temporary file was left by a killed process
LEASE_DIRECTORY = "leases"
# cache_dir may contain the user's own files, so only these names are ever deleted.
ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.pt")
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}\.pt")


@dataclass(frozen=True)
class CacheEntry:
    """A file in the cache, with its size in bytes, the time of its last use, and whether a running process uses it."""

    path: Path
    size: int
    last_used: float
    is_leased: bool


class CacheLease:
    """A list of entries that must not be evicted. It expires with its file lock, also if its process is killed.

    Args:
        directory: the cache directory.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / LEASE_DIRECTORY / f"{uuid4().hex}.txt"
        self.path.parent.mkdir(exist_ok=True)
        self._lock = FileLock(self.path.with_suffix(".lock"), thread_local=False)
        self._lock.acquire()

    def add_entry(self, entry_path: Path) -> None:
        with translate_disk_errors(self.path), self.path.open("a") as file:
            file.write(f"{entry_path.name}\n")

    def release(self) -> None:
        self.path.unlink(missing_ok=True)
        self._lock.release()
        self.path.with_suffix(".lock").unlink(missing_ok=True)


def _read_leased_names(directory: Path) -> set[str]:
    """Return the entries of all active leases, and delete the expired leases."""
    names: set[str] = set()
    for path in (directory / LEASE_DIRECTORY).glob(f"{'?' * 32}.txt"):
        try:
            with FileLock(path.with_suffix(".lock"), timeout=0):
                path.unlink(missing_ok=True)
            path.with_suffix(".lock").unlink(missing_ok=True)
        except (Timeout, PermissionError):  # In a shared cache_dir the lease may be another user's.
            with suppress(OSError):
                names.update(path.read_text().split())
    return names


def list_entries(directory: Path) -> list[CacheEntry]:
    """List the entries of a cache directory, the least recently used first. Abandoned temporary files are included."""
    leased_names = _read_leased_names(directory)
    entries = []
    for path in directory.glob("*.pt"):
        with suppress(FileNotFoundError):  # Another process may evict it at any time.
            status = path.stat()
            if ENTRY_NAME.fullmatch(path.name):
                entries.append(CacheEntry(path, status.st_size, status.st_mtime, path.name in leased_names))
            elif TEMPORARY_NAME.fullmatch(path.name) and time.time() - status.st_mtime > MAX_WRITE_SECONDS:
                entries.append(CacheEntry(path, status.st_size, 0.0, is_leased=False))
    return sorted(entries, key=lambda entry: entry.last_used)


def evict_entries(directory: Path, max_bytes: float = inf) -> list[CacheEntry]:
    """Delete the entries that were unused for 30 days, and the least recently used ones above a size limit.

    Args:
        directory: the cache directory.
        max_bytes: the limit on the total size. Leased entries count towards it, but are never deleted.

    Returns:
        The deleted entries.
    """
    entries = list_entries(directory)
    total_bytes = sum(entry.size for entry in entries)
    evicted = []
    for entry in entries:
        is_expired = time.time() - entry.last_used > MAX_IDLE_SECONDS
        if not entry.is_leased and (is_expired or total_bytes > max_bytes):
            with suppress(FileNotFoundError, PermissionError):
                entry.path.unlink()
                evicted.append(entry)
            total_bytes -= entry.size
    return evicted
