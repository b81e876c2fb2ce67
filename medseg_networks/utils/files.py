"""Paths from configs, and atomic writes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from medseg_networks.errors import MedsegError


def expand_user_path(value: object) -> Path:
    """Convert a config value to a path. No shell has expanded its ~, and a directory named 2024 is an integer."""
    return Path(str(value)).expanduser()


@contextmanager
def translate_disk_errors(location: object) -> Iterator[None]:
    """Convert the error of a full disk or an exceeded quota into a `MedsegError` that names `location`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise MedsegError(
            f"{location}: the disk is full; existing files are intact, so free some space, then run again or resume"
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, with its suffixes, and rename it to `path` once the block succeeds."""
    temporary_path = path.with_name(f".{uuid4().hex}{''.join(path.suffixes[-2:])}")
    with translate_disk_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def write_file(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace `path` so that a kill, and if `durable` even a power cut, leaves the old content or the new."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            os.fsync(file.fileno())
