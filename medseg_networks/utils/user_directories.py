"""The cache directory, also for a user who has no writable home directory, as with `docker run --user`."""

import getpass
import os
import stat
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from medseg_networks.errors import MedsegError

APPLICATION = "medseg-networks"


def _is_creatable(directory: Path) -> bool:
    ancestor = next(path for path in (directory, *directory.parents) if os.path.exists(path))
    return directory.is_absolute() and ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)


def _create_temporary_cache_home() -> Path:
    """The name is predictable, so that later runs find it. Another user could therefore have created it."""
    directory = Path(tempfile.gettempdir(), f"{APPLICATION}-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise MedsegError(f"{directory}: is not a private directory of this user; set XDG_CACHE_HOME to a writable one")
    return directory


def create_cache_directory() -> Path:
    """Create the package's cache directory, which only the user can read.

    Returns:
        The directory in the user's cache, or in the temporary directory if the user's cache is not writable.
    """
    directory = user_cache_path(APPLICATION)
    if not _is_creatable(directory):
        directory = _create_temporary_cache_home() / APPLICATION
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def configure_cache_home() -> None:
    """Point other libraries at a writable cache directory if the user has none. Only an application may call this."""
    if not _is_creatable(user_cache_path(APPLICATION)):
        os.environ["XDG_CACHE_HOME"] = str(_create_temporary_cache_home())


def configure_user_name() -> None:
    """Set `LOGNAME` if the uid has no user name, without which MONAI and `torch._dynamo` cannot be imported."""
    try:
        getpass.getuser()
    except (KeyError, OSError):  # Python 3.12 raises KeyError.
        os.environ["LOGNAME"] = f"uid{os.getuid()}"
