"""The command that shows and clears the training cache."""

from collections.abc import Sequence

from medseg_networks.cli.arguments import parse_flag
from medseg_networks.errors import MedsegError
from medseg_networks.utils.cache_store import CacheEntry, evict_entries, list_entries
from medseg_networks.utils.files import expand_user_path
from medseg_networks.utils.user_directories import create_cache_directory


def _format_entries(entries: Sequence[CacheEntry]) -> str:
    return f"{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:,.1f} MB"


def manage_cache(*, clear: str = "False", directory: str = "") -> None:
    """Show the location and size of the training cache, which holds preprocessed copies of scans, or clear it.

    Args:
        clear: Delete all entries, except those that a running training uses.
        directory: The cache_dir of the trainings, if they set one.
    """
    path = expand_user_path(directory) if directory else create_cache_directory()
    if not path.is_dir():
        raise MedsegError(f"{path}: no such directory; check --directory")
    if parse_flag("clear", clear):
        print(f"deleted {_format_entries(evict_entries(path, max_bytes=-1))}")
    entries = list_entries(path)
    print(f"{path}: {_format_entries(entries)}; {sum(entry.is_leased for entry in entries)} in use by a training")
