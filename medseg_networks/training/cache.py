"""A data set that preprocesses each case once and stores the result on disk."""

import hashlib
import os
import pickle
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import Compose, RandomizableTrait
from torch.utils.data import Dataset
from tqdm import tqdm

from medseg_networks import __version__
from medseg_networks.datasets.fingerprints import compute_fingerprint
from medseg_networks.errors import MedsegError
from medseg_networks.io.dicom.series import Series
from medseg_networks.io.formats import compute_content_digest
from medseg_networks.models.checkpoint import save_tensors
from medseg_networks.utils.cache_store import DEFAULT_MAX_GB, CacheLease, evict_entries
from medseg_networks.utils.distributed import get_rank, get_world_size, is_main_process
from medseg_networks.utils.files import expand_user_path
from medseg_networks.utils.user_directories import create_cache_directory

AFFINE_SUFFIX = "_affine"
FINGERPRINTS_KEY = "_fingerprints"
FILE_KEYS = ("image", "label")
LABEL_DESCRIPTION_KEYS = ("file_structures", "label_names", "labelled_structures", "labelled_slices")
# These values are never paths, although a directory with such a name may exist by chance.
NAME_KEYS = ("case", "patient", "group", "series", "subset", "identity", *LABEL_DESCRIPTION_KEYS)
EVICTION_INTERVAL = 0.05  # the fraction of the size limit that is written between two evictions


def compute_case_fingerprints(case: Mapping[str, Any]) -> dict[str, str]:
    """Return the fingerprints of a case's "image" and "label", as far as they are files."""
    return {key: compute_fingerprint(case[key]) for key in FILE_KEYS if is_file_source(case.get(key))}


def is_file_source(value: object) -> bool:
    """Return whether a value of a case is a DICOM series, an existing path or a list of such paths."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    return isinstance(value, Series) or (isinstance(first, str | PathLike) and os.path.exists(first))


def _release_lease(lease: CacheLease, directory: Path, max_bytes: float, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked data loader worker has a copy of the finalizer.
        lease.release()
        evict_entries(directory, max_bytes)


class VolumeCache(Dataset[dict[str, Any]]):
    """The tensors that `transform` produces for each case, in memory-mapped files, so they may exceed the RAM.

    The name of an entry is a hash of the case's files, the transforms' settings and the package version. Entries are
    copies of patient scans, so by default they are in a private directory and never in a bundle, which may be shared.

    Args:
        data: the cases.
        transform: deterministic preprocessing.
        cache_dir: the directory of the entries. By default it is in the user's cache directory.
        max_gb: the size above which the least recently used entries are evicted. The entries of a `VolumeCache` that
            exists in any process are exempt.
    """

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        transform: Compose,
        cache_dir: str | PathLike[str] | None = None,
        max_gb: float = DEFAULT_MAX_GB,
    ) -> None:
        steps = transform.flatten().transforms
        for step in steps:
            if isinstance(step, RandomizableTrait):
                raise MedsegError(
                    f"{type(step).__name__} is random, but preprocessing runs once; move it to train#augmentation"
                )
        if not isinstance(max_gb, int | float) or not max_gb >= 0:
            raise MedsegError(f"cache_size_gb must be a number of at least 0, got {max_gb!r}")
        self.data = data
        self.transform = transform
        self.cache_dir = cache_dir
        self.max_bytes = max_gb * 1e9
        self._settings = pickle.dumps((__version__, steps))
        self._paths: dict[int, Path] = {}
        self._entries: dict[int, dict[str, Any]] = {}
        self._lease: CacheLease | None = None
        self._bytes_since_eviction = 0

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        stored = self._get_entry(index)
        return {
            key: MetaTensor(value, stored[key + AFFINE_SUFFIX]) if key + AFFINE_SUFFIX in stored else value
            for key, value in stored.items()
            if not key.endswith(AFFINE_SUFFIX) and key != FINGERPRINTS_KEY
        }

    def __getstate__(self) -> dict[str, Any]:
        """A file lock cannot be sent to a data loader worker."""
        return {**vars(self), "_lease": None}

    def get_fingerprints(self, index: int) -> dict[str, str]:
        """Return `compute_case_fingerprints` of the case at `index`, which is stored with its entry."""
        return self._get_entry(index)[FINGERPRINTS_KEY]

    def prepare(self) -> list[dict[str, Any]]:
        """Preprocess every case that has no entry, so that an invalid case is rejected before training starts.

        Returns:
            The tensors of every case.
        """
        # Processes that share the directory start with different cases.
        order = sorted(range(len(self)), key=lambda index: (index - get_rank()) % get_world_size())
        for index in order:
            self._register_entry(index)  # before any write can evict it
        for index in tqdm(order, "preparing", unit="case", leave=False, disable=None if is_main_process() else True):
            self._get_entry(index)
        return [self[index] for index in range(len(self))]

    def _create_directory(self) -> Path:
        directory = expand_user_path(self.cache_dir) if self.cache_dir else create_cache_directory()
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return directory

    def _compute_entry_name(self, case: Mapping[str, Any]) -> str:
        digest = hashlib.sha256(self._settings)
        for key, value in sorted(case.items()):
            digest.update(key.encode())
            is_file = key not in NAME_KEYS and is_file_source(value)
            digest.update(compute_content_digest(value) if is_file else repr(value).encode())
        return f"{digest.hexdigest()}.pt"

    def _register_entry(self, index: int) -> Path:
        if index not in self._paths:
            directory = self._create_directory()
            self._paths[index] = directory / self._compute_entry_name(self.data[index])
            if self._lease is None and os.access(directory, os.W_OK):  # Nothing is evicted from a read-only cache.
                self._lease = CacheLease(directory)
                weakref.finalize(self, _release_lease, self._lease, directory, self.max_bytes, os.getpid())
            if self._lease is not None:
                self._lease.add_entry(self._paths[index])
        return self._paths[index]

    def _get_entry(self, index: int) -> dict[str, Any]:
        if index not in self._entries:
            path = self._register_entry(index)
            if (entry := _load_entry(path)) is None:
                self._store_entry(self.data[index], path)
                entry = torch.load(path, mmap=True, weights_only=True)
            self._entries[index] = entry
        return self._entries[index]

    def _store_entry(self, case: Mapping[str, Any], path: Path) -> None:
        entry: dict[str, Any] = {}
        for key, value in self.transform(dict(case)).items():
            if isinstance(value, MetaTensor):
                entry |= {key: value.as_tensor().contiguous(), key + AFFINE_SUFFIX: value.affine}
            elif isinstance(value, torch.Tensor):
                entry[key] = value.contiguous()
        entry[FINGERPRINTS_KEY] = compute_case_fingerprints(case)
        save_tensors(entry, path)
        self._bytes_since_eviction += path.stat().st_size
        if self._bytes_since_eviction > EVICTION_INTERVAL * self.max_bytes:
            evict_entries(path.parent, self.max_bytes)
            self._bytes_since_eviction = 0


def _load_entry(path: Path) -> dict[str, Any] | None:
    """Map an entry into memory and mark it as used. Return None if it is missing or damaged."""
    try:
        entry = torch.load(path, mmap=True, weights_only=True)
    except Exception:  # A damaged file raises anything from KeyError to OSError.
        return None
    with suppress(OSError):  # The entry may be read-only.
        os.utime(path)
    return entry if FINGERPRINTS_KEY in entry else None
